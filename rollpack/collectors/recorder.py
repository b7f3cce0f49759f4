"""Turns the steps of many lanes into whole episodes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.collectors.infos import InfoLog, InfoRules
from rollpack.collectors.seeds import EpisodeStart
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage import episode_metadata
from rollpack.dataset.storage.encoding import EncodedEpisode, ImageEncoder, encode_episode
from rollpack.dataset.storage.episode_table import UNKNOWN
from rollpack.dataset.storage.spool import Spool, SpooledRows
from rollpack.errors import LaneError

_END_FLAGS = ("terminations", "truncations")
_MOST_BUFFER_STEPS = 256
_MOST_BUFFER_BYTES = 2**23
# All lanes together may hold this much of their episodes as arrays, and as much again in compressed form.
_HELD_BYTES = 2**26
# A column with rows this narrow is always held whole. That covers the rewards, which the episode's return needs.
_NARROW_ROW_BYTES = 16


@dataclass(slots=True)
class _OpenEpisode:
    """What has been recorded of an episode that is still running."""

    start: EpisodeStart
    first_buffer_row: int  # Its steps from this row on are still in the buffer.
    pieces: dict[str, list[np.ndarray]]  # Its earlier steps have been moved here.
    spool: Spool
    spooled: dict[str, SpooledRows]  # Once the episode is large, the pieces of its wide columns move on to here.
    images: dict[str, ImageEncoder]
    infos: InfoLog | None
    metadata: bytes
    held_bytes: int = 0


class Recorder:
    """Gathers the steps of all lanes, and gives out each episode when it ends.

    Each step is one row of a buffer that all lanes share. So it costs a few array assignments, however many lanes there
    are. Work for each lane is needed only when the buffer is full, when an episode ends, and for images and infos.
    """

    def __init__(
        self,
        layout: Layout,
        lanes: int,
        compression: str,
        info_rules: InfoRules | None = None,
        spool_folder: Path | None = None,
        is_replay: bool = False,
    ) -> None:
        # A replay gives what a dataset already holds, so it may have values that a new episode may not.
        self._is_replay = is_replay
        self._spool_folder = spool_folder
        self._bytes_per_lane = _HELD_BYTES // lanes
        self._columns = layout.columns
        self._compression = compression
        self._info_rules = info_rules
        self._image_columns = {path: column for path, column in layout.columns.items() if column.image_chunk}
        # Where info dicts are not recorded, any info keys of the layout are given as columns, like all the others.
        buffered = {
            path: column
            for path, column in layout.columns.items()
            if not (column.image_chunk or (column.is_info_key and info_rules) or path in _END_FLAGS)
        }
        step_bytes = lanes * sum(column.row_bytes for column in buffered.values())
        self._buffer_rows = max(1, min(_MOST_BUFFER_STEPS, _MOST_BUFFER_BYTES // step_bytes))
        self._buffers = {
            path: np.zeros((self._buffer_rows, lanes, *column.shape), column.dtype) for path, column in buffered.items()
        }
        self._float_observations = [
            path for path, column in buffered.items() if path.startswith("observations") and column.dtype.kind == "f"
        ]
        self._wide_paths = [
            path for path, column in buffered.items() if column.row_bytes > _NARROW_ROW_BYTES and not column.mask
        ]
        self._next_row = 0
        self._episodes: dict[int, _OpenEpisode] = {}

    def begin(
        self, lane: int, start: EpisodeStart, first_rows: Arrays, reset_info: Any = None, instruction: str | None = None
    ) -> None:
        """Opens an episode. `first_rows` is what the reset gave: a row for each column that has T+1 rows."""
        pieces = {path: [first_rows[path][None]] if path in first_rows else [] for path in self._buffers}
        spool = Spool(self._bytes_per_lane, self._spool_folder)
        images = {path: ImageEncoder(column, self._compression, spool) for path, column in self._image_columns.items()}
        for path, encoder in images.items():
            encoder.append(first_rows[path])
        infos = InfoLog(self._info_rules, reset_info) if self._info_rules else None
        facts = (infos.metadata if infos else {}) | ({episode_metadata.INSTRUCTION: instruction} if instruction else {})
        metadata = episode_metadata.encode(facts)
        self._episodes[lane] = _OpenEpisode(start, self._next_row, pieces, spool, {}, images, infos, metadata)

    def record(self, lanes: np.ndarray, columns: Arrays, infos: list[dict[str, Any]] | None) -> None:
        """Adds one step to the episodes of these lanes. `columns` and `infos` have a row for each."""
        if self._next_row == self._buffer_rows:
            self._empty_buffers()
        # Assigning to a slice is faster than assigning to a list of lanes. They are in order.
        first, last = lanes.item(0), lanes.item(-1)
        place = self._next_row, slice(first, last + 1) if last - first + 1 == len(lanes) else lanes
        for path, buffer in self._buffers.items():
            buffer[place] = columns[path]
        self._next_row += 1
        for path in self._image_columns:
            for lane, frame in zip(lanes.tolist(), columns[path], strict=True):
                self._episodes[lane].images[path].append(frame)
        if infos is not None:
            for lane, info in zip(lanes.tolist(), infos, strict=True):
                info_log = self._episodes[lane].infos
                if info_log is not None:
                    info_log.append(info)

    def discard(self, lane: int) -> None:
        self._episodes.pop(lane, None)  # An error may have kept the episode from beginning, or from finishing.

    def finish(self, lane: int, terminated: bool, truncated: bool, success: int = UNKNOWN) -> EncodedEpisode:
        """Closes a lane's episode, checks its values, and encodes it for storage."""
        episode = self._episodes.pop(lane)
        arrays, latest = {}, (slice(episode.first_buffer_row, self._next_row), lane)
        for path, buffer in self._buffers.items():
            earlier = episode.pieces[path]
            arrays[path] = np.concatenate([*earlier, buffer[latest]]) if earlier else buffer[latest].copy()
        for path, flag in zip(_END_FLAGS, (terminated, truncated), strict=True):
            arrays[path] = np.zeros(len(arrays["rewards"]), bool)
            arrays[path][-1] = flag
        _check_rewards(lane, arrays["rewards"])
        for path, spooled in episode.spooled.items():
            self._move_to_spool(lane, path, arrays.pop(path), spooled)
        for path in self._float_observations:
            if path in arrays:
                self._check_observations(lane, path, arrays[path], first_row=0)
        info_arrays, info_columns = episode.infos.columns(self._is_replay) if episode.infos else ({}, {})
        arrays |= info_arrays
        start, images = episode.start, episode.images
        encoded = encode_episode(start.id, start.env_seed, arrays, episode.spooled, images, self._columns, info_columns)
        encoded.success = success
        encoded.metadata = episode.metadata
        return encoded

    def _empty_buffers(self) -> None:
        for lane, episode in self._episodes.items():
            for path, buffer in self._buffers.items():
                episode.pieces[path].append(buffer[episode.first_buffer_row :, lane].copy())
                episode.held_bytes += episode.pieces[path][-1].nbytes
            episode.first_buffer_row = 0
            if episode.held_bytes > self._bytes_per_lane:
                self._spool_wide_columns(lane, episode)
        self._next_row = 0

    def _spool_wide_columns(self, lane: int, episode: _OpenEpisode) -> None:
        for path in self._wide_paths:
            if path not in episode.spooled:
                episode.spooled[path] = SpooledRows(self._columns[path], episode.spool)
            for piece in episode.pieces[path]:
                self._move_to_spool(lane, path, piece, episode.spooled[path])
            episode.pieces[path].clear()

    def _move_to_spool(self, lane: int, path: str, rows: np.ndarray, spooled: SpooledRows) -> None:
        if path in self._float_observations:
            self._check_observations(lane, path, rows, first_row=spooled.row_count)
        if len(rows):
            spooled.append(rows)

    def _check_observations(self, lane: int, path: str, rows: np.ndarray, first_row: int) -> None:
        if self._is_replay or _all_finite(rows):
            return
        row = (~np.isfinite(rows)).nonzero()[0][0]
        fault = "NaN" if np.isnan(rows[row]).any() else "an infinite value. Clip it with a wrapper in env.wrappers"
        raise LaneError(lane, f"row {first_row + row} of {path} holds {fault}")


def _check_rewards(lane: int, rewards: np.ndarray) -> None:
    if not _all_finite(rewards):
        raise LaneError(lane, f"the reward of step {np.isfinite(rewards).argmin()} is NaN or infinite")


def _all_finite(values: np.ndarray) -> bool:
    return np.count_nonzero(np.isfinite(values)) == values.size  # On small arrays `all` is slower.
