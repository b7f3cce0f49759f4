"""Windows that run on from one episode into the next. A stream is episodes laid end to end, in the view's order."""

from collections.abc import Sequence

import numpy as np

from rollpack.common import trees
from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.reading.column_names import as_list
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.numbering import Numbering
from rollpack.dataset.reading.sampling.base import Batch, SamplerOptions
from rollpack.dataset.reading.sampling.batch_columns import END_MARKS, POSITION, STATES, STEP, TRANSITION, split_prefix
from rollpack.dataset.reading.sampling.windows import WindowSampler, WindowShape, steps_of_runs, with_mask
from rollpack.dataset.schema.variation import VARIATION
from rollpack.errors import require

_WITHIN_SOURCE = "within_source"


class StreamSampler(WindowSampler):
    """A sampler of windows that cross the ends of episodes, as `Dataset.windows` returns it with `across_episodes`.

    A window belongs to the episode in which it starts. So `by`, `where` and `source_weights` choose starts as ever.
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
        across, has_final_rows = shape.across_episodes, shape.final_rows
        require(across in (True, _WITHIN_SOURCE), f"across_episodes takes True or '{_WITHIN_SOURCE}', not {across!r}")
        require(shape.frame_stride == 1, "frame_stride would skip the ends of episodes, so across_episodes refuses it")
        require(
            across == _WITHIN_SOURCE or options.get("source_weights") is None,
            f"source_weights needs windows that stay in one source. Pass across_episodes='{_WITHIN_SOURCE}'",
        )
        names = _column_names(reader, options.get("columns"), has_final_rows)
        if has_final_rows:
            require(
                not reader.table["lacks_final_observation"][rows].any(),
                "Some of these episodes have no final observation for final_rows to give. Leave that option out, or "
                "sample from data[[episode.has_final_observation for episode in data]]",
            )
        self._stored_lengths = reader.lengths[rows]
        self._stream_numbers = reader.table["source"][rows] if across == _WITHIN_SOURCE else np.zeros_like(rows)
        super().__init__(reader, rows, batch_size, shape, by, allowed_steps, {**options, "columns": names})
        if has_final_rows:
            self._final_columns = self._columns.only([name for name in names if _exists_in_a_final_row(name)])
            self._terminations = self._columns.only(["terminations"])

    def _count_windows(self) -> np.ndarray:
        """Lays out the streams, one after the other, and gives how many windows start in each episode."""
        row_counts = self._episode_lengths + self._shape.final_rows
        self._order = np.argsort(self._stream_numbers, kind="stable")
        self._places = Numbering(row_counts[self._order])
        first_places = self._places.starts[np.argsort(self._order)]
        streams = Numbering(np.bincount(self._stream_numbers, row_counts).astype(np.int64))
        # The arrays from here on have an entry for each episode.
        self._stream_starts = streams.starts[self._stream_numbers]
        self._stream_lengths = streams.counts[self._stream_numbers]
        offsets, stride = first_places - self._stream_starts, self._shape.stride or 1
        windows_in_stream = self._shape.counts(self._stream_lengths)
        earlier_windows = np.minimum(divide_rounding_up(offsets, stride), windows_in_stream)
        self._first_starts_in_stream = earlier_windows * stride
        self._first_timesteps = self._first_starts_in_stream - offsets
        return np.minimum(divide_rounding_up(offsets + row_counts, stride), windows_in_stream) - earlier_windows

    def _steps_from_the_first_window(self, episodes: np.ndarray, timesteps: np.ndarray) -> np.ndarray:
        return timesteps - self._first_timesteps[episodes]

    def _fill(self, episodes: np.ndarray, starts: np.ndarray) -> Batch:
        starts = starts + self._first_starts_in_stream[episodes]
        lengths, shape = self._stream_lengths[episodes], self._shape
        places_in_stream, mask = steps_of_runs(starts, lengths, shape.length, shape.pad)
        positions, timesteps = self._places.locate(self._stream_starts[episodes, None] + places_in_stream)
        fill = self._fill_with_final_rows if shape.final_rows else self._fill_with_steps
        return with_mask(fill(self._order[positions], timesteps), mask)

    def _fill_with_steps(self, episodes: np.ndarray, timesteps: np.ndarray) -> Batch:
        batch = self._columns.fill(episodes, timesteps)
        if "truncations" in batch:
            # An episode whose last step has no next observation ends a step early, and the stream must show that.
            lengths = self._episode_lengths[episodes]
            batch["truncations"] |= (timesteps == lengths - 1) & (lengths < self._stored_lengths[episodes])
        return batch

    def _fill_with_final_rows(self, episodes: np.ndarray, timesteps: np.ndarray) -> Batch:
        is_last = timesteps == self._episode_lengths[episodes]
        batch = self._columns.fill(episodes, timesteps - is_last)
        final = self._final_columns.fill(episodes[is_last], timesteps[is_last]) if is_last.any() else {}
        for name, column in batch.items():
            if name.partition("/")[0] == VARIATION:  # It is the same in every row of an episode.
                continue
            for keys, array in trees.leaves_by_keys(column).items():
                array[is_last] = trees.value_at(final[name], keys) if name in final else np.zeros((), array.dtype)
        terminated_before = self._terminations.fill(episodes, np.maximum(timesteps - 1, 0))["terminations"]
        return {**batch, "is_last": is_last, "is_terminal": terminated_before & (timesteps > 0)}


def _column_names(reader: ColumnReader, wanted: Sequence[str] | None, has_final_rows: bool) -> list[str]:
    """The columns to fill. Without final rows, `next_observations` is what holds an episode's final observation."""
    usual = STEP if has_final_rows else TRANSITION
    names = as_list(wanted or [name for name in (*usual, *POSITION) if name != "rewards" or reader.layout.has_rewards])
    for name in names:
        require(has_final_rows or name not in END_MARKS, f"{name} needs final_rows=True")
        is_next = split_prefix(name)[0] == "next_"
        require(not (has_final_rows and is_next), f"With final_rows, {name} is the next row. Leave it out")
    return [name for name in dict.fromkeys([*names, "is_first"]) if name not in END_MARKS]


def _exists_in_a_final_row(name: str) -> bool:
    prefix, stored_name = split_prefix(name)
    return prefix == "previous_" or stored_name.startswith(STATES) or name in (*POSITION, "source")
