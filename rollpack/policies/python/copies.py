"""Copies of a policy that is written in Python, so that no episode sees what another has left in it.

A copy has its own attributes and closures. It shares modules and classes with the original, and whatever they hold. So
all of its code still agrees on module-level names, as a test such as `state is DONE` needs.

No library makes such a copy: `copy.deepcopy` shares a closure's variables, and cloudpickle copies module-level names
too.
"""

import io
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from rollpack.common.global_generators import derived_seed

# A policy whose pickle is no larger than this takes about as long to copy as to call a few times.
_SMALL_BYTES = 2**16
# A snapshot is taken at every step, and one of this size takes about a millisecond.
_SNAPSHOT_BYTES = 2**22

# It takes a seed, and gives what stands for some object of the original in one copy.
_StandInMaker: TypeAlias = Callable[[int], Any]


class NeedsNoCopy:
    """A base for a policy that is known to keep nothing in itself, so that all episodes may share it."""


class _TooLargeError(Exception):
    """A pickle has outgrown its `_SmallFile`."""


class _SmallFile(io.BytesIO):
    """A buffer that stops the pickling of a large policy early."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > self._most_bytes:
            raise _TooLargeError
        return super().write(content)


def is_cheap_to_copy(policy: Any) -> bool:
    try:
        _SharingPickler(_SmallFile(_SMALL_BYTES), policy).dump(policy)
    except Exception:  # It is too large, or holds something that cannot be pickled.
        return False
    return True


class PolicyCopier:
    """Makes copies of a policy as it is now. Raises whatever pickling it raises."""

    def __init__(self, policy: Any) -> None:
        file = io.BytesIO()
        pickler = _SharingPickler(file, policy)
        pickler.dump(policy)
        self._pickled = file.getvalue()
        self._stand_in_makers = pickler.stand_in_makers

    def copy(self, seed: int) -> Any:
        """Makes a copy whose random generators are seeded anew, or every episode would draw the same numbers."""
        stand_ins = [make(derived_seed(seed, str(number))) for number, make in enumerate(self._stand_in_makers)]
        return _SharingUnpickler(self._pickled, stand_ins).load()


def snapshot_of(policy: Any, state: Any, copies_policy: bool) -> Callable[[], tuple[Any, Any]] | None:
    """A function that gives both as they are now, generators and all, or None if they have no small pickle."""
    file = _SmallFile(_SNAPSHOT_BYTES)
    pickler = _SharingPickler(file, policy, reseeds=False)
    if not copies_policy:
        pickler.share(policy)
    try:
        pickler.dump((policy, state))
    except Exception:
        return None
    pickled, makers = file.getvalue(), pickler.stand_in_makers
    return lambda: _SharingUnpickler(pickled, [make(0) for make in makers]).load()


class _SharingPickler(cloudpickle.CloudPickler):
    """Pickles a policy, with a number in the place of each object that is shared or seeded anew."""

    def __init__(self, file: io.BytesIO, policy: Any, reseeds: bool = True) -> None:
        super().__init__(file)
        self._reseeds = reseeds
        self.stand_in_makers: list[_StandInMaker] = []
        self._policy = policy
        self._numbers: dict[int, int] = {}
        self._shared: dict[int, Any] = {}  # It goes by id.

    def share(self, policy: Any) -> None:
        """Leaves the policy itself out of the pickle, and all that it names."""
        self._policy = None
        self._shared.update({id(each): each for each in [policy, *getattr(policy, "__dict__", {}).values()]})
        self._share_what_its_code_can_see(type(policy))

    def persistent_id(self, value: Any) -> int | None:
        if id(value) not in self._numbers:
            self._share_what_its_code_can_see(value)
            is_shared = isinstance(value, type | ModuleType | CodeType) or id(value) in self._shared
            is_shared = (is_shared and value is not self._policy) or isinstance(value, NeedsNoCopy)
            if not is_shared and not self._reseeds:
                return None
            make = (lambda _seed: value) if is_shared else _generator_maker(value)
            if make is None:
                return None
            self._numbers[id(value)] = len(self.stand_in_makers)
            self.stand_in_makers.append(make)
            self._shared[id(value)] = value  # Its id must not pass to another object.
        return self._numbers[id(value)]

    def reducer_override(self, value: Any) -> Any:
        """Pickles functions and the variables of their closures.

        cloudpickle would give a function globals of its own, and part two closures that share a variable.
        """
        if isinstance(value, CellType):
            contents = []
            with suppress(ValueError):  # Its variable has not been assigned yet.
                contents = [("cell_contents", value.cell_contents)]
            return CellType, (), contents, None, None, _set_attributes
        if isinstance(value, FunctionType):
            attributes = [(name, getattr(value, name)) for name in ("__defaults__", "__kwdefaults__", "__dict__")]
            parts = value.__code__, value.__globals__, value.__name__, None, value.__closure__
            return FunctionType, parts, attributes, None, None, _set_attributes
        return super().reducer_override(value)

    def _share_what_its_code_can_see(self, value: Any) -> None:
        members = (
            [member for base in value.__mro__ for member in vars(base).values()] if isinstance(value, type) else []
        )
        self._shared.update({id(member): member for member in members})
        for function in [value, *members]:
            if isinstance(function, FunctionType) and id(function.__globals__) not in self._shared:
                names = function.__globals__
                self._shared.update({id(each): each for each in [names, *names.values()]})


def _set_attributes(target: Any, attributes: list[tuple[str, Any]]) -> None:
    for name, value in attributes:
        setattr(target, name, value)


class _SharingUnpickler(pickle.Unpickler):
    """Loads what `_SharingPickler` wrote, with the given object in the place of each number."""

    def __init__(self, pickled: bytes, stand_ins: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._stand_ins = stand_ins

    def persistent_load(self, number: int) -> Any:
        return self._stand_ins[number]


def _generator_maker(value: Any) -> _StandInMaker | None:
    if type(value) is np.random.Generator:
        return lambda seed: np.random.Generator(type(value.bit_generator)(seed))
    if type(value) is np.random.RandomState:
        return lambda seed: np.random.RandomState(np.random.MT19937(seed))
    if type(value) is random.Random:
        return random.Random
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Generator:
        return lambda seed: torch.Generator(value.device).manual_seed(seed)
    return None
