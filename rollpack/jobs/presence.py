"""Shows other runs that this one is at work in a folder. That matters while the folder has no episodes yet."""

import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_NAME = re.compile(r"\.rollpack-(?P<identity>[0-9a-f]{64})-(?P<pid>\d{1,9})-[0-9a-f]{8}-(?P<host>.*)\.run")
_TOUCH_SECONDS = 10
_GONE_AFTER_SECONDS = 60


@contextmanager
def announced(folder: Path, identity: str) -> Iterator[Path]:
    """Keeps an empty file in the folder fresh, and gives its path."""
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


def identities_at_work(folder: Path, apart_from: Path | None = None) -> set[str]:
    return {identity for path, identity, is_alive in _announcements(folder) if is_alive and path != apart_from}


def remove_those_of_killed_runs(folder: Path) -> None:
    for path, _, is_alive in _announcements(folder):
        if not is_alive:
            path.unlink(missing_ok=True)


def _announcements(folder: Path) -> Iterator[tuple[Path, str, bool]]:
    for path in folder.iterdir():
        match = _NAME.fullmatch(path.name)
        if match:
            yield path, match["identity"], _is_alive(path, int(match["pid"]), match["host"])


def _is_alive(path: Path, pid: int, host: str) -> bool:
    try:
        if host == _host():
            with suppress(PermissionError):  # It is another user's process.
                os.kill(pid, 0)
        return time.time() - path.lstat().st_mtime < _GONE_AFTER_SECONDS
    except (ProcessLookupError, FileNotFoundError):
        return False


def _host() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname())[:64]
