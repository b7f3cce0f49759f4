"""Whole columns, and the cache that unpacks them to disk once for all processes to share.

A column's key covers all that decides its bytes: the checksums of the shards, the rows that are taken, and the column's
form. A dataset's digest would not do, since it leaves out the dtypes of info keys, and how a join widens columns.
"""

import hashlib
import json
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import deflate
import numpy as np

from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.storage import publishing
from rollpack.dataset.storage.episode_table import first_rows
from rollpack.dataset.storage.shard import Shard
from rollpack.errors import RollpackError

_UNFINISHED = re.compile(r"(?P<key>[0-9a-f]{64})\.[0-9a-f]{16}\.tmp")
_CHECKSUM_BYTES = 4
_READ_BYTES = 2**20

# Add one to this in any commit that changes what a key stands for, such as how a derived column is computed.
_REVISION = 1


class HeldColumn(NamedTuple):
    """A whole column, in memory or mapped from the cache."""

    values: np.ndarray
    starts: np.ndarray  # Each episode of the table begins at this row of `values`.

    def take(self, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """A copy of the values at these timesteps of these episodes."""
        return self.values.take(self.starts[rows] + steps, axis=0)


class DerivedColumn(NamedTuple):
    """A column that is not stored, but computed from others."""

    name: str
    options: str  # This must spell out every option that the values depend on, since they are cached under it.
    dtype: np.dtype
    compute: Callable[[int], np.ndarray]  # It takes an episode's row in the table, and gives a value for each step.

    @property
    def formula(self) -> str:
        return f"{self.name}({self.options})"


class CacheFolder:
    """A folder of files that are written once, checked, and then mapped into memory by any number of processes.

        KEY.rows          The bytes that the key stands for, followed by a CRC-32 of the key and those bytes.
        KEY.RANDOM.tmp    The same while it is being written.
        KEY.lock          The writer's lock, which saves the other processes work. Reading needs none.

    The object holds no open file, so it may be pickled and forked.
    """

    def __init__(self, path: Path, takes_images: bool = False) -> None:
        self._path = path
        self.takes_images = takes_images
        # A pickle keeps these, so that spawned workers do not read through the files that their parent has checked.
        self._checked_files: set[tuple[str, int, int]] = set()

    def mapped(self, key: str, size: int, blocks: Callable[[], Iterable[np.ndarray]]) -> memoryview:
        """A read-only map of the `size` bytes that a SHA-256 stands for. If they are not here, `blocks` gives them."""
        try:
            mapped = self._map_if_sound(key, size)
            if mapped is None:
                mapped = self._fill_and_map(key, size, blocks)
        except OSError as error:
            raise RollpackError(
                f"Cannot keep a column of {size:,} bytes in the cache {self._path}: {error.strerror}. "
                "Give cache= a folder that you can write in, on a disk with enough room and with file locks."
            ) from error
        if mapped is None:
            raise RollpackError(
                f"{self._file(key)} was removed or damaged as soon as it was written. Give cache= another folder."
            )
        return mapped

    def _file(self, key: str) -> Path:
        return self._path / f"{key}.rows"

    def _map_if_sound(self, key: str, size: int) -> memoryview | None:
        try:
            file = self._file(key).open("rb")
        except FileNotFoundError:
            return None
        with file:
            status = os.fstat(file.fileno())
            if status.st_size != size + _CHECKSUM_BYTES:
                return None
            # Any write to a file moves its ctime, and no program can set that back.
            identity = key, status.st_ino, status.st_ctime_ns
            if identity not in self._checked_files and not _has_right_checksum(file, key, size):
                return None
            self._checked_files.add(identity)
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        # Otherwise, the system reads far around each sample that is not in RAM, and pushes other pages out.
        mapping.madvise(mmap.MADV_RANDOM)
        return memoryview(mapping)[:size]

    def _fill_and_map(self, key: str, size: int, blocks: Callable[[], Iterable[np.ndarray]]) -> memoryview | None:
        self._path.mkdir(parents=True, exist_ok=True)
        with self._locked(key, wait=True):
            if self._map_if_sound(key, size) is None:  # Another process may have written it while this one waited.
                self._remove_leftovers(locked_key=key)
                self._write(key, blocks())
        return self._map_if_sound(key, size)

    def _write(self, key: str, blocks: Iterable[np.ndarray]) -> None:
        """Writes with plain calls. Through a map, a full disk would kill the process with SIGBUS."""
        self._file(key).unlink(missing_ok=True)  # A damaged file would take up room that its replacement needs.
        with publishing.temporary_file_in(self._path, prefix=f"{key}.") as unfinished:
            with unfinished.open("xb") as file:
                checksum = deflate.crc32(key.encode())
                for block in blocks:
                    content = block.tobytes()
                    file.write(content)
                    checksum = deflate.crc32(content, checksum)
                file.write(checksum.to_bytes(_CHECKSUM_BYTES))
            publishing.publish(unfinished, self._file(key))

    def _remove_leftovers(self, locked_key: str) -> None:
        """An unfinished file whose lock is free, or is ours, was left by a process that was killed."""
        for path in self._path.iterdir():
            named = _UNFINISHED.fullmatch(path.name)
            if named is None:
                continue
            with suppress(TimeoutError, PermissionError):  # Its writer is alive, or it belongs to another user.
                if named["key"] == locked_key:
                    path.unlink(missing_ok=True)
                else:
                    with self._locked(named["key"], wait=False):
                        path.unlink(missing_ok=True)

    def _locked(self, key: str, *, wait: bool) -> AbstractContextManager[object]:
        """Takes a key's lock. Without `wait`, it raises TimeoutError if another process has it."""
        import filelock  # Its import is slow, and only a writer needs it.

        return filelock.FileLock(self._path / f"{key}.lock", timeout=-1 if wait else 0)


def _has_right_checksum(file: BinaryIO, key: str, size: int) -> bool:
    """The key counts too, so that one column's file cannot pass for another's."""
    checksum = deflate.crc32(key.encode())
    for start in range(0, size, _READ_BYTES):
        checksum = deflate.crc32(file.read(min(_READ_BYTES, size - start)), checksum)
    return file.read() == checksum.to_bytes(_CHECKSUM_BYTES)


class ColumnCache:
    """The cached columns of the episodes in one table."""

    def __init__(self, folder: CacheFolder, layout: Layout, shards: list[Shard], table: np.ndarray) -> None:
        self._folder = folder
        self._layout = layout
        self._table = table
        # Others will trust what is unpacked. So these copies compare their checksums, even if the user has waived that.
        copies = {shard.sha256: Shard(shard.folder, shard.name, shard.size, shard.sha256) for shard in shards}
        # Sorting lets joins of the same episodes share a file, whatever their order.
        self._shards = sorted(copies.values(), key=lambda shard: str(shard.sha256))
        positions = {shard.sha256: position for position, shard in enumerate(self._shards)}
        self._shard_of_episodes = np.array([positions[shard.sha256] for shard in shards], np.int64)[table["shard"]]

    def stored(self, path: str) -> HeldColumn:
        """A stored column. Its file has each shard's rows in turn, up to the last that is needed."""
        column = self._layout.columns[path]
        if column.holds_images:
            return self._images(path, column)
        starts_in_shards = first_rows(column, self._table)
        row_counts = np.zeros(len(self._shards), np.int64)
        np.maximum.at(row_counts, self._shard_of_episodes, starts_in_shards + column.row_count(self._table["length"]))

        def blocks() -> Iterator[np.ndarray]:
            for shard, row_count in zip(self._shards, row_counts.tolist(), strict=True):
                yield from shard.read_blocks(path, column, 0, row_count)

        values = self._mapped({"path": path, "rows": row_counts.tolist()}, column, int(row_counts.sum()), blocks)
        shard_starts = np.cumsum(row_counts) - row_counts
        return HeldColumn(values, shard_starts[self._shard_of_episodes] + starts_in_shards)

    def derived(self, column: DerivedColumn) -> HeldColumn:
        """A derived column. Its file has the episodes in the order of the table."""
        lengths = self._table["length"]

        def blocks() -> Iterator[np.ndarray]:
            for row in range(len(lengths)):
                yield column.compute(row).astype(column.dtype)

        facts = {"formula": column.formula, "episodes": self._episodes_hash(), "from": self._layout.columns_json()}
        values = self._mapped(facts, Column(column.dtype), int(lengths.sum()), blocks)
        return HeldColumn(values, np.cumsum(lengths) - lengths)

    def _images(self, path: str, column: Column) -> HeldColumn:
        """Its file has the episodes in the order of the table, without the gaps that shards have between them."""
        row_counts = column.row_count(self._table["length"])

        def blocks() -> Iterator[np.ndarray]:
            for shard, entry in zip(self._shard_of_episodes, self._table, strict=True):
                yield from self._shards[shard].read_episode_blocks(path, column, entry)

        values = self._mapped({"path": path, "episodes": self._episodes_hash()}, column, int(row_counts.sum()), blocks)
        return HeldColumn(values, np.cumsum(row_counts) - row_counts)

    def _episodes_hash(self) -> str:
        places = np.stack([self._shard_of_episodes, self._table["step_offset"], self._table["length"]])
        return hashlib.sha256(places.tobytes()).hexdigest()

    def _mapped(
        self, facts: dict[str, Any], column: Column, row_count: int, blocks: Callable[[], Iterable[np.ndarray]]
    ) -> np.ndarray:
        shards = [shard.sha256 for shard in self._shards]
        description = {**facts, "revision": _REVISION, "column": column.to_json(), "shards": shards}
        key = hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
        mapped = self._folder.mapped(key, row_count * column.row_bytes, blocks)
        if column.holds_images:  # An image spans many pages, which should not come from the disk one by one.
            cast(mmap.mmap, mapped.obj).madvise(mmap.MADV_NORMAL)
        return np.frombuffer(mapped, column.dtype).reshape(row_count, *column.shape)
