"""The one way to have episodes made: make these ids from this plan, and hand them to this sink."""

import queue
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

from rollpack.common.device import CPU, Device
from rollpack.recipes.plan import Plan
from rollpack.run.ids import Ids
from rollpack.run.machine import usable_cores
from rollpack.run.pool import Pool
from rollpack.run.progress import ShowProgress, show_nothing
from rollpack.run.sinks import Sink
from rollpack.run.work import Work, WorkGroup

_TICK_SECONDS = 0.1


class Runner:
    """Has a pool of workers make episodes.

    Each worker is a process that begins in `serve` of worker.py. There, `Worker.run` drives `Rollout.step`.

    Workers start as they are needed, and stay until the runner is closed. Whatever an environment or a policy does in
    one, such as crashing or changing itself, does not reach the caller's program.
    """

    def __init__(self, workers: int | None = None, show: ShowProgress = show_nothing) -> None:
        self.workers = workers or usable_cores()
        self._pool = Pool(self.workers)
        self._show = show
        self._unshown: list[Work] = []  # The end of these has yet to be shown.
        self._interruption: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, plan: Plan, ids: Ids, sink: Sink) -> list[Any]:
        """Makes the episodes, and returns what the sink has said of them, in the order in which they ended."""
        [results] = self.run_all([Work(plan, ids, sink)])
        return results

    def run_all(self, works: list[Work]) -> list[list[Any]]:
        """Does several runs side by side. If one fails, they all stop."""
        group = self.start(works)
        self.wait(until=lambda: group.is_over)
        if group.failure:
            raise group.failure
        return [work.results for work in works]

    def start(self, works: list[Work], devices: Sequence[Device] = (CPU,)) -> WorkGroup:
        """Begins as `run_all` does, and returns at once. Workers take the devices in turn."""
        group = WorkGroup(works, devices)
        self._unshown += works
        self._pool.submit(group)
        return group

    def wait(self, until: Callable[[], object]) -> None:
        """Shows progress until the condition holds. A group's `is_over` changes only in here."""
        while True:
            if self._interruption:
                raise self._interruption
            if self._pool.finished.empty() and until():
                return
            with suppress(queue.Empty):
                group = self._pool.finished.get(timeout=_TICK_SECONDS)
                if isinstance(group, BaseException):
                    self._interruption = group
                else:
                    group.is_over = True
            self._show_progress()

    @property
    def has_work_in_store(self) -> bool:
        """Whether the next worker to be free will find a source that no other has begun."""
        return self._pool.has_work_in_store

    def expect(self, sources: int) -> None:
        """Says how many more sources will follow, so that those at hand are not spread over too many workers."""
        self._pool.expect(sources)

    def interrupt(self, error: BaseException) -> None:
        """Has the workers save what they have finished, and `wait` raise the error. A signal handler may call it."""
        self._interruption = error
        self._pool.stop()

    def close(self) -> None:
        """Returns once the workers have saved what they have finished, and have ended."""
        self._pool.close()
        self._show_progress()

    def _show_progress(self) -> None:
        ended = {work for work in self._unshown if work.progress.over}
        for work in self._unshown:
            if work.has_begun and (work in ended or not work.progress.over):
                self._show(work.progress)
        self._unshown = [work for work in self._unshown if work not in ended]
