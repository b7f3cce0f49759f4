"""Runs of consecutive steps, and whole episodes. Neither crosses the end of an episode."""

import numpy as np

from rollpack.dataset.sampling.columns import POSITION, TRANSITION, BatchColumns
from rollpack.dataset.sampling.stream import Batch, Population, Stream, StreamOptions, below, require_count
from rollpack.dataset.store import Store
from rollpack.dataset.trees import paths
from rollpack.errors import require

_DEFAULT_COLUMNS = [name for name in (*TRANSITION, *POSITION) if name != "next_observations"]


def _runs(columns: BatchColumns, episodes: np.ndarray, starts: np.ndarray, ends: np.ndarray, length: int) -> Batch:
    """Past an episode's end, `mask` is false and every column is zero."""
    steps = starts[:, None] + np.arange(length)
    mask = steps < ends[:, None]
    batch = columns.fill(episodes[:, None], np.minimum(steps, ends[:, None] - 1))
    if not mask.all():
        for array in paths(batch):
            array[~mask] = np.zeros((), array.dtype)
    return {**batch, "mask": mask}


class WindowSampler(Stream):
    def __init__(
        self,
        store: Store,
        rows: np.ndarray,
        batch_size: int,
        length: int,
        stride: int | None,
        end: str,
        options: StreamOptions,
    ) -> None:
        require_count("length", length)
        require_count("stride", 1 if stride is None else stride)
        require(end in ("drop", "pad", "tile"), f"end takes 'drop', 'pad' or 'tile', not {end!r}")
        super().__init__(store, rows, batch_size, _DEFAULT_COLUMNS, options)
        self._length, self._stride, self._in_order = length, stride or 1, stride is not None
        self._lengths = lengths = store.lengths[rows]
        counts = -(-lengths // self._stride)  # every start inside the episode
        if end == "drop":
            counts = np.maximum((lengths - length) // self._stride + 1, 0)
        elif end == "pad":  # up to the first window that reaches the end
            counts = np.minimum(counts, -(-np.maximum(lengths - length, 0) // self._stride) + 1)
        self._windows = Population(counts)
        require(self._windows.size, f"No episode has {length} steps. Use shorter windows, or end='pad'")

    def _global_batches(self) -> int | None:
        return -(-self._windows.size // self.batch_size) if self._in_order else None

    def _draw(self, numbers: range) -> Batch:
        if self._in_order:
            items = (np.array(numbers)[:, None] * self.batch_size + np.arange(self.batch_size)).ravel()
            items = items[items < self._windows.size]
        else:
            items = below(self._uniforms(numbers, 1)[0], self._windows.size)
        episodes, within = self._windows.locate(items)
        return _runs(self._columns, episodes, within * self._stride, self._lengths[episodes], self._length)


class EpisodeSampler(Stream):
    one_at_a_time = True

    def __init__(self, store: Store, rows: np.ndarray, batch_size: int, by: str, options: StreamOptions) -> None:
        require(by in ("step", "episode"), f"by takes 'step' or 'episode', not {by!r}")
        super().__init__(store, rows, batch_size, _DEFAULT_COLUMNS, options)
        self._lengths = store.lengths[rows]
        self._tickets = Population(self._lengths if by == "step" else np.ones(len(rows), np.int64))

    def _draw(self, numbers: range) -> Batch:
        episodes, _ = self._tickets.locate(below(self._uniforms(numbers, 1)[0], self._tickets.size))
        ends = self._lengths[episodes]
        return _runs(self._columns, episodes, np.zeros_like(ends), ends, int(ends.max()))
