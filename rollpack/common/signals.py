"""The signals that ask a command to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[dict[int, Any]]:
    """Sets a handler for the signals that ask to stop, and gives the handlers that it has replaced, by signal.

    Only the main thread may set handlers. A signal that is being ignored, as under nohup, stays ignored.
    """
    previous: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, handler)
    try:
        yield previous
    finally:
        for replaced, earlier_handler in previous.items():
            signal.signal(replaced, earlier_handler)


@contextmanager
def postponing_stop_signals() -> Iterator[Callable[[], None]]:
    """Holds stop signals back until the end, or until the function that this gives is called."""
    pending: list[int] = []

    def deliver() -> None:
        while pending:
            number = pending.pop(0)
            if callable(previous[number]):
                previous[number](number, None)
            else:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

    try:
        with handling_stop_signals(lambda number, _frame: pending.append(number)) as previous:
            yield deliver
    finally:
        deliver()
