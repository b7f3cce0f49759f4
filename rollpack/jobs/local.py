"""This machine's workers and GPUs, as the jobs of one command share them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

from rollpack.common.signals import handling_stop_signals
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import Stopped
from rollpack.jobs.job import Job
from rollpack.recipes.schema import Recipe
from rollpack.run.gpus import Gpus, code_for_the_gpu
from rollpack.run.ids import WHOLE, Part
from rollpack.run.progress import ShowProgress
from rollpack.run.runner import Runner


def sharing_key(recipe: Recipe) -> tuple[int | None, object]:
    """What must be the same for neighbours in a suite to run side by side."""
    return recipe.run.workers, code_for_the_gpu(recipe)


def run_alone(job: Job, show: ShowProgress, part: Part = WHOLE, cores: int | None = None) -> StoredDataset:
    """Runs one job. `cores` is what a scheduler has granted, where this process cannot see that for itself."""
    with LocalJobs(job.recipe.run.workers or cores, show) as local:
        local.add(job)
        job.prepare(local.gpus, part)
        job.start(local.runner)
        return job.finish(local.runner)


class LocalJobs:
    """A runner, the GPUs, and the jobs that are open. However it ends, those jobs keep their finished episodes."""

    def __init__(self, workers: int | None, show: ShowProgress, later: Sequence[Recipe] = ()) -> None:
        """`later` has the recipes that will follow the first job."""
        self.runner = Runner(workers, show)
        self.gpus = Gpus(most=self.runner.workers)
        self._expect(later)
        self._jobs: list[Job] = []
        self._signal_handling: ExitStack | None = None  # It begins with the first job.
        self._stopped: Stopped | None = None
        self._is_ending = False

    def add(self, job: Job) -> None:
        self._jobs.append(job)
        if self._signal_handling is None:
            self._signal_handling = ExitStack()
            self._signal_handling.enter_context(handling_stop_signals(self._on_signal))

    def wait_for_jobs(self, later: Sequence[Recipe]) -> Iterator[Job]:
        """Yields jobs as workers leave them, until it is time to prepare the next of `later`, or all have ended."""
        self._expect(later)
        while True:
            self._jobs = [job for job in self._jobs if not job.is_closed]
            self.runner.wait(until=lambda: self._ended_job() or self._can_go_on(later))
            job = self._ended_job()
            if job is None:
                return
            yield job

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_ending = True
        # Workers save their episodes first. Each job that is cut short then writes them into its manifest.
        with self._signal_handling or ExitStack(), closing(self.gpus), ExitStack() as jobs:
            for job in self._jobs:
                jobs.callback(job.close)
            self.runner.close()
        if self._stopped:
            raise self._stopped

    def _expect(self, later: Sequence[Recipe]) -> None:
        self.runner.expect(sum(len(recipe.sources) for recipe in later))

    def _ended_job(self) -> Job | None:
        return next((job for job in self._jobs if job.has_ended), None)

    def _can_go_on(self, later: Sequence[Recipe]) -> bool:
        # One task is kept ready, so that a free worker need not wait. A single worker means a single core, though.
        should_prepare_ahead = self.runner.workers > 1 and not self.runner.has_work_in_store
        return not self._jobs or (bool(later) and should_prepare_ahead)

    def _on_signal(self, number: int, _frame: Any) -> None:
        """Stops the workers. Only the first signal interrupts the main thread, so that nothing disturbs the saving."""
        is_first = self._stopped is None
        self._stopped = self._stopped or Stopped(number, is_resumable=True)
        self.runner.interrupt(self._stopped)
        if is_first and not self._is_ending:
            raise self._stopped
