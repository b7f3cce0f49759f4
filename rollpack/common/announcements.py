"""Tells whether another run is at work in a folder, on this machine or on another.

A run announces itself with an empty file that it keeps fresh. That needs no file locks, which the shared file systems
of clusters may lack. Where a process only has to wait for another's work, as in a cache, it uses `filelock` instead.
"""

import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"\.rollpack-(?P<identity>[0-9a-f]{64})-(?P<pid>\d{1,9})-[0-9a-f]{8}-(?P<host>.*)\.run")
_TOUCH_SECONDS = 10
_SILENT_AFTER_SECONDS = 60


class Announcement(NamedTuple):
    """The file that one run has put in a folder, and what it shows of that run."""

    path: Path
    identity: str  # A SHA-256 of what the run is making.
    is_silent: bool  # The file is no longer kept fresh. The run may only be suspended.
    has_lost_its_process: bool  # This can be known only on the run's own machine.

    @property
    def is_at_work(self) -> bool:
        return not self.is_silent and not self.has_lost_its_process


@contextmanager
def announced(folder: Path, identity: str) -> Iterator[Path]:
    """Announces this run in the folder, and gives the path of the file that does so."""
    path = folder / f".rollpack-{identity}-{os.getpid()}-{secrets.token_hex(4)}-{_host()}.run"
    path.touch()
    has_ended = threading.Event()

    def keep_fresh() -> None:
        while not has_ended.wait(_TOUCH_SECONDS):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=keep_fresh, daemon=True).start()
    try:
        yield path
    finally:
        has_ended.set()
        with suppress(OSError):
            path.unlink()


def announcements_in(folder: Path) -> list[Announcement]:
    found = []
    for path in folder.iterdir():
        if named := _NAME.fullmatch(path.name):
            with suppress(FileNotFoundError):  # The run has just ended.
                is_silent = time.time() - path.lstat().st_mtime >= _SILENT_AFTER_SECONDS
                is_lost = named["host"] == _host() and not _process_exists(int(named["pid"]))
                found.append(Announcement(path, named["identity"], is_silent, is_lost))
    return found


def identities_at_work(folder: Path, apart_from: Path | None = None) -> set[str]:
    return {each.identity for each in announcements_in(folder) if each.is_at_work and each.path != apart_from}


def remove_those_of_killed_runs(folder: Path) -> None:
    for announcement in announcements_in(folder):
        if not announcement.is_at_work:
            announcement.path.unlink(missing_ok=True)


def _process_exists(pid: int) -> bool:
    try:
        with suppress(PermissionError):  # The process is another user's.
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def _host() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname())[:64]
