"""A time limit on what the parent process asks of an environment. Workers are watched by their pool instead."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollpack.errors import CollectionError

START_UP_SECONDS = 300  # importing torch from a busy network file system is slow, and is no step


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Does nothing outside the main thread, or in a program that uses the alarm itself."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield
        return

    def expire(*_: Any) -> None:
        raise CollectionError(f"no end after {seconds:g} s (run.timeout_seconds)")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e8))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
