"""Holds the data of an episode that is not in a shard yet. What does not fit in memory waits in a temporary file."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import zstandard

from rollpack.dataset.schema.layout import Column

DEFAULT_SPOOL_BYTES = 2**26


class _Extent(NamedTuple):
    """A stretch of a spool's file."""

    size: int
    offset: int


class Spool:
    """The store that all columns of one episode share. Its file has no name, so it never outlives the process."""

    __slots__ = ("_file", "_folder", "_spare_bytes")

    def __init__(self, memory: int = DEFAULT_SPOOL_BYTES, folder: Path | None = None) -> None:
        """Keeps `memory` bytes in memory, and the rest in a file in `folder`, or else in the system's."""
        self._spare_bytes = memory
        self._folder = folder
        self._file: IO[bytes] | None = None

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def put(self, content: bytes) -> bytes | _Extent:
        """Stores the bytes, and returns what `get` takes."""
        if len(content) <= self._spare_bytes:
            self._spare_bytes -= len(content)
            return content
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0, prefix=".", dir=self._folder)  # noqa: SIM115
        extent = _Extent(len(content), self._file.tell())
        unwritten = memoryview(content)
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]
        return extent

    def get(self, kept: bytes | _Extent) -> bytes:
        if isinstance(kept, bytes):
            return kept
        assert self._file is not None, "an extent comes from `put`, which has made the file"
        return os.pread(self._file.fileno(), kept.size, kept.offset)


class SpooledBytes:
    """A list of byte strings that can only be added to and looped over."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._kept: list[bytes | _Extent] = []
        self.nbytes = 0

    def append(self, content: bytes) -> None:
        self._kept.append(self._spool.put(content))
        self.nbytes += len(content)

    def __iter__(self) -> Iterator[bytes]:
        return map(self._spool.get, self._kept)


class SpooledRows:
    """A packed column of an episode that is too long to hold. A loop over it gives the blocks that it was given."""

    def __init__(self, column: Column, spool: Spool) -> None:
        self._column = column
        self._blocks = SpooledBytes(spool)
        self._hasher = hashlib.sha256()
        self.row_count = 0

    def append(self, rows: np.ndarray) -> None:
        raw = rows.tobytes()
        self._hasher.update(raw)
        # The result is copied, because it keeps all the memory that was set aside for the worst case.
        self._blocks.append(memoryview(zstandard.compress(raw, 1)).tobytes())
        self.row_count += len(rows)

    def __iter__(self) -> Iterator[np.ndarray]:
        for block in self._blocks:
            yield np.frombuffer(zstandard.decompress(block), self._column.dtype).reshape(-1, *self._column.shape)

    @property
    def nbytes(self) -> int:
        return self.row_count * self._column.row_bytes

    @property
    def sha256(self) -> str:
        return self._hasher.hexdigest()
