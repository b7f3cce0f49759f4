"""Notices float64 values that are so large, beside their changes, that float32 would blur those."""

import copy
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from rollpack.common import global_generators, trees
from rollpack.envs.inspection import random_steps
from rollpack.errors import LaneError

BLURRED = "has large values whose changes float32 would blur. Set record.float64"
# Up to this size, float32 is never off by more than the error below.
_LARGE = 2.0**15
_HARMLESS_ERROR = 1e-3
_BLURRED_SHARE = 0.1
_SMALLEST_CHANGE = 1e-6  # A large value that changes by less is taken to be constant.
_ROWS_AT_ONCE = 50


def float32_would_blur(rows: np.ndarray) -> bool:
    """Whether rounding moves some number by over a tenth of the most that it changes from one row to the next."""
    if len(rows) < 2:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        error = np.abs(rows.astype(np.float32) - rows).max(axis=0)
        change = np.abs(np.diff(rows, axis=0)).max(axis=0)
        return bool(((error > _HARMLESS_ERROR) & (change > _SMALLEST_CHANGE) & (error > _BLURRED_SHARE * change)).any())


def is_blurred_from_the_start(make: Callable[[], gymnasium.Env[Any, Any]]) -> bool:
    """Tries a few steps of an environment whose first observation is large already."""
    with global_generators.seeded(0), closing(make()) as env:
        start = copy.deepcopy(env.reset(seed=0)[0])
        leaves = {keys: np.asarray(leaf) for keys, leaf in trees.leaves_by_keys(start).items()}
        large = [keys for keys, leaf in leaves.items() if leaf.dtype == np.float64 and is_large(leaf)]
        if not large:
            return False
        observations = [start, *(copy.deepcopy(observation) for observation, _ in random_steps(env, _ROWS_AT_ONCE))]
    return any(float32_would_blur(np.array([trees.value_at(each, keys) for each in observations])) for keys in large)


def is_large(values: np.ndarray) -> bool:
    # This runs at every step, and the sum of squares is quicker to find than the largest value.
    return bool(np.vdot(values, values) >= _LARGE**2)


class RoundingWatch:
    """Keeps the latest large observations of each lane as they were given, and raises LaneError if they are blurred."""

    def __init__(self) -> None:
        self._rows: dict[int, dict[str, list[np.ndarray]]] = {}

    def begin(self, lane: int) -> None:
        self._rows.pop(lane, None)

    def note(self, lane: int, path: str, exact: np.ndarray) -> None:
        if not is_large(exact):
            return
        rows = self._rows.setdefault(lane, {}).setdefault(path, [])
        if len(rows) == 2 * _ROWS_AT_ONCE:
            self.check(lane)
            del rows[:_ROWS_AT_ONCE]  # The rest stay, so that the episode's end is not judged by a few rows.
        rows.append(exact.copy())

    def check(self, lane: int) -> None:
        for path, rows in self._rows.get(lane, {}).items():
            if float32_would_blur(np.array(rows)):
                raise LaneError(lane, f"{path} {BLURRED}")
