"""The runner's workers. They go from source to source and from task to task, and the pool deals with their faults."""

import itertools
import logging
import math
import queue
import time
from collections import deque
from contextlib import suppress
from typing import cast

from rollpack.common.deadline import START_UP_SECONDS
from rollpack.run.messages import Listening, PoolReply, WorkerUpdate, Writing
from rollpack.run.sharing import Sharing
from rollpack.run.supervisor import ChildProcess, Supervisor
from rollpack.run.work import HangError, Work, WorkersDiedError, WorkGroup

log = logging.getLogger(__name__)

_REPLACEMENTS_PER_WORKER = 3
# A worker has this long to close its environments.
_CLOSING_SECONDS = 2
# When a group stops early, a worker that has not left it by these times is interrupted, and then killed.
_TERMINATE_AFTER_SECONDS = 1.0
_KILL_AFTER_SECONDS = 10.0
# A worker's trace has room for at least this many lanes, so that it can go on to tasks of any family.
_USUAL_LANES = 256


class _Shift:
    """One worker's time with one work."""

    def __init__(self, number: int, work: Work) -> None:
        self.number = number  # The work's ids know the worker by this.
        self.work = work
        self.is_set_up = False  # It becomes true with the first update.
        self.was_told_to_stop = False
        self.unsaved_ids: deque[int] = deque()  # These are finished, but would be lost if the worker died now.
        self._latest_update = WorkerUpdate([], {})

    def take_update(self, update: WorkerUpdate) -> None:
        self.is_set_up = True
        earlier, self._latest_update = self._latest_update, update
        self.work.take_update(self.number, update, earlier)
        self.unsaved_ids.extend(episode.id for episode in update.finished)
        while len(self.unsaved_ids) > update.unsaved_count:
            self.unsaved_ids.popleft()


class WorkerProcess(ChildProcess):
    """A worker as its pool sees it."""

    def __init__(self, slot: int, first_work: Work) -> None:
        self._lanes = max(first_work.lanes, _USUAL_LANES)
        super().__init__("rollpack.run.worker", self._lanes, first_work.group.surroundings)
        self._users_code = first_work.users_code
        self._surroundings = first_work.group.surroundings
        self.slot = slot
        self.shift: _Shift | None = None
        self.closing: Work | None = None  # It has left this, and is closing its environments.
        self.is_free = False

    def suits(self, work: Work) -> bool:
        is_alike = work.users_code == self._users_code and self._surroundings.are_as_good_as(work.group.surroundings)
        return is_alike and work.lanes <= self._lanes


class Pool(Supervisor[WorkerProcess]):
    """Keeps up to `size` workers at work, each in a slot. One that dies is replaced in the same slot."""

    def __init__(self, size: int) -> None:
        self.finished: queue.SimpleQueue[WorkGroup | BaseException] = queue.SimpleQueue()  # An exception ends the pool.
        self._sharing = Sharing(size)
        self._arrivals: deque[WorkGroup] = deque()
        self._sources_to_come = 0
        self._shift_numbers = itertools.count()
        super().__init__("pool")

    @property
    def has_work_in_store(self) -> bool:
        return bool(self._arrivals) or self._sharing.has_work_in_store

    def submit(self, group: WorkGroup) -> None:
        """Takes a group, which turns up in `finished` once no worker is at it any longer."""
        self._arrivals.append(group)
        self._wake()

    def expect(self, sources: int) -> None:
        self._sources_to_come = sources

    def _arrange(self) -> bool:
        # This is read first, so that a source is never missing from both counts.
        self._sharing.sources_to_come = self._sources_to_come
        while self._arrivals:
            self._sharing.demands += self._arrivals[0].works
            self._retire(self._arrivals.popleft().works)
        if not self._is_closing:
            self._fill_slots()
            return True
        works = cast(list[Work], list(self._sharing.demands))
        for work in works:
            work.group.stop()
        self._retire(works)
        return bool(self._sharing.demands)

    def _fill_slots(self) -> None:
        free = [worker for worker in self._children if worker.is_free]
        while (free or len(self._children) < self._sharing.size) and not self._is_closing:
            work = cast(Work | None, self._sharing.vacancy())
            if work is None:
                return
            worker = next((each for each in free if each.suits(work)), None)
            if worker:
                free.remove(worker)
            else:
                if free:
                    self._remove(free.pop(), _CLOSING_SECONDS)
                slot = min(set(range(len(self._children) + 1)) - {each.slot for each in self._children})
                worker = WorkerProcess(slot, work)
                self._children.append(worker)
            worker.shift = _Shift(next(self._shift_numbers), work)
            worker.note_sign_of_life()
            self._sharing.join(work, worker.shift.number)
            if worker.is_free:
                worker.is_free = False
                with suppress(OSError):  # The next read notices that it has died.
                    worker.connection.send(work.assignment(worker.slot))

    def _answer(self, worker: WorkerProcess, message: Listening | Writing | WorkerUpdate) -> None:
        shift = worker.shift
        if shift is None:
            worker.is_free = True
            self._end_closing(worker)
        elif isinstance(message, Listening):
            worker.connection.send(shift.work.assignment(worker.slot))
        elif isinstance(message, WorkerUpdate):
            shift.take_update(message)
            if not message.final:
                worker.connection.send(self._reply_to(shift, message))
            elif shift.was_told_to_stop and not shift.work.group.is_stopping:
                worker.closing = shift.work
                shift.work.closing_workers += 1
                self._end_shift(worker, shift)
            else:
                self._on_death(worker, said_goodbye=True)

    def _reply_to(self, shift: _Shift, update: WorkerUpdate) -> PoolReply:
        ids = self._sharing.grant(shift.work, shift.number, update.wanted_ids, is_idle=not update.running)
        if ids is not None:
            return PoolReply(ids, shift.work.ids.first_unwanted_id)
        shift.was_told_to_stop = True
        return PoolReply([], first_unwanted_id=0, stop=True)

    def _patience_with(self, worker: WorkerProcess) -> float:
        shift = worker.shift
        if shift is None:
            return _CLOSING_SECONDS if worker.closing else math.inf
        timeout = shift.work.timeout_seconds
        return timeout if shift.is_set_up else max(timeout, START_UP_SECONDS)

    def _on_silence(self, worker: WorkerProcess) -> None:
        if worker.shift is None:
            self._kill(worker)
            return
        work = worker.shift.work
        hang = f"{worker.trace.describe()}: no progress for {work.timeout_seconds:g} s (run.timeout_seconds)"
        work.fail(HangError(hang))

    def _on_death(self, worker: WorkerProcess, said_goodbye: bool = False) -> None:
        """Takes a worker out. `said_goodbye` is true if it has sent a final update."""
        how_it_ended = self._remove(worker, _CLOSING_SECONDS)
        shift = worker.shift
        if shift is None:
            self._end_closing(worker)
            return
        work, episode = shift.work, worker.trace.describe()
        # A worker that someone else has terminated says goodbye too, and still counts as a death.
        if not work.group.is_stopping and not self._is_closing and not (said_goodbye and work.ids.done):
            work.deaths += 1
            if work.deaths > _REPLACEMENTS_PER_WORKER * min(self._sharing.size, work.most_workers):
                death = f"{episode}: its worker died ({how_it_ended}), as {work.deaths - 1} had before it"
                work.fail(WorkersDiedError(death))
            elif not said_goodbye:
                log.warning("A worker died (%s) during %s. Another takes its place.", how_it_ended, episode)
        self._end_shift(worker, shift)

    def _on_tick(self, seconds: float) -> None:
        """Refreshes the progress, and hurries the workers that are slow to stop."""
        shifts = {worker: worker.shift for worker in self._children if worker.shift}
        for work in {shift.work for shift in shifts.values()}:
            work.refresh_progress()
        for group in {shift.work.group for shift in shifts.values() if shift.work.group.is_stopping}:
            group.seconds_since_stop += seconds
            self._retire(group.works)
        for worker, shift in shifts.items():
            group = shift.work.group
            has_nothing_to_save = group.is_stopping and not shift.is_set_up
            if has_nothing_to_save or group.seconds_since_stop > _KILL_AFTER_SECONDS:
                self._kill(worker)
            elif group.seconds_since_stop > _TERMINATE_AFTER_SECONDS:
                with suppress(ProcessLookupError):
                    worker.process.terminate()

    def _on_end(self, error: BaseException | None) -> None:
        if error:
            self.finished.put(error)
        # When its connection closes, a worker saves and exits. Only after an error here has any much to do.
        for worker in self._children:
            worker.connection.close()
        has_episodes = any(worker.shift for worker in self._children)
        deadline = time.monotonic() + (_KILL_AFTER_SECONDS if has_episodes else _CLOSING_SECONDS)
        for worker in self._children:
            worker.end(patience=deadline - time.monotonic())

    def _kill(self, worker: WorkerProcess) -> None:
        worker.process.kill()
        self._on_death(worker)

    def _end_shift(self, worker: WorkerProcess, shift: _Shift) -> None:
        worker.shift = None
        work = shift.work
        self._sharing.leave(work, shift.number, shift.unsaved_ids)
        self._retire(work.group.works if work.group.is_stopping else [work])

    def _end_closing(self, worker: WorkerProcess) -> None:
        work, worker.closing = worker.closing, None
        if work:
            work.closing_workers -= 1
            self._retire([work])

    def _retire(self, works: list[Work]) -> None:
        """Takes out those of these works that have no workers and need none."""
        for work in works:
            # The closing check must wait for both, since an environment may not be able to exist twice.
            has_workers = work.workers or work.closing_workers
            if not work.progress.over and not has_workers and (work.ids.done or work.group.is_stopping):
                self._sharing.demands.remove(work)
                work.finish()
                work.group.unfinished_works -= 1
                if not work.group.unfinished_works:
                    self.finished.put(work.group)
