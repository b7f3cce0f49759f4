"""Turns steps of many lanes into whole episodes, compressing and hashing frames as they come."""

import hashlib
import math
from typing import Any

import numpy as np

from rollpack.collectors.infos import InfoLog, InfoRules
from rollpack.collectors.seeds import Ticket
from rollpack.dataset import digests
from rollpack.dataset.chunks import Codec
from rollpack.dataset.layout import Column, Layout
from rollpack.dataset.spaces import Arrays
from rollpack.dataset.writer import Recording
from rollpack.errors import LaneError

_FLAGS = ("terminations", "truncations")
_RING_ROWS, _RING_BYTES = 256, 2**23


class _Frames:
    """One episode's rows of an image column."""

    def __init__(self, column: Column, codec: Codec) -> None:
        self._column, self._codec = column, codec
        self._pending: list[bytes] = []
        self.chunks: list[bytes] = []
        self.hasher = hashlib.sha256()

    def append(self, frame: np.ndarray) -> None:
        self._pending.append(frame.tobytes())
        if len(self._pending) == self._column.image_chunk:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            raw = b"".join(self._pending)
            self.hasher.update(raw)
            self.chunks.append(self._codec.encode(raw.ljust(self._column.image_chunk * self._column.row_bytes, b"\0")))
            self._pending.clear()


class _Draft:
    __slots__ = ("frames", "infos", "pieces", "ring_start", "ticket")

    ticket: Ticket
    ring_start: int  # the first row of the ring that is not yet in `pieces`
    pieces: dict[str, list[np.ndarray]]
    frames: dict[str, _Frames]
    infos: InfoLog | None


class Recorder:
    """A step is one row of a preallocated ring, so that the work per lane comes only when the ring is full."""

    def __init__(self, layout: Layout, lanes: int, compression: str, info_rules: InfoRules | None = None) -> None:
        self._columns, self._lanes, self._info_rules = layout.columns, lanes, info_rules
        self._codec = Codec(compression, image=True)
        self._images = {path: column for path, column in layout.columns.items() if column.image_chunk}
        packed = {
            path: column
            for path, column in layout.columns.items()
            if not (column.image_chunk or column.mask or path in _FLAGS)
        }
        row_bytes = lanes * sum(column.row_bytes for column in packed.values())
        self._rows = max(1, min(_RING_ROWS, _RING_BYTES // row_bytes))
        self._ring = {path: np.zeros((self._rows, lanes, *each.shape), each.dtype) for path, each in packed.items()}
        self._float_observations = [
            path for path, column in packed.items() if path.startswith("observations") and column.dtype.kind == "f"
        ]
        self._row = 0
        self._drafts: dict[int, _Draft] = {}

    def begin(self, lane: int, ticket: Ticket, first_rows: Arrays) -> None:
        draft = self._drafts[lane] = _Draft()
        draft.ticket, draft.ring_start = ticket, self._row
        draft.pieces = {path: [first_rows[path][None]] if path in first_rows else [] for path in self._ring}
        draft.frames = {path: _Frames(column, self._codec) for path, column in self._images.items()}
        draft.infos = InfoLog(self._info_rules) if self._info_rules else None
        for path, frames in draft.frames.items():
            frames.append(first_rows[path])

    def record(self, lanes: np.ndarray, columns: Arrays, infos: list[dict[str, Any]] | None) -> None:
        if self._row == self._rows:
            self._empty_ring()
        where = self._row if len(lanes) == self._lanes else (self._row, lanes)
        for path, ring in self._ring.items():
            ring[where] = columns[path]
        self._row += 1
        for path in self._images:
            for lane, frame in zip(lanes.tolist(), columns[path], strict=True):
                self._drafts[lane].frames[path].append(frame)
        if infos is not None:
            for lane, info in zip(lanes.tolist(), infos, strict=True):
                if (info_log := self._drafts[lane].infos) is not None:
                    info_log.append(info)

    def _empty_ring(self) -> None:
        for lane, draft in self._drafts.items():
            for path, ring in self._ring.items():
                draft.pieces[path].append(ring[draft.ring_start :, lane].copy())
            draft.ring_start = 0
        self._row = 0

    def discard(self, lane: int) -> None:
        del self._drafts[lane]

    def finish(self, lane: int, terminated: bool, truncated: bool) -> Recording:
        draft = self._drafts.pop(lane)
        arrays = {
            path: np.concatenate([*draft.pieces[path], ring[draft.ring_start : self._row, lane]])
            for path, ring in self._ring.items()
        }
        length = len(arrays["rewards"])
        for path, flag in zip(_FLAGS, (terminated, truncated), strict=True):
            arrays[path] = np.zeros(length, bool)
            arrays[path][-1] = flag
        if not (finite := np.isfinite(arrays["rewards"])).all():
            raise LaneError(lane, f"the reward of step {finite.argmin()} is NaN or infinite")
        for path in self._float_observations:
            if (missing := np.isnan(arrays[path])).any():
                raise LaneError(lane, f"row {missing.nonzero()[0][0]} of {path} holds NaN")

        info_arrays, info_columns = draft.infos.columns() if draft.infos else ({}, {})
        arrays |= info_arrays
        lines = digests.array_lines(arrays, self._columns | info_columns if info_columns else self._columns)
        for path, frames in draft.frames.items():
            frames.flush()
            lines[path] = digests.column_line(path, self._columns[path], length + 1, frames.hasher.hexdigest())
        images = {path: frames.chunks for path, frames in draft.frames.items()}
        score, ticket = math.fsum(arrays["rewards"].tolist()), draft.ticket
        return Recording(
            ticket.id, ticket.env_seed, length, score, digests.episode_digest(lines), arrays, images, info_columns
        )
