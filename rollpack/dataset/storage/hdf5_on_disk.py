"""Writes an HDF5 file that is too large to build in memory.

After a failed write, HDF5 cannot close its file and may crash the process. So it is never told of a failure, and no
signal handler runs while it works. Both are raised afterwards, where rollpack's own code has control.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import h5py

from rollpack.common.signals import postponing_stop_signals

Item = TypeVar("Item")


class _FileThatNeverFails(io.FileIO):
    """After its first failure, it drops whatever it is given."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        unwritten = memoryview(content).cast("B")
        size = len(unwritten)
        try:
            while unwritten and not self.failure:
                unwritten = unwritten[super().write(unwritten) :]
        except OSError as error:
            self.failure = OSError(error.errno, error.strerror)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or OSError(error.errno, error.strerror)
            return size or 0

    def raise_any_failure(self) -> None:
        if self.failure:
            raise self.failure


@dataclass(frozen=True)
class GrowingFile:
    root: h5py.File
    raise_if_stopped: Callable[[], None]  # It raises the error of a failed write, or acts on a signal.

    def watching(self, blocks: Iterable[Item]) -> Iterator[Item]:
        """Every loop that writes should go through this, so that it stops promptly."""
        for block in blocks:
            self.raise_if_stopped()
            yield block


@contextmanager
def writing(path: Path, existing: bool = False, **options: Any) -> Iterator[GrowingFile]:
    """`options` are those of `h5py.File`. The caller removes the file if this raises."""
    with _FileThatNeverFails(path, "r+" if existing else "x+") as stream, postponing_stop_signals() as deliver_signals:

        def raise_if_stopped() -> None:
            deliver_signals()
            stream.raise_any_failure()

        try:
            with h5py.File(stream, "r+" if existing else "w", **options) as root:
                yield GrowingFile(root, raise_if_stopped)
        finally:
            # If HDF5 has tripped over something that was dropped, the failed write is the cause to report.
            stream.raise_any_failure()
        os.fsync(stream.fileno())
