"""Has this machine's workers make one source's missing episodes, and deals with their faults."""

import itertools
import logging
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle

from rollpack.common.deadline import START_UP_SECONDS
from rollpack.common.signals import handling_stop_signals
from rollpack.dataset.schema.header import Header
from rollpack.errors import CollectionError, InputError, RollpackError, Stopped
from rollpack.jobs.progress import Progress, ShowProgress
from rollpack.jobs.workers.endless import EndlessWatch
from rollpack.jobs.workers.messages import Listening, PoolReply, WorkerSetup, WorkerUpdate, Writing
from rollpack.jobs.workers.planner import Planner
from rollpack.jobs.workers.process import ChildProcess
from rollpack.recipes.episode_maker import EpisodeMaker

log = logging.getLogger(__name__)

REPLACEMENTS_PER_WORKER = 3
_TICK_SECONDS = 0.1
_EXIT_SECONDS = 2
# When the pool stops early, a worker that has not ended by these times is interrupted, and then killed.
_TERMINATE_AFTER_SECONDS = 1.0
_KILL_AFTER_SECONDS = 10.0


class WorkerProcess(ChildProcess):
    """A worker as its pool sees it."""

    def __init__(self, number: int, lanes: int, setup: WorkerSetup) -> None:
        super().__init__("rollpack.jobs.workers.worker", lanes)
        self.number = number
        self.setup = setup
        self.is_set_up = False  # It becomes true with the worker's first update.
        self.was_told_to_stop = False
        self.unsealed_ids: deque[int] = deque()  # These are finished, but would be lost if the worker died now.
        self.latest_update = WorkerUpdate([], {}, sealed_count=0, simulated_steps=0, wanted_ids=0)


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
        self._endless_watch = EndlessWatch(maker)
        self._stop_reason: BaseException | None = None  # It is raised once all workers have ended.
        self._seconds_since_stop = 0.0
        label = str(maker.recipe.env.id)
        self._progress = Progress(f"{label} {maker.source_name}" if len(maker.recipe.sources) > 1 else label)

    def run(self, show: ShowProgress) -> Progress:
        with handling_stop_signals(self._on_signal):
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
        self._stop_reason = self._stop_reason or Stopped(number, is_resumable=True)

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

    def _answer(self, slot: int, worker: WorkerProcess, message: Listening | Writing | WorkerUpdate) -> None:
        worker.note_sign_of_life()
        if isinstance(message, Writing):
            return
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
        earlier, worker.latest_update = worker.latest_update, update
        for _ in range(update.sealed_count - earlier.sealed_count):
            worker.unsealed_ids.popleft()
        progress = self._progress
        progress.simulated_steps += update.simulated_steps - earlier.simulated_steps
        progress.new_episodes += len(update.finished)
        progress.new_return_sum += sum(episode.score for episode in update.finished)
        if progress.simulated_steps and progress.first_step_at is None:
            progress.first_step_at = time.monotonic()
        progress.working_seconds += update.working_seconds - earlier.working_seconds
        progress.env_making_seconds += update.env_making_seconds - earlier.env_making_seconds
        endless = self._endless_watch.look_at(update.running, any_has_ended=self._planner.has_seen_an_end)
        if endless:
            self._fail(endless)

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
            has_nothing_to_save = self._stop_reason and not worker.is_set_up
            if worker.has_died_unnoticed() or has_nothing_to_save or self._seconds_since_stop > _KILL_AFTER_SECONDS:
                worker.process.kill()
                self._remove_worker(slot, said_goodbye=False)
            elif self._seconds_since_stop > _TERMINATE_AFTER_SECONDS:
                with suppress(ProcessLookupError):
                    worker.process.terminate()

    def _fail_if_hanging(self, worker: WorkerProcess, seconds: float) -> None:
        timeout = self._maker.recipe.run.timeout_seconds
        allowed = timeout if worker.is_set_up else max(timeout, START_UP_SECONDS)
        if worker.silent_seconds(seconds) > allowed:
            self._fail(
                CollectionError(f"{worker.trace.describe()}: no progress for {timeout:g} s (run.timeout_seconds)")
            )

    def _current_progress(self) -> Progress:
        self._progress.episodes = self._planner.finished
        self._progress.steps = self._planner.steps
        self._progress.steps_left = self._planner.steps_left()
        return self._progress
