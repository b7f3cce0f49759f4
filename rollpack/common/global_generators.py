"""Gives each episode its own state of the global random generators of NumPy, Python and torch.

Swapping a state in and out at every step is slow, so it is done only for a generator that has been seen in use. The
rollout loop looks for such a use before it gives out any result, and then starts its running episodes again. So an
episode is the same whether the use was seen before it began or while it ran.
"""

import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

# A generator that is being watched has this seed, which no environment is likely to choose for itself.
_WATCH_SEED = 3_141_592_653


class _Generator(Protocol):
    """One library's global random generator."""

    def seed(self, seed: int) -> None: ...

    def get_state(self) -> Any: ...

    def set_state(self, state: Any) -> None: ...

    def watch(self) -> Callable[[], bool]:
        """Returns a function that says whether anything else has drawn from the generator, or seeded it, since."""


class _NumPyGenerator:
    """The generator behind the functions of `np.random`."""

    def seed(self, seed: int) -> None:
        np.random.seed([seed % 2**32, seed // 2**32])

    def get_state(self) -> Any:
        # NumPy takes the state back several times as fast from a list as from an array.
        state: Any = np.random.get_state()
        return state[0], state[1].tolist(), *state[2:]

    def set_state(self, state: Any) -> None:
        np.random.set_state(state)

    def watch(self) -> Callable[[], bool]:
        # Drawing in step with a twin is far quicker than comparing states.
        np.random.seed(_WATCH_SEED)
        twin = np.random.RandomState(_WATCH_SEED)
        return lambda: np.random.random() != twin.random()


class _PythonGenerator:
    """The generator behind the functions of `random`."""

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def get_state(self) -> Any:
        return random.getstate()

    def set_state(self, state: Any) -> None:
        random.setstate(state)

    def watch(self) -> Callable[[], bool]:
        random.seed(_WATCH_SEED)
        twin = random.Random(_WATCH_SEED)
        return lambda: random.random() != twin.random()


class _TorchGenerator:
    """torch's generator for the CPU."""

    def seed(self, seed: int) -> None:
        sys.modules["torch"].default_generator.manual_seed(seed)

    def get_state(self) -> Any:
        return sys.modules["torch"].default_generator.get_state()

    def set_state(self, state: Any) -> None:
        sys.modules["torch"].default_generator.set_state(state)

    def watch(self) -> Callable[[], bool]:
        self.seed(_WATCH_SEED)
        untouched = self.get_state()
        return lambda: not self.get_state().equal(untouched)


_BY_MODULE: dict[str, _Generator] = {
    "numpy": _NumPyGenerator(),
    "random": _PythonGenerator(),
    "torch": _TorchGenerator(),
}
# The generators belong to the whole process, and so does this list of those that have been seen in use.
_in_use: list[_Generator] = []


def _imported() -> list[_Generator]:
    return [generator for module, generator in _BY_MODULE.items() if sys.modules.get(module)]


def count_in_use() -> int:
    return len(_in_use)


def assume_all_in_use() -> None:
    """Has every generator swapped from now on, for a caller that cannot start an episode again."""
    _in_use[:] = _imported()


def forget_uses() -> None:
    """Stops all swapping, for a process that has no episode running and turns to another environment and policy."""
    _in_use.clear()


def derived_seed(seed: int, purpose: str) -> int:
    """A seed of 64 bits. Streams from one seed for two purposes have nothing in common."""
    return int.from_bytes(hashlib.sha256(f"{purpose}\t{seed}".encode()).digest()[:8], "big")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds all the generators, and puts their states back afterwards."""
    states = {generator: generator.get_state() for generator in _imported()}
    for generator in states:
        generator.seed(seed)
    try:
        yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


class Watch:
    """Notices when a generator comes into use. It reseeds those that it watches."""

    def __init__(self) -> None:
        self._was_used: dict[_Generator, Callable[[], bool]] = {}
        self.has_seen_new_use()

    def has_seen_new_use(self) -> bool:
        """Whether anything may have been drawn, since the last call, from a state that belonged to no episode."""
        news = False
        for generator in _imported():
            if generator in _in_use:
                continue
            if generator not in self._was_used:  # Its library has just been imported, perhaps in order to draw from it.
                self._was_used[generator] = generator.watch()
                news = True
            elif self._was_used[generator]():
                _in_use.append(generator)
                news = True
        return news


class LaneStates:
    """Holds each lane's state of every generator that is in use. While none is, the methods do nothing."""

    def __init__(self) -> None:
        self._states: dict[int, dict[_Generator, Any]] = {}

    def begin(self, lane: int, seed: int, purpose: str) -> None:
        """Seeds the generators for this lane, and leaves that state loaded."""
        states = self._states[lane] = {}
        for generator in _in_use:
            generator.seed(derived_seed(seed, purpose))
            states[generator] = generator.get_state()

    def states_of(self, lane: int) -> dict[str, Any]:
        """A lane's states, by module, for `resume`."""
        return {module: self._states[lane][each] for module, each in _BY_MODULE.items() if each in self._states[lane]}

    def resume(self, lane: int, states: dict[str, Any], seed: int, purpose: str) -> None:
        """Gives a lane these states, and seeds any generator that they lack, whether or not it is in use."""
        self._states[lane] = {_BY_MODULE[module]: state for module, state in states.items()}
        for generator in _imported():
            if generator not in self._states[lane]:
                generator.seed(derived_seed(seed, purpose))
                self._states[lane][generator] = generator.get_state()

    def load(self, lane: int) -> None:
        for generator, state in self._states[lane].items():
            generator.set_state(state)

    def save(self, lane: int) -> None:
        states = self._states[lane]
        for generator in states:
            states[generator] = generator.get_state()
