"""Runs a job for each task of a request, here or on a cluster. In a suite, one failure stops no other task."""

import logging
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import RollpackError, one_line
from rollpack.jobs.digest_check import require_expected_digest
from rollpack.jobs.executors import cluster
from rollpack.jobs.executors.cluster import Submission
from rollpack.jobs.folder import require_fit_for_suite
from rollpack.jobs.gpus import Gpus
from rollpack.jobs.job import Job
from rollpack.jobs.node import NodeTask, run_tasks
from rollpack.jobs.parts import WHOLE, Part
from rollpack.jobs.progress import Progress, ShowProgress
from rollpack.jobs.workers.source_work import Batch
from rollpack.recipes.request import CollectRequest

log = logging.getLogger(__name__)


@dataclass
class TaskResult:
    name: str
    expected_return: float | None
    folder: Path
    dataset: StoredDataset | None = None
    work_done: list[Progress] = field(default_factory=list)  # It covers this machine alone.
    error: RollpackError | None = None
    expected_digest: str | None = None


def launch(request: CollectRequest, output: Path, show: ShowProgress, part: Part | None = None) -> list[TaskResult]:
    """For a single dataset, a failure is raised. For a suite, it is put in the task's result."""
    if request.is_suite:
        require_fit_for_suite(output, request.recipes)
    results = [
        TaskResult(name, recipe.expected_return, output / name, expected_digest=recipe.expected_digest)
        for name, recipe in request.recipes.items()
    ]
    # Every task is submitted before any is waited for, so that a cluster can run them side by side.
    submitted: list[tuple[TaskResult, Job, Submission]] = []

    def batches_of(result: TaskResult, gpus: Gpus) -> Generator[Batch, None, None]:
        recipe = request.recipes[result.name]
        runs_here = recipe.cluster is None or part is not None
        with noting_failure(result, request.is_suite):
            access = gpus.access_for(recipe, request.access) if runs_here else request.access
            job = Job.for_recipe(recipe, result.folder, access)
            if request.is_suite:
                make_task_folders(results)
            if runs_here:
                result.dataset = yield from job.batches(gpus, part or WHOLE)
                result.work_done = job.work_done
            else:
                result.dataset = job.already_finished() or cluster.prepare(job, request.access)
                submission = None if result.dataset.complete else cluster.submit(job, request.access)
                if submission and submission.wants_waiting:
                    submitted.append((result, job, submission))
            require_expected_digest(job.resolved, result.dataset, result.folder)

    run_tasks([NodeTask(request.recipes[result.name], partial(batches_of, result)) for result in results], show)
    for result, job, submission in submitted:
        with noting_failure(result, request.is_suite):
            result.dataset = cluster.wait_for(job, submission, show)
            cluster.require_complete(result.dataset, submission, result.folder)
            result.dataset = job.update_manifest()
            require_expected_digest(job.resolved, result.dataset, result.folder)
    return results


def make_task_folders(results: list[TaskResult]) -> None:
    """With an empty folder, a task that fails or is never reached shows as missing in `info` and `verify`."""
    for result in results:
        with suppress(OSError):
            result.folder.mkdir(parents=True)


@contextmanager
def noting_failure(result: TaskResult, carry_on: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not carry_on:
            raise
        result.error = error if isinstance(error, RollpackError) else RollpackError(one_line(error))
        log.error("%s: %s", result.name, result.error)
