"""A worker process: asks its parent for ids, rolls them out and seals them into shards."""

import ctypes
import logging
import mmap
import os
import pickle
import signal
import sys
import time
import warnings
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset.writer import Recording, ShardWriter
from rollpack.errors import CollectionError, InputError, RollpackError, one_line
from rollpack.jobs.job import Assignment
from rollpack.plugins import import_modules

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
PARENT_SIGNALS = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
_REPORT_SECONDS, _IDLE_SECONDS = 0.1, 0.02
_PR_SET_PDEATHSIG = 1


class Briefing(NamedTuple):
    imports: list[str]  # must come first, as the assignment may refer to what they define
    assignment: bytes
    folder: Path
    device: str


class Report(NamedTuple):
    finished: list[tuple[int, int, float]]  # id, length and return, since the last report
    running: dict[int, int]  # the steps of each id that it holds
    sealed: int  # how many of its finished episodes are on disk, in all
    simulated_steps: int
    wanted: int  # how many more ids it could use
    final: bool = False
    failure: RollpackError | None = None


class Orders(NamedTuple):
    ids: list[int]
    first_unwanted_id: int
    stop: bool = False


class _Terminated(BaseException):
    """Not an Exception, so that no environment catches it."""


class Worker:
    def __init__(self, briefing: Briefing, connection: Connection, trace: np.ndarray) -> None:
        import_modules(briefing.imports)
        assignment: Assignment = pickle.loads(briefing.assignment)
        self._assignment, self._run = assignment, assignment.recipe.run
        self._rollout = assignment.rollout(trace, briefing.device)
        versions = assignment.versions(briefing.device)
        self._writer = ShardWriter(briefing.folder, assignment.header, assignment.name, self._run.compression, versions)
        self._connection, self._folder = connection, briefing.folder
        self._queue: deque[int] = deque()
        self._unreported: list[tuple[int, int, float]] = []
        self._finished = self._sealed = 0
        self._seal_at = float("inf")
        self._interruptible = self._terminated = False

    def run(self) -> Report:
        """Whatever ends it, the episodes that it has finished are sealed."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        failure = None
        try:
            self._roll()
        except (_Terminated, EOFError, ConnectionError):
            pass
        except RollpackError as error:
            failure = error
        self._interruptible = False
        try:
            self._seal()
        except RollpackError as error:
            failure = failure or error
        return self._report(0)._replace(final=True, failure=failure)

    def _on_sigterm(self, *_: Any) -> None:
        self._terminated = True
        if self._interruptible:  # which gets it out of an environment that hangs
            self._interruptible = False
            raise _Terminated

    def _roll(self) -> None:
        rollout, queue = self._rollout, self._queue
        report_at, refused = 0.0, False
        while not self._terminated:
            now = time.monotonic()
            if now >= self._seal_at:
                self._seal()
            if now >= report_at or (not queue and rollout.free_lanes and not (refused and len(rollout.lanes))):
                # Short episodes are asked for ahead of need, to save round trips.
                wanted = max(rollout.free_lanes + 2 * len(self._unreported) - len(queue), 0)
                self._connection.send(self._report(wanted))
                orders: Orders = self._connection.recv()
                if orders.stop:
                    return
                self._obey(orders)
                report_at, refused = time.monotonic() + _REPORT_SECONDS, len(orders.ids) < wanted

            if not queue and not len(rollout.lanes):
                time.sleep(_IDLE_SECONDS)
                continue
            self._interruptible = True
            while queue and rollout.free_lanes:
                rollout.start(self._assignment.ticket(queue.popleft()))
            finished = rollout.step()
            self._interruptible = False
            for episode in finished:
                self._store(episode)

    def _obey(self, orders: Orders) -> None:
        self._rollout.cancel_from(orders.first_unwanted_id)
        waiting = sorted(each for each in (*self._queue, *orders.ids) if each < orders.first_unwanted_id)
        self._queue.clear()
        self._queue.extend(waiting)

    def _store(self, episode: Recording) -> None:
        if objection := self._assignment.objection(episode):
            raise CollectionError(f"episode {episode.id} {objection}")
        try:
            self._writer.add(episode)
        except ValueError as error:
            raise CollectionError(f"episode {episode.id}: {error}. List the keys to store in record.infos") from error
        self._unreported.append((episode.id, episode.length, episode.score))
        self._finished += 1
        if self._finished == self._sealed + 1:
            self._seal_at = time.monotonic() + self._run.shard_seconds
        if self._writer.pending_bytes >= self._run.shard_mb * 2**20:
            self._seal()

    def _seal(self) -> None:
        try:
            self._writer.seal()
        except OSError as error:
            raise CollectionError(
                f"{self._writer.describe_pending()}: cannot write a shard in {self._folder} ({error.strerror})"
            ) from error
        self._sealed, self._seal_at = self._finished, float("inf")

    def _report(self, wanted: int) -> Report:
        finished, self._unreported = self._unreported, []
        running = self._rollout.progress() | dict.fromkeys(self._queue, 0)
        return Report(finished, running, self._sealed, self._rollout.simulated_steps, wanted)

    def close(self) -> None:
        with suppress(Exception):  # the data is safe by now
            self._rollout.close()


def main() -> None:
    socket_descriptor, trace_descriptor, parent = map(int, sys.argv[1:])
    if sys.platform == "linux":  # no orphans, even from a worker that hangs in native code
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    # The parent answers for the terminal's signals and Slurm's warnings. It started this process with them blocked.
    for number in PARENT_SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PARENT_SIGNALS)
    logging.getLogger("rollpack").setLevel(logging.ERROR)  # the parent has given the same notices
    warnings.simplefilter("ignore", DeprecationWarning)
    # So that a process which an environment starts cannot hold the connection open.
    os.set_inheritable(socket_descriptor, False)

    connection = Connection(socket_descriptor)
    trace = np.frombuffer(mmap.mmap(trace_descriptor, 0), np.int64)
    with suppress(EOFError, ConnectionError):
        connection.send(None)
        briefing = connection.recv()
        try:
            worker = Worker(briefing, connection, trace)
        except Exception as error:
            failure = error if isinstance(error, InputError) else CollectionError(f"start-up: {one_line(error)}")
            connection.send(Report([], {}, 0, 0, 0, final=True, failure=failure))
        else:
            connection.send(worker.run())
            worker.close()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # tearing down the simulators' libraries takes time, and makes some of them print
