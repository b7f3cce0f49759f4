"""Runs of consecutive steps, and whole episodes. streams.py has the windows that cross the ends of episodes."""

from typing import NamedTuple

import numpy as np

from rollpack.common import trees
from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.numbering import Numbering
from rollpack.dataset.reading.sampling.base import Batch, Sampler, SamplerOptions, require_integer
from rollpack.dataset.reading.sampling.batch_columns import POSITION, STEP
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
    frame_stride: int
    across_episodes: bool | str
    final_rows: bool

    def check(self) -> None:
        require_integer("length", self.length)
        require_integer("stride", 1 if self.stride is None else self.stride)
        require_integer("history", self.history, least=0)
        require_integer("frame_stride", self.frame_stride)
        require(self.final_rows in (True, False), f"final_rows takes True or False, not {self.final_rows!r}")
        require(self.across_episodes or not self.final_rows, "final_rows needs across_episodes=True")
        require(self.history < self.length, f"history must be less than the length, {self.length}")
        require(self.end in ("drop", "pad", "tile"), f"end takes 'drop', 'pad' or 'tile', not {self.end!r}")
        require(self.pad in ("left", "right"), f"pad takes 'left' or 'right', not {self.pad!r}")
        has_padding = self.end != "drop" or self.history
        require(self.pad == "right" or has_padding, "With end='drop' no window is padded. Use end='pad' or end='tile'")

    @property
    def reach(self) -> int:
        """How many steps a window covers, from its start to its last frame."""
        return (self.length - self.history - 1) * self.frame_stride + 1

    def counts(self, episode_lengths: np.ndarray) -> np.ndarray:
        """How many windows each episode has."""
        length, stride = self.reach, self.stride or 1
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
        self._steps = Numbering(reader.lengths[rows])
        self._episode_lengths = self._columns.lengths
        self._windows = Numbering(self._count_windows())
        whole = "stream" if shape.across_episodes else "episode"
        require(self._windows.total, f"No {whole} has {shape.reach} steps. Use shorter windows, or end='pad'")

        self._allowed_windows = None if allowed_steps is None else self._windows_at(allowed_steps)
        counts = self._windows.counts if self._allowed_windows is None else self._windows.tally(self._allowed_windows)
        require(counts.any(), "No window starts at a step that where allows. With end='tile', one does at each")
        if shape.stride is not None or self._is_shuffled:
            self._make_passes_over("window", int(counts.sum()), is_weighted=by == "episode")
        self._chooser = ItemChooser(counts, by, self._source_weights)

    def _count_windows(self) -> np.ndarray:
        return self._shape.counts(self._episode_lengths)

    def _steps_from_the_first_window(self, episodes: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        """How far these steps lie after the first start of a window in their episode."""
        return timesteps

    def _windows_at(self, steps: np.ndarray) -> np.ndarray:
        episodes, timesteps = self._steps.locate(steps)
        numbers, remainders = np.divmod(self._steps_from_the_first_window(episodes, timesteps), self._shape.stride or 1)
        exists = (remainders == 0) & (numbers < self._windows.counts[episodes])
        return (self._windows.starts[episodes] + numbers)[exists]

    def _draw(self, numbers: range) -> Batch:
        if self._items_in_a_pass:
            candidates = self._items_of_pass(numbers)
        else:
            candidates = self._chooser.draw(self._uniforms(numbers, self._chooser.uniforms_per_item))
        windows = candidates if self._allowed_windows is None else self._allowed_windows[candidates]
        episodes, number_in_episode = self._windows.locate(windows)
        shape = self._shape
        return self._fill(episodes, number_in_episode * (shape.stride or 1) - shape.history * shape.frame_stride)

    def _fill(self, episodes: np.ndarray, starts: np.ndarray) -> Batch:
        """The windows whose first frames lie this far after the first start of a window in their episode."""
        shape = self._shape
        steps, mask = steps_of_runs(
            starts, self._episode_lengths[episodes], shape.length, shape.pad, shape.frame_stride
        )
        return with_mask(self._columns.fill(episodes[:, None], steps), mask)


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
        if self._is_shuffled:
            self._make_passes_over("episode", self._chances.total, is_weighted=by == "step")

    def _draw(self, numbers: range) -> Batch:
        if self._is_shuffled:
            chances = self._items_of_pass(numbers)
        else:
            chances = self._chooser.draw(self._uniforms(numbers, self._chooser.uniforms_per_item))
        episodes, _ = self._chances.locate(chances)
        lengths = self._episode_lengths[episodes]
        steps, mask = steps_of_runs(np.zeros_like(lengths), lengths, int(lengths.max()), "right")
        return with_mask(self._columns.fill(episodes[:, None], steps), mask)


def steps_of_runs(
    starts: np.ndarray, episode_lengths: np.ndarray, length: int, pad: str, frame_stride: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The steps of some runs, and a mask of those that exist. The nearest step stands in for any other."""
    steps, last_steps = starts[:, None] + np.arange(length) * frame_stride, episode_lengths[:, None] - 1
    if pad == "left":
        steps = steps - (steps > last_steps).sum(axis=1, keepdims=True) * frame_stride
    mask = (steps >= np.maximum(starts, 0)[:, None]) & (steps <= last_steps)
    return steps.clip(0, last_steps), mask


def with_mask(batch: Batch, mask: np.ndarray) -> Batch:
    """Adds the mask to a batch, and sets every other column to zero where it is false."""
    if not mask.all():
        for array in trees.leaves(batch):
            array[~mask] = np.zeros((), array.dtype)
    return {**batch, "mask": mask}
