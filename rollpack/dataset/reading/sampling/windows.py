"""Runs of consecutive steps, and whole episodes. Neither crosses the end of an episode."""

from typing import NamedTuple

import numpy as np

from rollpack.common import trees
from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.numbering import Numbering
from rollpack.dataset.reading.sampling.base import Batch, Sampler, SamplerOptions, require_integer
from rollpack.dataset.reading.sampling.batch_columns import POSITION, STEP, BatchColumns
from rollpack.dataset.reading.sampling.choice import ItemChooser
from rollpack.errors import require

_DEFAULT_COLUMNS = (*STEP, *POSITION)


class WindowShape(NamedTuple):
    """The arguments of `Dataset.windows` that have the same names."""

    length: int
    stride: int | None
    end: str
    pad: str
    history: int

    def check(self) -> None:
        require_integer("length", self.length)
        require_integer("stride", 1 if self.stride is None else self.stride)
        require_integer("history", self.history, least=0)
        require(self.history < self.length, f"history must be less than the length, {self.length}")
        require(self.end in ("drop", "pad", "tile"), f"end takes 'drop', 'pad' or 'tile', not {self.end!r}")
        require(self.pad in ("left", "right"), f"pad takes 'left' or 'right', not {self.pad!r}")
        has_padding = self.end != "drop" or self.history
        require(self.pad == "right" or has_padding, "With end='drop' no window is padded. Use end='pad' or end='tile'")

    def counts(self, episode_lengths: np.ndarray) -> np.ndarray:
        """How many windows each episode has."""
        length, stride = self.length - self.history, self.stride or 1
        if self.end == "drop":
            return np.maximum((episode_lengths - length) // stride + 1, 0)
        starting_inside = divide_rounding_up(episode_lengths, stride)
        if self.end == "tile" or self.stride is None:  # A random window that may be padded can start at any step.
            return starting_inside
        until_one_reaches_the_end = divide_rounding_up(np.maximum(episode_lengths - length, 0), stride) + 1
        return np.minimum(starting_inside, until_one_reaches_the_end)


class WindowSampler(Sampler):
    """A sampler of runs of consecutive steps, as `Dataset.windows` returns it.

    Each array of a batch has the leading axes (batch_size, length). The default columns are those of a transition,
    without `next_observations`. Where a window has padding, `mask` is false and every other column is zero.
    """

    def __init__(
        self,
        reader: ColumnReader,
        rows: np.ndarray,
        batch_size: int,
        shape: WindowShape,
        by: str,
        allowed_steps: np.ndarray | None,
        options: SamplerOptions,
    ) -> None:
        """Numbers the windows through the whole view. A "candidate" is a position among the allowed windows."""
        shape.check()
        super().__init__(reader, rows, batch_size, _DEFAULT_COLUMNS, options)
        self._shape = shape
        self._in_order = shape.stride is not None
        is_weighted = by == "episode" or self._source_weights
        require(not (self._in_order and is_weighted), "With a stride each window comes once, so none can be likelier")
        self._steps = Numbering(reader.lengths[rows])
        self._episode_lengths = self._columns.lengths
        self._windows = Numbering(shape.counts(self._episode_lengths))
        needed = shape.length - shape.history
        require(self._windows.total, f"No episode has {needed} steps. Use shorter windows, or end='pad'")

        self._allowed_windows = None if allowed_steps is None else self._windows_at(allowed_steps)
        counts = self._windows.counts if self._allowed_windows is None else self._windows.tally(self._allowed_windows)
        self._candidate_count = int(counts.sum())
        require(
            self._candidate_count, "No window starts at a step that where allows. With end='tile', one does at each"
        )
        self._chooser = ItemChooser(counts, by, self._source_weights)

    def _windows_at(self, steps: np.ndarray) -> np.ndarray:
        episodes, timesteps = self._steps.locate(steps)
        numbers, remainders = np.divmod(timesteps, self._shape.stride or 1)
        exists = (remainders == 0) & (numbers < self._windows.counts[episodes])
        return (self._windows.starts[episodes] + numbers)[exists]

    def _batches_in_a_pass(self) -> int | None:
        return divide_rounding_up(self._candidate_count, self.batch_size) if self._in_order else None

    def _draw(self, numbers: range) -> Batch:
        if self._in_order:
            candidates = (np.array(numbers)[:, None] * self.batch_size + np.arange(self.batch_size)).ravel()
            candidates = candidates[candidates < self._candidate_count]
        else:
            candidates = self._chooser.draw(self._uniforms(numbers, self._chooser.uniforms_per_item))
        windows = candidates if self._allowed_windows is None else self._allowed_windows[candidates]
        episodes, number_in_episode = self._windows.locate(windows)
        shape, lengths = self._shape, self._episode_lengths[episodes]
        starts = number_in_episode * (shape.stride or 1) - shape.history
        return _padded_runs(self._columns, episodes, starts, lengths, shape.length, shape.pad)


class EpisodeSampler(Sampler):
    """A sampler of whole episodes, as `Dataset.episode_sampler` returns it.

    A batch is like one of windows that are as long as its longest episode, and its `mask` is false on the padding.
    """

    one_at_a_time = True  # Each batch is padded to its own longest episode.

    def __init__(
        self, reader: ColumnReader, rows: np.ndarray, batch_size: int, by: str, options: SamplerOptions
    ) -> None:
        require(by in ("step", "episode"), f"by takes 'step' or 'episode', not {by!r}")
        super().__init__(reader, rows, batch_size, _DEFAULT_COLUMNS, options)
        self._episode_lengths = self._columns.lengths
        # An episode is drawn in proportion to how many of these chances it has.
        self._chances = Numbering(self._episode_lengths if by == "step" else np.minimum(self._episode_lengths, 1))
        self._chooser = ItemChooser(self._chances.counts, "step", self._source_weights)

    def _draw(self, numbers: range) -> Batch:
        episodes, _ = self._chances.locate(self._chooser.draw(self._uniforms(numbers, self._chooser.uniforms_per_item)))
        lengths = self._episode_lengths[episodes]
        return _padded_runs(self._columns, episodes, np.zeros_like(lengths), lengths, int(lengths.max()), "right")


def _padded_runs(
    columns: BatchColumns, episodes: np.ndarray, starts: np.ndarray, episode_lengths: np.ndarray, length: int, pad: str
) -> Batch:
    """A batch of runs of steps. Where a run has no step of its episode, `mask` is false and every column is zero."""
    steps, last_steps = starts[:, None] + np.arange(length), episode_lengths[:, None] - 1
    if pad == "left":
        steps = steps - np.maximum(steps[:, -1:] - last_steps, 0)
    mask = (steps >= np.maximum(starts, 0)[:, None]) & (steps <= last_steps)
    batch = columns.fill(episodes[:, None], steps.clip(0, last_steps))
    if not mask.all():
        for array in trees.leaves(batch):
            array[~mask] = np.zeros((), array.dtype)
    return {**batch, "mask": mask}
