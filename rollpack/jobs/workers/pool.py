"""This machine's workers. They go from source to source and from task to task, and the pool deals with their faults."""

import itertools
import logging
import queue
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import wait
from typing import cast

from rollpack.common.deadline import START_UP_SECONDS
from rollpack.errors import CollectionError
from rollpack.jobs.workers.messages import Listening, PoolReply, WorkerUpdate, Writing
from rollpack.jobs.workers.sharing import Sharing
from rollpack.jobs.workers.source_work import Batch, SourceWork
from rollpack.run.process import REPLACEMENTS_PER_WORKER, ChildProcess

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# A worker has this long to close its environments.
_CLOSING_SECONDS = 2
# When a job stops early, a worker that has not left it by these times is interrupted, and then killed.
_TERMINATE_AFTER_SECONDS = 1.0
_KILL_AFTER_SECONDS = 10.0
# A worker's trace has room for at least this many lanes, so that it can go on to tasks of any family.
_USUAL_LANES = 256


class _Stint:
    """One worker's time with one source."""

    def __init__(self, number: int, work: SourceWork) -> None:
        self.number = number  # The planner knows the worker by this.
        self.work = work
        self.is_set_up = False  # It becomes true with the first update.
        self.was_told_to_stop = False
        self.unsealed_ids: deque[int] = deque()  # These are finished, but would be lost if the worker died now.
        self.latest_update = WorkerUpdate([], {}, sealed_count=0, simulated_steps=0, wanted_ids=0)


class WorkerProcess(ChildProcess):
    """A worker as its pool sees it."""

    def __init__(self, slot: int, first_work: SourceWork) -> None:
        self._lanes = max(first_work.lanes, _USUAL_LANES)
        super().__init__("rollpack.jobs.workers.worker", self._lanes, first_work.batch.surroundings)
        self._users_code = first_work.users_code
        self._surroundings = first_work.batch.surroundings
        self.slot = slot
        self.stint: _Stint | None = None
        self.closing: SourceWork | None = None  # It has left this, and is closing its environments.
        self.is_free = False

    def suits(self, work: SourceWork) -> bool:
        is_alike = work.users_code == self._users_code and self._surroundings.are_as_good_as(work.batch.surroundings)
        return is_alike and work.lanes <= self._lanes


class Pool:
    """It has a slot for each worker that it may run. A worker that dies is replaced in the same slot.

    It serves the workers from a thread of its own, so that they go on while the main thread prepares or checks a task.
    Only the public methods and attributes are for the main thread.
    """

    def __init__(self, size: int) -> None:
        self.finished: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()  # An exception ends the pool.
        self._sharing = Sharing(size)
        self._arrivals: deque[Batch] = deque()
        self._sources_to_come = 0
        self._workers: dict[int, WorkerProcess] = {}  # They go by slot.
        self._stint_numbers = itertools.count()
        self._is_closing = False
        self._bell, self._bell_push = socket.socketpair()  # The main thread wakes the pool's thread with it.
        self._thread = threading.Thread(target=self._serve, name="rollpack-pool", daemon=True)
        self._thread.start()

    @property
    def has_work_in_store(self) -> bool:
        """Whether the next worker to be free will find a source that no other has begun."""
        return bool(self._arrivals) or self._sharing.has_work_in_store

    def submit(self, batch: Batch) -> None:
        """It turns up in `finished` once no worker is at it any longer."""
        self._arrivals.append(batch)
        self._bell_push.send(b"!")

    def expect(self, sources: int) -> None:
        """Says how many more sources will be submitted."""
        self._sources_to_come = sources

    def stop(self) -> None:
        """Has the workers seal what they have finished, and end. A signal handler may call it."""
        self._is_closing = True

    def close(self) -> None:
        self.stop()
        self._bell_push.send(b"!")
        self._thread.join()
        self._bell.close()
        self._bell_push.close()

    def _serve(self) -> None:
        try:
            last_tick = time.monotonic()
            while self._sharing.demands or not self._is_closing:
                self._answer_messages()
                elapsed = time.monotonic() - last_tick
                if elapsed >= _TICK_SECONDS:
                    last_tick += elapsed
                    # A longer gap means that this process was suspended, which is not held against the workers.
                    self._watch_workers(min(elapsed, 1.0))
                self._take_arrivals()
                self._fill_slots()
        except BaseException as error:
            self.finished.put(error)
        finally:
            self._end_workers()

    def _take_arrivals(self) -> None:
        # This is read first, so that a source is never missing from both counts.
        self._sharing.sources_to_come = self._sources_to_come
        while self._arrivals:
            self._sharing.demands += self._arrivals[0].works
            self._arrivals.popleft()
        if self._is_closing:
            for work in self._works():
                work.batch.stop()
            self._retire(self._works())

    def _works(self) -> list[SourceWork]:
        return cast(list[SourceWork], list(self._sharing.demands))

    def _retire(self, works: list[SourceWork]) -> None:
        """Takes out those of these works that have no workers and need none."""
        for work in works:
            # The closing check must wait for both, since an environment may not be able to exist twice.
            has_workers = work.workers or work.closing_workers
            if not work.progress.over and not has_workers and (work.planner.done or work.batch.is_stopping):
                self._sharing.demands.remove(work)
                work.finish()
                work.batch.unfinished_works -= 1
                if not work.batch.unfinished_works:
                    self.finished.put(work.batch)

    def _end_workers(self) -> None:
        """When its connection closes, a worker seals and exits. Only after an exception here has any much to do."""
        for worker in self._workers.values():
            worker.connection.close()
        has_episodes = any(worker.stint for worker in self._workers.values())
        deadline = time.monotonic() + (_KILL_AFTER_SECONDS if has_episodes else _CLOSING_SECONDS)
        for worker in self._workers.values():
            worker.end(patience=deadline - time.monotonic())

    def _fill_slots(self) -> None:
        free = [worker for worker in self._workers.values() if worker.is_free]
        while (free or len(self._workers) < self._sharing.size) and not self._is_closing:
            work = cast(SourceWork | None, self._sharing.vacancy())
            if work is None:
                return
            worker = next((each for each in free if each.suits(work)), None)
            if worker:
                free.remove(worker)
            else:
                if free:
                    self._remove_worker(free.pop())
                slot = min(set(range(len(self._workers) + 1)) - self._workers.keys())
                worker = self._workers[slot] = WorkerProcess(slot, work)
            worker.stint = _Stint(next(self._stint_numbers), work)
            worker.note_sign_of_life()
            self._sharing.join(work, worker.stint.number)
            if worker.is_free:
                worker.is_free = False
                with suppress(OSError):  # The next read notices that it has died.
                    worker.connection.send(work.assignment(worker.slot))

    def _answer_messages(self) -> None:
        ready = set(wait([self._bell, *(worker.connection for worker in self._workers.values())], _TICK_SECONDS))
        if self._bell in ready:
            self._bell.recv(4096)
        for worker in list(self._workers.values()):
            if worker.connection in ready:
                try:
                    self._answer(worker, worker.connection.recv())
                except (EOFError, OSError):
                    self._remove_worker(worker)

    def _answer(self, worker: WorkerProcess, message: Listening | Writing | WorkerUpdate) -> None:
        worker.note_sign_of_life()
        stint = worker.stint
        if stint is None:
            worker.is_free = True
            self._end_closing(worker)
        elif isinstance(message, Listening):
            worker.connection.send(stint.work.assignment(worker.slot))
        elif isinstance(message, WorkerUpdate):
            _take_update(stint, message)
            if not message.final:
                worker.connection.send(self._reply_to(stint, message))
            elif stint.was_told_to_stop and not stint.work.batch.is_stopping:
                worker.closing = stint.work
                stint.work.closing_workers += 1
                self._end_stint(worker, stint)
            else:
                self._remove_worker(worker, said_goodbye=True)

    def _reply_to(self, stint: _Stint, update: WorkerUpdate) -> PoolReply:
        work = stint.work
        ids = self._sharing.grant(work, stint.number, update.wanted_ids, is_idle=not update.running)
        if ids is not None:
            return PoolReply(ids, work.planner.first_unwanted_id)
        stint.was_told_to_stop = True
        return PoolReply([], first_unwanted_id=0, stop=True)

    def _end_stint(self, worker: WorkerProcess, stint: _Stint) -> None:
        worker.stint = None
        work = stint.work
        self._sharing.leave(work, stint.number, stint.unsealed_ids)
        self._retire(work.batch.works if work.batch.is_stopping else [work])

    def _end_closing(self, worker: WorkerProcess) -> None:
        work, worker.closing = worker.closing, None
        if work:
            work.closing_workers -= 1
            self._retire([work])

    def _remove_worker(self, worker: WorkerProcess, said_goodbye: bool = False) -> None:
        """`said_goodbye` is true if it sent a final update, rather than dying."""
        del self._workers[worker.slot]
        how_it_ended = worker.end(patience=_CLOSING_SECONDS)
        stint = worker.stint
        if stint is None:
            self._end_closing(worker)
            return
        work, episode = stint.work, worker.trace.describe()
        # A worker that someone else has terminated says goodbye too, and still counts as a death.
        if not work.batch.is_stopping and not self._is_closing and not (said_goodbye and work.planner.done):
            work.deaths += 1
            if work.deaths > REPLACEMENTS_PER_WORKER * min(self._sharing.size, work.most_workers):
                death = f"{episode}: its worker died ({how_it_ended}), as {work.deaths - 1} had before it"
                work.fail(CollectionError(death))
            elif not said_goodbye:
                log.warning("A worker died (%s) during %s. Another takes its place.", how_it_ended, episode)
        self._end_stint(worker, stint)

    def _watch_workers(self, seconds: float) -> None:
        """Looks for workers that hang, that have died unnoticed, or that are slow to stop."""
        works = {worker.stint.work for worker in self._workers.values() if worker.stint}
        for work in works:
            work.refresh_progress()
        for batch in {work.batch for work in works if work.batch.is_stopping}:
            batch.seconds_since_stop += seconds
            self._retire(batch.works)
        for worker in list(self._workers.values()):
            if _look_after(worker, seconds) or worker.has_died_unnoticed():
                worker.process.kill()
                self._remove_worker(worker)


def _take_update(stint: _Stint, update: WorkerUpdate) -> None:
    stint.is_set_up = True
    earlier, stint.latest_update = stint.latest_update, update
    stint.work.take_update(stint.number, update, earlier)
    stint.unsealed_ids.extend(episode.id for episode in update.finished)
    for _ in range(update.sealed_count - earlier.sealed_count):
        stint.unsealed_ids.popleft()


def _look_after(worker: WorkerProcess, seconds: float) -> bool:
    """Fails the job of a worker that hangs, and interrupts one that is slow to stop. Says whether to kill it."""
    stint = worker.stint
    if stint is None:
        return worker.closing is not None and worker.silent_seconds(seconds) > _CLOSING_SECONDS
    timeout, batch = stint.work.timeout_seconds, stint.work.batch
    if worker.silent_seconds(seconds) > (timeout if stint.is_set_up else max(timeout, START_UP_SECONDS)):
        hang = f"{worker.trace.describe()}: no progress for {timeout:g} s (run.timeout_seconds)"
        stint.work.fail(CollectionError(hang))
    has_nothing_to_save = batch.is_stopping and not stint.is_set_up
    if has_nothing_to_save or batch.seconds_since_stop > _KILL_AFTER_SECONDS:
        return True
    if batch.seconds_since_stop > _TERMINATE_AFTER_SECONDS:
        with suppress(ProcessLookupError):
            worker.process.terminate()
    return False
