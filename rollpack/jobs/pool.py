"""Runs one source's missing episodes on this machine's worker processes, and survives their faults."""

import itertools
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle

from rollpack.collectors.rollout import describe_trace
from rollpack.errors import CollectionError, InputError, RollpackError, Stopped
from rollpack.jobs.deadline import START_UP_SECONDS
from rollpack.jobs.job import Assignment
from rollpack.jobs.planner import Planner
from rollpack.jobs.processes import WorkerProcess
from rollpack.jobs.worker import STOP_SIGNALS, Briefing, Orders, Report

log = logging.getLogger(__name__)

REPLACEMENTS_PER_WORKER = 3
_TICK_SECONDS = 0.1
# After a stop, how long a worker has to answer before it is interrupted, and then before it is killed.
_TERMINATE_AFTER_SECONDS, _KILL_AFTER_SECONDS = 1.0, 10.0


@dataclass
class Status:
    """How one source's run stands."""

    label: str
    episodes: int = 0  # that count, including those of earlier runs
    steps: int = 0
    steps_left: float | None = None
    simulated_steps: int = 0  # in this run, including any that turn out to lie past the cut
    new_episodes: int = 0
    new_return_sum: float = 0.0
    first_step_at: float | None = None  # by time.monotonic
    over: bool = False


class Pool:
    def __init__(self, assignment: Assignment, planner: Planner, folder: Path, devices: list[str], size: int) -> None:
        self._assignment, self._planner, self._folder, self._devices = assignment, planner, folder, devices
        self._size = int(min(size, planner.most_workers()))
        self._pickled = cloudpickle.dumps(assignment)
        self._workers: dict[int, WorkerProcess] = {}
        self._numbers = itertools.count()
        self._deaths = 0
        self._ending: BaseException | None = None  # why the run is being wound down
        self._seconds_ending = 0.0
        several = len(assignment.recipe.sources) > 1
        self._status = Status(str(assignment.recipe.env.id) + f" {assignment.name}" * several)

    def run(self, show: Callable[[Status], None]) -> Status:
        with _stop_signals(self._on_signal):
            try:
                last_tick = time.monotonic()
                while self._replenish():
                    self._serve()
                    if (elapsed := time.monotonic() - last_tick) >= _TICK_SECONDS:
                        last_tick += elapsed
                        # Time that this process spent suspended is not held against a worker.
                        self._watch(min(elapsed, 1.0))
                        show(self._current_status())
            finally:
                # Workers are left only after an exception. They seal and exit when the connection closes.
                for worker in self._workers.values():
                    worker.connection.close()
                deadline = time.monotonic() + _KILL_AFTER_SECONDS
                for worker in self._workers.values():
                    worker.end(patience=deadline - time.monotonic())
                self._status.over = True
                show(self._current_status())
        if self._ending:
            raise self._ending
        return self._status

    def _on_signal(self, number: int, _frame: Any) -> None:
        self._ending = self._ending or Stopped(number)

    def _replenish(self) -> bool:
        """Starts the workers that are lacking, and says whether there are any."""
        for slot in range(self._size):
            if slot not in self._workers and not (self._ending or self._planner.done):
                device = self._devices[slot % len(self._devices)]
                briefing = Briefing(self._assignment.recipe.imports, self._pickled, self._folder, device)
                self._workers[slot] = WorkerProcess(next(self._numbers), self._assignment.lanes(device), briefing)
        return bool(self._workers)

    def _serve(self) -> None:
        ready = wait([worker.connection for worker in self._workers.values()], _TICK_SECONDS)
        for slot, worker in list(self._workers.items()):
            if worker.connection in ready:
                try:
                    self._answer(slot, worker, worker.connection.recv())
                except (EOFError, OSError):
                    self._bury(slot)

    def _answer(self, slot: int, worker: WorkerProcess, report: Report | None) -> None:
        worker.silent_seconds = 0
        if report is None:  # it is listening, so a large message will not block this process
            worker.connection.send(worker.briefing)
            return
        worker.started = True
        self._account(worker, report)
        if report.final:
            if report.failure:
                self._fail(report.failure)
            self._bury(slot, expected=True)
        elif self._ending or self._planner.done:
            worker.dismissed = True
            worker.connection.send(Orders([], 0, stop=True))
        else:
            ids = self._planner.grant(worker.number, report.wanted, self._size)
            worker.connection.send(Orders(ids, self._planner.first_unwanted_id))

    def _account(self, worker: WorkerProcess, report: Report) -> None:
        self._planner.update(worker.number, [episode[:2] for episode in report.finished], report.running)
        worker.unsealed.extend(episode_id for episode_id, _, _ in report.finished)
        for _ in range(report.sealed - worker.sealed):
            worker.unsealed.popleft()
        status = self._status
        status.simulated_steps += report.simulated_steps - worker.simulated_steps
        status.new_episodes += len(report.finished)
        status.new_return_sum += sum(score for _, _, score in report.finished)
        if status.simulated_steps and status.first_step_at is None:
            status.first_step_at = time.monotonic()
        worker.sealed, worker.simulated_steps = report.sealed, report.simulated_steps

    def _bury(self, slot: int, expected: bool = False) -> None:
        worker = self._workers.pop(slot)
        how = worker.end(patience=2)
        self._planner.give_back(worker.number, worker.unsealed)
        if self._ending or (expected and self._planner.done):
            return
        self._deaths += not (expected and worker.dismissed)
        where = describe_trace(worker.trace)
        if self._deaths > REPLACEMENTS_PER_WORKER * self._size:
            self._fail(CollectionError(f"{where}: its worker died ({how}), as {self._deaths - 1} had before it"))
        elif not expected:
            log.warning("A worker died (%s) during %s. Another takes its place.", how, where)

    def _fail(self, error: RollpackError) -> None:
        if not isinstance(error, InputError):
            advice = "Finished episodes are kept, and the same command goes on from them."
            error = CollectionError(f"{self._status.label}, {error}. {advice}")
        self._ending = self._ending or error

    def _watch(self, seconds: float) -> None:
        timeout = self._assignment.recipe.run.timeout_seconds
        self._seconds_ending += seconds if self._ending else 0
        for slot, worker in list(self._workers.items()):
            # A step of all lanes may be slow; moving on to another lane shows that it is alive.
            lane = int(worker.trace[0])
            worker.silent_seconds = worker.silent_seconds + seconds if lane == worker.last_lane else 0
            worker.last_lane = lane
            if worker.silent_seconds > (timeout if worker.started else max(timeout, START_UP_SECONDS)):
                where = describe_trace(worker.trace)
                self._fail(CollectionError(f"{where}: no progress for {timeout:g} s (run.timeout_seconds)"))
            # A process that an environment forked can hold a dead worker's connection open.
            vanished = worker.process.poll() is not None and not worker.connection.poll()
            if vanished or self._seconds_ending > _KILL_AFTER_SECONDS or (self._ending and not worker.started):
                worker.process.kill()
                self._bury(slot)
            elif self._seconds_ending > _TERMINATE_AFTER_SECONDS:
                with suppress(ProcessLookupError):
                    worker.process.terminate()

    def _current_status(self) -> Status:
        status, planner = self._status, self._planner
        status.episodes, status.steps, status.steps_left = planner.finished, planner.steps, planner.steps_left()
        return status


@contextmanager
def _stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread may take them over. Those that are ignored, as under nohup, stay so."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in STOP_SIGNALS if in_main_thread}
    previous = {number: earlier for number, earlier in previous.items() if earlier not in (signal.SIG_IGN, None)}
    for number in previous:
        signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
