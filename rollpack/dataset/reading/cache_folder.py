"""A folder of files that are written once, checked, and then mapped into memory by any number of processes.

    KEY.rows          The bytes that the key stands for, followed by a CRC-32 of the key and those bytes.
    KEY.RANDOM.tmp    The same while it is being written. It is renamed when it is whole.
    KEY.lock          An empty file that the writer locks. The system unlocks it when the writer ends, however it ends.

A lock saves the other processes work, and shows whether a writer is alive. Reading needs none, and writes nothing.
"""

import fcntl
import mmap
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import deflate
import numpy as np

from rollpack.errors import RollpackError

_UNFINISHED = re.compile(r"(?P<key>[0-9a-f]{64})\.[0-9a-f]{16}\.tmp")
_CHECKSUM_BYTES = 4
_READ_BYTES = 2**20


class CacheFolder:
    """Holds no open file, so it may be pickled and forked."""

    def __init__(self, path: Path) -> None:
        self._path = path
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
        """It does not write through a map, because a full disk would then kill the process with SIGBUS."""
        self._file(key).unlink(missing_ok=True)  # A damaged file would take up room that its replacement needs.
        unfinished = self._path / f"{key}.{secrets.token_hex(8)}.tmp"
        try:
            with unfinished.open("xb") as file:
                checksum = deflate.crc32(key.encode())
                for block in blocks:
                    content = block.tobytes()
                    file.write(content)
                    checksum = deflate.crc32(content, checksum)
                file.write(checksum.to_bytes(_CHECKSUM_BYTES))
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self._file(key))
        finally:
            unfinished.unlink(missing_ok=True)

    def _remove_leftovers(self, locked_key: str) -> None:
        """An unfinished file whose lock is free, or is ours, was left by a process that was killed."""
        for path in self._path.iterdir():
            named = _UNFINISHED.fullmatch(path.name)
            if named is None:
                continue
            with suppress(BlockingIOError, PermissionError):  # Its writer is alive, or it belongs to another user.
                if named["key"] == locked_key:
                    path.unlink(missing_ok=True)
                else:
                    with self._locked(named["key"], wait=False):
                        path.unlink(missing_ok=True)

    @contextmanager
    def _locked(self, key: str, *, wait: bool) -> Iterator[None]:
        """The lock's file is never removed, since two processes could then each lock a different one."""
        with (self._path / f"{key}.lock").open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked meanwhile.


def _has_right_checksum(file: BinaryIO, key: str, size: int) -> bool:
    """The key counts too, so that one column's file cannot pass for another's."""
    checksum = deflate.crc32(key.encode())
    for start in range(0, size, _READ_BYTES):
        checksum = deflate.crc32(file.read(min(_READ_BYTES, size - start)), checksum)
    return file.read() == checksum.to_bytes(_CHECKSUM_BYTES)
