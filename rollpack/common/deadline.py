"""A time limit on what the parent process asks of an environment. Workers are watched by their pool instead."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollpack.errors import CollectionError

# Start-up always gets this long, because importing torch from a busy network file system can take minutes.
START_UP_SECONDS = 300
_LONGEST_TIMER_SECONDS = 1e8


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raises CollectionError after so many seconds. It needs the main thread, and an alarm that nobody else uses."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield
        return

    def expire(*_: Any) -> None:
        raise CollectionError(f"no end after {seconds:g} s (run.timeout_seconds)")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_TIMER_SECONDS))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
