"""The environment objects of a simulator's lanes."""

import gc
import time
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium

from rollpack.common import global_generators
from rollpack.envs import true_endings

# After looking for garbage, it waits this many times as long as that took before it looks again.
_GARBAGE_PAUSE_FACTOR = 20


class LaneEnvs:
    """Gives each episode a new object, since `reset` often leaves something of the last episode behind."""

    def __init__(self, factory: Callable[[], gymnasium.Env[Any, Any]], reuse: bool) -> None:
        """With `reuse`, each lane keeps one object for all of its episodes."""
        self._factory = factory
        self._reuse = reuse
        self._generator_states = global_generators.LaneStates()
        self._generators_when_made: dict[int, int] = {}
        self._next_garbage_at = 0.0
        self.by_lane: dict[int, gymnasium.Env[Any, Any]] = {}
        self.env_making_seconds = 0.0  # This is the time that `reuse` would have saved.

    def prepare(self, lane: int, seed: int) -> gymnasium.Env[Any, Any]:
        """The lane's object for the episode of this seed. It has not been reset yet."""
        # An object is not kept if it may have been made with numbers from a global generator that nobody had seeded.
        if self._reuse and self._generators_when_made.get(lane) == global_generators.count_in_use():
            return self.by_lane[lane]
        started, is_replacement = time.perf_counter(), lane in self.by_lane
        if is_replacement:
            self._discard(lane)
        # An object that serves several episodes must be the same whichever of them comes first.
        self._generator_states.begin(lane, 0 if self._reuse else seed, "making an environment")
        self.by_lane[lane] = self._factory()
        self._generators_when_made[lane] = global_generators.count_in_use()
        if is_replacement and not self._reuse:
            self.env_making_seconds += time.perf_counter() - started
        return self.by_lane[lane]

    def close(self) -> None:
        while self.by_lane:
            self.by_lane.popitem()[1].close()

    def _discard(self, lane: int) -> None:
        innermost = weakref.ref(self.by_lane[lane].unwrapped)
        self.by_lane[lane].close()
        true_endings.release(self.by_lane.pop(lane))
        # An object that refers to itself waits for Python's collector, which counts objects and not their bytes. Left
        # to that, thousands of large environments could pile up.
        started = time.perf_counter()
        if innermost() is not None and started >= self._next_garbage_at:
            gc.collect()
            self._next_garbage_at = started + _GARBAGE_PAUSE_FACTOR * (time.perf_counter() - started)
