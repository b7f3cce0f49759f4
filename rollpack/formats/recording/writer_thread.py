"""Hashes, compresses and writes a recording on a thread of its own."""

import atexit
import math
import multiprocessing.util
import os
import queue
import signal
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path

from rollpack.dataset.storage.recording_writer import RecordingWriter
from rollpack.errors import CollectionError, one_line
from rollpack.formats.recording.lanes import Event, Gap, Lanes

# A finished episode waits this long for others to share a shard with.
SAVE_AFTER_SECONDS = 3.0
# The thread works in rounds, since waking it for each step would cost more than the step's own work.
_PAUSE_SECONDS = 0.1
# The environment waits once a round has taken this long, or once this much is queued. The first limits what a kill can
# lose, and the second limits memory.
_LONGEST_ROUND_SECONDS = 2.0
_MOST_QUEUED_BYTES = 2**24
_OVERHEAD_BYTES_PER_EVENT = 300

_unfinished: set["WriterThread"] = set()


class WriterThread:
    """Takes events from the environment's thread, and raises its own failure there."""

    def __init__(self, folder: Path, lanes: Lanes, writer: RecordingWriter, claim: ExitStack) -> None:
        """`claim` keeps other runs out of the folder, and is closed when the thread ends."""
        self.folder = folder
        self._lanes = lanes
        self._writer = writer
        self._claim = claim
        self.is_working = True  # It is false once the thread has failed or been asked to stop, and in a fork.
        self.is_in_a_fork = False
        self._events: deque[Event] = deque()
        self._most_events = max(1, _MOST_QUEUED_BYTES // (lanes.step_bytes + _OVERHEAD_BYTES_PER_EVENT))
        self._round_deadline = math.inf
        # Unlike an Event, this may be used by the garbage collector, which can interrupt any thread.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_ended = threading.Event()
        self._failure: BaseException | None = None
        self._has_raised = False
        _unfinished.add(self)
        # Unlike atexit, this also runs when a process of multiprocessing ends.
        self._at_exit = multiprocessing.util.Finalize(None, self.finish_unclosed, exitpriority=0)
        # Handlers run in reverse order, so this one comes before h5py's, after which writing would crash.
        atexit.register(self._at_exit)
        _exit_in_order_if_terminated()
        threading.Thread(target=self._run, name="rollpack.record", daemon=True).start()

    def put(self, event: Event) -> None:
        self._events.append(event)
        if len(self._events) >= self._most_events or time.monotonic() > self._round_deadline:
            self._wait_for_next_round()

    def stop(self) -> None:
        """Asks the thread to finish the dataset, and does not wait for that."""
        self.is_working = False
        self._wake_ups.put(None)

    def finish(self) -> None:
        self._stop_and_wait()
        self.raise_any_failure()

    def finish_unclosed(self) -> None:
        """Finishes a recording that its owner has not closed. It raises only a failure that nobody has seen."""
        self._stop_and_wait()
        if not self._has_raised:
            self.raise_any_failure()

    def raise_any_failure(self) -> None:
        failure = self._failure
        if failure is None:
            return
        self._has_raised = True
        reason = os.strerror(failure.errno) if isinstance(failure, OSError) and failure.errno else one_line(failure)
        raise CollectionError(
            f"Cannot record in {self.folder}: {reason.rstrip('.')}. The episodes that were written are kept."
        ) from failure

    def _stop_and_wait(self) -> None:
        self.stop()
        self._has_ended.wait()
        self._at_exit.cancel()
        _unfinished.discard(self)

    def _wait_for_next_round(self) -> None:
        deadline = self._round_deadline
        self._wake_ups.put(None)
        while deadline == self._round_deadline and not self._has_ended.wait(0.001):
            pass

    def _run(self) -> None:
        try:
            with self._claim:
                self._record()
        except BaseException as error:
            self._failure = error
        finally:
            self.is_working = False
            self._events.clear()
            self._has_ended.set()

    def _record(self) -> None:
        try:
            self._work_until_stopped()
            self._lanes.handle([Gap()])
        except BaseException:
            # A running episode may now be half written, but the finished ones are sound.
            with suppress(Exception):
                self._writer.finish()
            raise
        self._writer.finish()

    def _work_until_stopped(self) -> None:
        save_at = math.inf
        while self.is_working or self._events:
            with suppress(queue.Empty):
                self._wake_ups.get(timeout=_PAUSE_SECONDS)
            events = [self._events.popleft() for _ in range(len(self._events))]
            started = time.monotonic()
            self._round_deadline = started + _LONGEST_ROUND_SECONDS
            self._lanes.handle(events)
            events.clear()
            if not self._writer.has_unsaved_episodes:
                save_at = math.inf
                continue
            save_at = min(save_at, started + SAVE_AFTER_SECONDS)
            if time.monotonic() >= save_at:
                self._writer.save()
                save_at = math.inf


def wait_for_abandoned(folder: Path) -> None:
    """Waits for a recording in this folder whose environment was dropped without being closed."""
    for thread in list(_unfinished):
        if thread.folder == folder and not thread.is_working:
            thread.finish_unclosed()


def _exit_in_order_if_terminated() -> None:
    """A script that ends without closing its vector environment sends SIGTERM to the workers, which are daemons."""
    is_worker = multiprocessing.current_process().daemon and threading.current_thread() is threading.main_thread()
    if is_worker and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))


def _note_fork() -> None:
    """A fork copies the objects, but not their threads."""
    while _unfinished:
        thread = _unfinished.pop()
        thread.is_working, thread.is_in_a_fork = False, True


os.register_at_fork(after_in_child=_note_fork)
