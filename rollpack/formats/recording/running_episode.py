"""Holds an episode that has not ended yet, in bounded memory.

Unlike the `Recorder` of collecting, which takes one step of many lanes, this takes many steps of one lane.
"""

from pathlib import Path

import numpy as np

from rollpack.dataset.schema.layout import Column, Layout, stack_frames
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage.encoding import EncodedEpisode, ImageEncoder, encode_episode
from rollpack.dataset.storage.spool import Spool, SpooledRows


class RunningEpisode:
    """Compresses images as they come, and moves what exceeds `memory` bytes to a temporary file in `folder`."""

    def __init__(self, layout: Layout, seed: int, compression: str, memory: int, folder: Path) -> None:
        self._columns = layout.columns
        self._seed = seed
        self._spool = Spool(memory, folder)
        self._most_held_bytes = memory // len(self._columns)
        self._held: dict[str, bytearray] = {}
        self._spooled: dict[str, SpooledRows] = {}
        self._images = {
            path: ImageEncoder(column, compression, self._spool)
            for path, column in self._columns.items()
            if column.image_chunk
        }
        self._latest_stack: np.ndarray | None = None

    @property
    def has_steps(self) -> bool:
        return "rewards" in self._held

    def extend(self, columns: Arrays) -> None:
        """Adds at least one row to each of these columns."""
        for path, rows in columns.items():
            column = self._columns[path]
            if column.image_chunk:
                for frame in self._newest_frames(rows, column) if column.stack else rows:
                    self._images[path].append(frame)
                continue
            self._held.setdefault(path, bytearray()).extend(rows.tobytes())
            if len(self._held[path]) > self._most_held_bytes and path != "rewards":  # The return needs those whole.
                self._move_to_spool(path)

    def finish(self, episode_id: int, terminated: bool, truncated: bool) -> EncodedEpisode:
        for path in self._spooled.keys() & self._held.keys():
            self._move_to_spool(path)
        arrays = {path: self._take_held(path) for path in list(self._held)}
        for path, flag in (("terminations", terminated), ("truncations", truncated)):
            arrays[path] = np.zeros(len(arrays["rewards"]), bool)
            arrays[path][-1] = flag
        return encode_episode(episode_id, self._seed, arrays, self._spooled, self._images, self._columns, {})

    def _take_held(self, path: str) -> np.ndarray:
        column = self._columns[path]
        return np.frombuffer(bytes(self._held.pop(path)), column.dtype).reshape(-1, *column.shape)

    def _move_to_spool(self, path: str) -> None:
        if path not in self._spooled:
            self._spooled[path] = SpooledRows(self._columns[path], self._spool)
        self._spooled[path].append(self._take_held(path))

    def _newest_frames(self, stacks: np.ndarray, column: Column) -> np.ndarray:
        """Only these are stored, so the older frames must be those that a reader will put before them."""
        if self._latest_stack is None:
            first_fits = np.array_equal(stacks[:1], stack_frames(stacks[:1, -1], column))
        else:
            first_fits = np.array_equal(stacks[0, :-1], self._latest_stack[1:])
        if not first_fits or not np.array_equal(stacks[1:, :-1], stacks[:-1, 1:]):
            raise ValueError(
                "a stack of frames does not follow from the one before. The environment under the wrapper that "
                "stacks them must give a new array at each step"
            )
        self._latest_stack = stacks[-1].copy()
        return stacks[:, -1]
