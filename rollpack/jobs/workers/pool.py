"""Has this machine's workers make one source's missing episodes, and deals with their faults."""

import itertools
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle

from rollpack.common.deadline import START_UP_SECONDS
from rollpack.dataset.schema.header import Header
from rollpack.errors import CollectionError, InputError, RollpackError, Stopped
from rollpack.jobs.progress import Progress, ShowProgress
from rollpack.jobs.workers.messages import STOP_SIGNALS, Listening, PoolReply, WorkerSetup, WorkerUpdate
from rollpack.jobs.workers.planner import Planner
from rollpack.jobs.workers.process import WorkerProcess
from rollpack.recipes.episode_maker import EpisodeMaker

log = logging.getLogger(__name__)

REPLACEMENTS_PER_WORKER = 3
_TICK_SECONDS = 0.1
_EXIT_SECONDS = 2
# When the pool stops early, a worker that has not ended by these times is interrupted, and then killed.
_TERMINATE_AFTER_SECONDS = 1.0
_KILL_AFTER_SECONDS = 10.0


class Pool:
    """It has a slot for each worker that it wants. A worker that dies is replaced in the same slot."""

    def __init__(
        self, maker: EpisodeMaker, header: Header, planner: Planner, folder: Path, devices: list[str], size: int
    ) -> None:
        self._maker = maker
        self._pickled_maker = cloudpickle.dumps(maker)
        self._header = header
        self._planner = planner
        self._folder = folder
        self._devices = devices
        self._size = int(min(size, planner.most_workers()))
        self._workers: dict[int, WorkerProcess] = {}  # They go by slot.
        self._worker_numbers = itertools.count()
        self._deaths = 0
        self._stop_reason: BaseException | None = None  # It is raised once all workers have ended.
        self._seconds_since_stop = 0.0
        label = str(maker.recipe.env.id)
        self._progress = Progress(f"{label} {maker.source_name}" if len(maker.recipe.sources) > 1 else label)

    def run(self, show: ShowProgress) -> Progress:
        with _handling_stop_signals(self._on_signal):
            try:
                self._serve_until_done(show)
            finally:
                self._end_remaining_workers()
                self._progress.over = True
                show(self._current_progress())
        if self._stop_reason:
            raise self._stop_reason
        return self._progress

    def _serve_until_done(self, show: ShowProgress) -> None:
        last_tick = time.monotonic()
        self._fill_slots()
        while self._workers:
            self._answer_messages()
            elapsed = time.monotonic() - last_tick
            if elapsed >= _TICK_SECONDS:
                last_tick += elapsed
                # A longer gap means that this process was suspended, which is not held against the workers.
                self._watch_workers(min(elapsed, 1.0))
                show(self._current_progress())
            self._fill_slots()

    def _end_remaining_workers(self) -> None:
        """Workers remain only after an exception here. When its connection closes, a worker seals and exits."""
        for worker in self._workers.values():
            worker.connection.close()
        deadline = time.monotonic() + _KILL_AFTER_SECONDS
        for worker in self._workers.values():
            worker.end(patience=deadline - time.monotonic())

    def _on_signal(self, number: int, _frame: Any) -> None:
        self._stop_reason = self._stop_reason or Stopped(number)

    def _fill_slots(self) -> None:
        for slot in range(self._size):
            if slot in self._workers or self._stop_reason or self._planner.done:
                continue
            device = self._devices[slot % len(self._devices)]
            setup = WorkerSetup(self._maker.recipe.imports, self._pickled_maker, self._header, self._folder, device)
            self._workers[slot] = WorkerProcess(next(self._worker_numbers), self._maker.lanes(device), setup)

    def _answer_messages(self) -> None:
        ready = wait([worker.connection for worker in self._workers.values()], _TICK_SECONDS)
        for slot, worker in list(self._workers.items()):
            if worker.connection in ready:
                try:
                    self._answer(slot, worker, worker.connection.recv())
                except (EOFError, OSError):
                    self._remove_worker(slot, said_goodbye=False)

    def _answer(self, slot: int, worker: WorkerProcess, message: Listening | WorkerUpdate) -> None:
        worker.silent_seconds = 0
        if isinstance(message, Listening):
            worker.connection.send(worker.setup)
            return
        worker.is_set_up = True
        self._take_update(worker, message)
        if message.final:
            if message.failure:
                self._fail(message.failure)
            self._remove_worker(slot, said_goodbye=True)
        elif self._stop_reason or self._planner.done:
            worker.was_told_to_stop = True
            worker.connection.send(PoolReply([], first_unwanted_id=0, stop=True))
        else:
            ids = self._planner.grant(worker.number, message.wanted_ids, self._size)
            worker.connection.send(PoolReply(ids, self._planner.first_unwanted_id))

    def _take_update(self, worker: WorkerProcess, update: WorkerUpdate) -> None:
        self._planner.update(
            worker.number, [(episode.id, episode.length) for episode in update.finished], update.running
        )
        worker.unsealed_ids.extend(episode.id for episode in update.finished)
        for _ in range(update.sealed_count - worker.sealed_count):
            worker.unsealed_ids.popleft()
        progress = self._progress
        progress.simulated_steps += update.simulated_steps - worker.simulated_steps
        progress.new_episodes += len(update.finished)
        progress.new_return_sum += sum(episode.score for episode in update.finished)
        if progress.simulated_steps and progress.first_step_at is None:
            progress.first_step_at = time.monotonic()
        worker.sealed_count = update.sealed_count
        worker.simulated_steps = update.simulated_steps

    def _remove_worker(self, slot: int, said_goodbye: bool) -> None:
        """`said_goodbye` is true if it sent a final update, rather than dying."""
        worker = self._workers.pop(slot)
        how_it_ended = worker.end(patience=_EXIT_SECONDS)
        self._planner.give_back(worker.number, worker.unsealed_ids)
        if self._stop_reason or (said_goodbye and self._planner.done):
            return
        # A worker that someone else has terminated says goodbye too, and still counts as a death.
        if not (said_goodbye and worker.was_told_to_stop):
            self._deaths += 1
        episode = worker.trace.describe()
        if self._deaths > REPLACEMENTS_PER_WORKER * self._size:
            self._fail(
                CollectionError(f"{episode}: its worker died ({how_it_ended}), as {self._deaths - 1} had before it")
            )
        elif not said_goodbye:
            log.warning("A worker died (%s) during %s. Another takes its place.", how_it_ended, episode)

    def _fail(self, error: RollpackError) -> None:
        if not isinstance(error, InputError):
            advice = "Finished episodes are kept, and the same command goes on from them."
            error = CollectionError(f"{self._progress.label}, {error}. {advice}")
        self._stop_reason = self._stop_reason or error

    def _watch_workers(self, seconds: float) -> None:
        """Looks for workers that hang, that have died unnoticed, or that are slow to stop."""
        if self._stop_reason:
            self._seconds_since_stop += seconds
        for slot, worker in list(self._workers.items()):
            self._fail_if_hanging(worker, seconds)
            # A process that an environment has forked can hold a dead worker's connection open.
            died_unnoticed = worker.process.poll() is not None and not worker.connection.poll()
            has_nothing_to_save = self._stop_reason and not worker.is_set_up
            if died_unnoticed or has_nothing_to_save or self._seconds_since_stop > _KILL_AFTER_SECONDS:
                worker.process.kill()
                self._remove_worker(slot, said_goodbye=False)
            elif self._seconds_since_stop > _TERMINATE_AFTER_SECONDS:
                with suppress(ProcessLookupError):
                    worker.process.terminate()

    def _fail_if_hanging(self, worker: WorkerProcess, seconds: float) -> None:
        # One step of all lanes may take long. A worker that has moved on to another lane is alive.
        lane = int(worker.trace.current_lane[0])
        worker.silent_seconds = worker.silent_seconds + seconds if lane == worker.last_seen_lane else 0
        worker.last_seen_lane = lane
        timeout = self._maker.recipe.run.timeout_seconds
        allowed = timeout if worker.is_set_up else max(timeout, START_UP_SECONDS)
        if worker.silent_seconds > allowed:
            self._fail(
                CollectionError(f"{worker.trace.describe()}: no progress for {timeout:g} s (run.timeout_seconds)")
            )

    def _current_progress(self) -> Progress:
        self._progress.episodes = self._planner.finished
        self._progress.steps = self._planner.steps
        self._progress.steps_left = self._planner.steps_left()
        return self._progress


@contextmanager
def _handling_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread may set handlers. A signal that is being ignored, as under nohup, stays ignored."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier_handler in previous.items():
            signal.signal(number, earlier_handler)
