"""Runs a job for each task of a request, here or on a cluster. In a suite, one failure stops no other task."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import RollpackError, one_line
from rollpack.jobs.digest_check import require_expected_digest
from rollpack.jobs.executors import cluster
from rollpack.jobs.executors.base import Submission
from rollpack.jobs.folder import require_fit_for_suite
from rollpack.jobs.job import Job
from rollpack.jobs.parts import WHOLE, Part
from rollpack.jobs.progress import Progress, ShowProgress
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
    for result in results:
        with noting_failure(result, request.is_suite):
            job = Job.for_recipe(request.recipes[result.name], result.folder, request.access)
            if request.is_suite:
                make_task_folders(results)
            if job.recipe.cluster is None or part:
                result.dataset = job.run(show, part or WHOLE)
                result.work_done = job.work_done
            else:
                result.dataset = job.already_finished() or cluster.prepare(job, request.access)
                submission = None if result.dataset.complete else cluster.submit(job, request.access)
                if submission and submission.wants_waiting:
                    submitted.append((result, job, submission))
            require_expected_digest(job.resolved, result.dataset, result.folder)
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
