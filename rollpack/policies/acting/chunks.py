"""The recipe key `chunk`: a policy gives several steps' actions in one call, and they are taken one after another."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollpack.dataset.schema.spaces import Arrays

# The errors of all kinds of policies share these. None has its full stop.
GIVES_ONE_ACTION = "gives one action at a time, so chunk does not apply. Remove that key"
SET_CHUNK = "set chunk to the number of them to take before the next call"


def too_few_actions(count: int, chunk: int) -> str:
    return f"chunk is {chunk}, but the policy gives only {count} at once. Set chunk to {count} or less"


class OpenChunk(NamedTuple):
    """A chunk that has steps left."""

    steps_taken: int
    arrays: Arrays  # Their first axis counts steps.


class Chunks:
    """Keeps what a policy has given for each lane's coming steps, and calls it again when that is used up."""

    def __init__(self, lanes: int, length: int) -> None:
        self._length = length
        self._steps_taken = np.full(lanes, length)
        self._arrays: Arrays = {}  # Their first axis counts lanes, and their second counts steps.

    def discard(self, lanes: int | np.ndarray) -> None:
        """Has these lanes begin a new chunk at their next step."""
        self._steps_taken[lanes] = self._length

    def open_chunk(self, lane: int) -> OpenChunk | None:
        """A copy of a lane's chunk, or None if that is used up."""
        steps_taken = self._steps_taken.item(lane)
        if steps_taken == self._length:
            return None
        return OpenChunk(steps_taken, {name: array[lane].copy() for name, array in self._arrays.items()})

    def resume(self, lane: int, chunk: OpenChunk | None) -> None:
        self._steps_taken[lane] = chunk.steps_taken if chunk else self._length
        if chunk:
            self._store(np.array([lane]), {name: array[None] for name, array in chunk.arrays.items()})

    def next_step(
        self, lanes: np.ndarray, observations: Arrays, policy: Callable[[np.ndarray, Arrays], Arrays]
    ) -> Arrays:
        """A row for each lane.

        `policy` gets the lanes that need a new chunk, and their observations. It gives arrays of (lanes, length, ...).
        """
        rows = np.flatnonzero(self._steps_taken[lanes] == self._length)
        if len(rows):
            due = lanes[rows]
            self._store(due, policy(due, {path: array[rows] for path, array in observations.items()}))
            self._steps_taken[due] = 0
        steps = self._steps_taken[lanes]
        self._steps_taken[lanes] = steps + 1
        return {name: array[lanes, steps] for name, array in self._arrays.items()}

    def _store(self, lanes: np.ndarray, chunks: Arrays) -> None:
        for name, values in chunks.items():
            if name not in self._arrays:
                self._arrays[name] = np.empty((len(self._steps_taken), *values.shape[1:]), values.dtype)
            self._arrays[name][lanes] = values
