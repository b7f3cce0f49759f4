"""Runs the tasks of one command on this machine. They share one pool of workers, and one process for each GPU.

The main thread prepares, checks and finishes one task at a time, while the workers go on with the others.
"""

import itertools
import queue
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, Generic, NamedTuple, TypeVar

from rollpack.common.signals import handling_stop_signals
from rollpack.errors import Stopped
from rollpack.jobs import machine
from rollpack.jobs.gpus import Gpus, code_for_the_gpu
from rollpack.jobs.progress import Progress, ShowProgress
from rollpack.jobs.workers.pool import Pool
from rollpack.jobs.workers.source_work import Batch
from rollpack.recipes.schema import Recipe

_TICK_SECONDS = 0.1

Result = TypeVar("Result")


class NodeTask(NamedTuple, Generic[Result]):
    recipe: Recipe
    # It does all of the task. It yields whatever needs workers, and is resumed once they have left that.
    batches: Callable[[Gpus], Generator[Batch, None, Result]]


def run_tasks(tasks: Sequence[NodeTask[Result]], show: ShowProgress, cores: int | None = None) -> list[Result]:
    """Gives what each task returns. An exception from one of them stops the others, which keep their episodes."""
    results: list[Result] = []
    for (workers, _), neighbours in itertools.groupby(tasks, lambda task: what_tasks_share(task.recipe)):
        results += _Node(list(neighbours), workers or cores or machine.usable_cores(), show).run()
    return results


def what_tasks_share(recipe: Recipe) -> tuple[int | None, object]:
    """Neighbours in a suite run side by side if this is the same for them."""
    return recipe.run.workers, code_for_the_gpu(recipe)


class _Node(Generic[Result]):
    def __init__(self, tasks: list[NodeTask[Result]], workers: int, show: ShowProgress) -> None:
        self._waiting = deque(enumerate(tasks))
        self._workers = workers
        self._show = show
        self._gpus = Gpus(most=workers)
        self._pool: Pool | None = None  # It starts with the first batch.
        self._signal_handling = ExitStack()
        self._open_tasks: dict[int, Generator[Batch, None, Result]] = {}  # These go by their place among the tasks.
        self._task_of: dict[Batch, int] = {}
        self._results: dict[int, Result] = {}
        self._unshown: set[Progress] = set()  # The end of these has yet to be shown.
        self._stopped: Stopped | None = None
        self._is_ending = False

    def run(self) -> list[Result]:
        with self._signal_handling, closing(self._gpus):
            try:
                while (self._waiting or self._open_tasks) and not self._stopped:
                    self._take_next_turn()
            finally:
                self._end()
        if self._stopped:
            raise self._stopped
        return [self._results[number] for number in sorted(self._results)]

    def _take_next_turn(self) -> None:
        pool = self._pool
        if pool is None or not self._open_tasks or (self._waiting and self._should_prepare_ahead(pool)):
            self._begin_next_task()
        else:
            self._show_progress()
            with suppress(queue.Empty):
                self._take_back(pool.finished.get(timeout=_TICK_SECONDS))

    def _should_prepare_ahead(self, pool: Pool) -> bool:
        """One task is kept ready, so that a free worker need not wait. A single worker means a single core, though."""
        return self._workers > 1 and pool.finished.empty() and not pool.has_work_in_store

    def _begin_next_task(self) -> None:
        number, task = self._waiting.popleft()
        self._open_tasks[number] = task.batches(self._gpus)
        self._resume(number)

    def _take_back(self, batch: Batch | BaseException) -> None:
        if isinstance(batch, BaseException):
            raise batch
        # After a signal, the batch may be unfinished without having failed.
        if not self._stopped:
            self._show_progress()
            self._resume(self._task_of.pop(batch))

    def _resume(self, number: int) -> None:
        try:
            batch = next(self._open_tasks[number])
        except StopIteration as end:
            self._results[number] = end.value
            del self._open_tasks[number]
            self._tell_pool_what_is_to_come()
            return
        if self._pool is None:
            self._pool = Pool(self._workers)
            self._signal_handling.enter_context(handling_stop_signals(self._on_signal))
            self._tell_pool_what_is_to_come()
        self._task_of[batch] = number
        self._unshown |= {work.progress for work in batch.works}
        self._pool.submit(batch)
        self._tell_pool_what_is_to_come()

    def _tell_pool_what_is_to_come(self) -> None:
        if self._pool:
            self._pool.expect(sum(len(task.recipe.sources) for _, task in self._waiting))

    def _show_progress(self) -> None:
        for batch in self._task_of:
            for work in batch.works:
                if work.has_begun and work.progress in self._unshown:
                    if work.progress.over:
                        self._unshown.remove(work.progress)
                    self._show(work.progress)

    def _on_signal(self, number: int, _frame: Any) -> None:
        """Only the first signal interrupts the main thread, so that nothing disturbs the saving of episodes."""
        is_first = self._stopped is None
        self._stopped = self._stopped or Stopped(number, is_resumable=True)
        if self._pool:
            self._pool.stop()
        if is_first and not self._is_ending:
            raise self._stopped

    def _end(self) -> None:
        """Workers seal their episodes first. Each task that is cut short then writes them into its manifest."""
        self._is_ending = True
        with ExitStack() as open_tasks:
            for batches in self._open_tasks.values():
                open_tasks.callback(batches.close)
            if self._pool:
                self._pool.close()
                self._show_progress()
