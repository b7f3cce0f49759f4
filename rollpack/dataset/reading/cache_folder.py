"""A folder of files that are written once, and then mapped into memory by any number of processes.

Each file lies in a folder of its own, which is filled under a temporary name and then renamed. Renaming a folder fails
if another writer came first, so a file that somebody has mapped is never replaced. On NFS that would crash its reader.
Locks only save work. Where they do not work, several processes write the same bytes, and the first to finish wins.
"""

import errno
import fcntl
import mmap
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from rollpack.errors import RollpackError

_FILE = "rows"
_UNFINISHED = re.compile(r"\.rollpack-(?P<key>[0-9a-f]{64})-[0-9a-f]{16}\.tmp")
_ABANDONED_AFTER_SECONDS = 3600
# Where locks do not reach other machines, each of those may once take a writer's work for a leftover, and remove it.
_ERRORS_AFTER_REMOVAL = (errno.ENOENT, errno.ESTALE)
_ATTEMPTS = 100


def mapped_file(folder: Path, key: str, size: int, blocks: Callable[[], Iterable[np.ndarray]]) -> mmap.mmap:
    """A read-only map of the `size` bytes that a SHA-256 stands for. If the folder lacks them, `blocks` gives them."""
    try:
        _remove_abandoned(folder)
        mapped = _map_if_whole(folder / key, size)
        if mapped is not None:
            return mapped
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(_lock_file(folder, key)) as has_lock:
            if has_lock:  # Any other writer of this file has ended, so its work only takes up room.
                for unfinished, its_key in _unfinished_in(folder):
                    if its_key == key:
                        shutil.rmtree(unfinished, ignore_errors=True)
            return _write_and_map(folder / key, size, blocks)
    except OSError as error:
        raise RollpackError(
            f"Cannot keep a column of {size:,} bytes in the cache {folder}: {error.strerror}. "
            "Give cache= a folder that you can write in, on a disk with enough room."
        ) from error


def _map_if_whole(entry: Path, size: int) -> mmap.mmap | None:
    with suppress(FileNotFoundError), (entry / _FILE).open("rb") as file:
        if os.fstat(file.fileno()).st_size == size:
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    return None


def _write_and_map(entry: Path, size: int, blocks: Callable[[], Iterable[np.ndarray]]) -> mmap.mmap:
    failure = OSError(errno.ENOENT, "Its file keeps being removed or cut short")
    for _ in range(_ATTEMPTS):
        # The order matters. An entry that was there before it was found wanting is damaged, and not merely new.
        was_there = entry.exists()
        mapped = _map_if_whole(entry, size)
        if mapped is not None:
            return mapped
        if was_there:
            shutil.rmtree(entry, ignore_errors=True)
        try:
            _write(entry, blocks())
        except OSError as error:
            failure = error
            if error.errno not in _ERRORS_AFTER_REMOVAL:
                break
    # A failure does not matter if another writer has finished, as it has when the rename finds its name taken.
    mapped = _map_if_whole(entry, size)
    if mapped is None:
        raise failure
    return mapped


def _write(entry: Path, blocks: Iterable[np.ndarray]) -> None:
    """It does not write through a map, because a full disk would then kill the process instead of raising an error."""
    unfinished = entry.with_name(f".rollpack-{entry.name}-{secrets.token_hex(8)}.tmp")
    try:
        unfinished.mkdir(parents=True)
        with (unfinished / _FILE).open("xb") as file:
            for block in blocks:
                file.write(block.tobytes())
            file.flush()
            os.fsync(file.fileno())
        unfinished.rename(entry)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _lock_file(folder: Path, key: str) -> Path:
    return folder / f".rollpack-{key}.lock"


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Waits for the lock, which a killed process gives up too. It gives False where no lock can be had."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX)
            has_lock = True
        except OSError:
            has_lock = False
        try:
            yield has_lock
        finally:
            with suppress(OSError):
                path.unlink()


def _unfinished_in(folder: Path) -> Iterator[tuple[Path, str]]:
    """The temporary folders of writers, living or dead, each with its key."""
    for path in folder.glob(".rollpack-*.tmp"):
        named = _UNFINISHED.fullmatch(path.name)
        if named:
            yield path, named["key"]


def _remove_abandoned(folder: Path) -> None:
    """A living writer keeps adding to its file, so one that has long been untouched was left by a killed process."""
    for unfinished, key in _unfinished_in(folder):
        with suppress(OSError):  # The folder may be read-only, or another process may be removing the same files.
            last_written = max(path.stat().st_mtime for path in [unfinished, *unfinished.iterdir()])
            if time.time() - last_written > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(unfinished)
                _lock_file(folder, key).unlink()
