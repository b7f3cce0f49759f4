"""Copies of a policy that is written in Python, so that no episode sees what another has left in it."""

import io
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from rollpack.common.global_generators import derived_seed

# A policy whose pickle is no larger than this takes about as long to copy as to call a few times.
_SMALL_BYTES = 2**16

# It takes a seed, and gives what stands for some object of the original in one copy.
_StandInMaker: TypeAlias = Callable[[int], Any]


class _TooLargeError(Exception):
    pass


class _SmallFile(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > _SMALL_BYTES:
            raise _TooLargeError
        return super().write(content)


def is_cheap_to_copy(policy: Any) -> bool:
    try:
        _Pickler(_SmallFile()).dump(policy)
    except Exception:  # It is too large, or holds something that cannot be pickled.
        return False
    return True


class PolicyCopier:
    """Makes copies of a policy as it is now. Raises whatever pickling it raises."""

    def __init__(self, policy: Any) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(policy)
        self._pickled = file.getvalue()
        self._stand_in_makers = pickler.stand_in_makers

    def copy(self, seed: int) -> Any:
        """The random generators that the policy holds are seeded anew, or every episode would draw the same numbers."""
        stand_ins = [make(derived_seed(seed, str(number))) for number, make in enumerate(self._stand_in_makers)]
        return _Unpickler(self._pickled, stand_ins).load()


class _Pickler(cloudpickle.CloudPickler):
    """It writes a number in the place of each object that is not simply copied."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.stand_in_makers: list[_StandInMaker] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        make = _stand_in_maker(value)
        if make is not None and id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.stand_in_makers)
            self.stand_in_makers.append(make)
        return None if make is None else self._numbers[id(value)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, stand_ins: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._stand_ins = stand_ins

    def persistent_load(self, number: int) -> Any:
        return self._stand_ins[number]


def _stand_in_maker(value: Any) -> _StandInMaker | None:
    if isinstance(value, type):  # cloudpickle would define a script's class anew with each copy.
        return lambda _seed: value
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
