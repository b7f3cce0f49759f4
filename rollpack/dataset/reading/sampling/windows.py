"""Runs of consecutive steps, and whole episodes. Neither crosses the end of an episode."""

import numpy as np

from rollpack.common import trees
from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.numbering import Numbering
from rollpack.dataset.reading.sampling.base import Batch, Sampler, SamplerOptions, integers_below, require_integer
from rollpack.dataset.reading.sampling.batch_columns import POSITION, TRANSITION, BatchColumns
from rollpack.errors import require

_DEFAULT_COLUMNS = [name for name in (*TRANSITION, *POSITION) if name != "next_observations"]


class WindowSampler(Sampler):
    """What `Dataset.windows` returns."""

    def __init__(
        self,
        reader: ColumnReader,
        rows: np.ndarray,
        batch_size: int,
        length: int,
        stride: int | None,
        end: str,
        options: SamplerOptions,
    ) -> None:
        self._in_order = stride is not None
        self._stride = 1 if stride is None else stride
        self._length = length
        require_integer("length", length)
        require_integer("stride", self._stride)
        require(end in ("drop", "pad", "tile"), f"end takes 'drop', 'pad' or 'tile', not {end!r}")
        super().__init__(reader, rows, batch_size, _DEFAULT_COLUMNS, options)
        self._episode_lengths = reader.lengths[rows]
        self._windows = Numbering(_window_counts(self._episode_lengths, length, self._stride, end))
        require(self._windows.total, f"No episode has {length} steps. Use shorter windows, or end='pad'")

    def _batches_in_a_pass(self) -> int | None:
        return divide_rounding_up(self._windows.total, self.batch_size) if self._in_order else None

    def _draw(self, numbers: range) -> Batch:
        if self._in_order:
            windows = (np.array(numbers)[:, None] * self.batch_size + np.arange(self.batch_size)).ravel()
            windows = windows[windows < self._windows.total]
        else:
            [uniforms] = self._uniforms(numbers, 1)
            windows = integers_below(self._windows.total, uniforms)
        episodes, number_in_episode = self._windows.locate(windows)
        starts = number_in_episode * self._stride
        return _padded_runs(self._columns, episodes, starts, self._episode_lengths[episodes], self._length)


class EpisodeSampler(Sampler):
    """What `Dataset.episode_sampler` returns."""

    one_at_a_time = True  # Each batch is padded to its own longest episode.

    def __init__(
        self, reader: ColumnReader, rows: np.ndarray, batch_size: int, by: str, options: SamplerOptions
    ) -> None:
        require(by in ("step", "episode"), f"by takes 'step' or 'episode', not {by!r}")
        super().__init__(reader, rows, batch_size, _DEFAULT_COLUMNS, options)
        self._episode_lengths = reader.lengths[rows]
        # An episode is drawn in proportion to how many of these chances it has.
        self._chances = Numbering(self._episode_lengths if by == "step" else np.ones(len(rows), np.int64))

    def _draw(self, numbers: range) -> Batch:
        [uniforms] = self._uniforms(numbers, 1)
        episodes, _ = self._chances.locate(integers_below(self._chances.total, uniforms))
        lengths = self._episode_lengths[episodes]
        return _padded_runs(self._columns, episodes, np.zeros_like(lengths), lengths, int(lengths.max()))


def _window_counts(episode_lengths: np.ndarray, length: int, stride: int, end: str) -> np.ndarray:
    if end == "drop":
        return np.maximum((episode_lengths - length) // stride + 1, 0)
    starting_inside = divide_rounding_up(episode_lengths, stride)
    if end == "tile":
        return starting_inside
    until_one_reaches_the_end = divide_rounding_up(np.maximum(episode_lengths - length, 0), stride) + 1
    return np.minimum(starting_inside, until_one_reaches_the_end)


def _padded_runs(
    columns: BatchColumns, episodes: np.ndarray, starts: np.ndarray, episode_lengths: np.ndarray, length: int
) -> Batch:
    """Past an episode's end, `mask` is false and every column is zero."""
    steps = starts[:, None] + np.arange(length)
    mask = steps < episode_lengths[:, None]
    batch = columns.fill(episodes[:, None], np.minimum(steps, episode_lengths[:, None] - 1))
    if not mask.all():
        for array in trees.leaves(batch):
            array[~mask] = np.zeros((), array.dtype)
    return {**batch, "mask": mask}
