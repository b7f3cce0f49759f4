"""`rollpack collect`, from its recipes to finished folders."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import RollpackError, one_line
from rollpack.jobs.digest_check import require_expected_digest
from rollpack.jobs.executors import cluster
from rollpack.jobs.folder import require_fit_for_suite
from rollpack.jobs.job import Job
from rollpack.jobs.node import Node, what_tasks_share
from rollpack.recipes.request import CollectRequest
from rollpack.run.ids import WHOLE, Part
from rollpack.run.progress import Progress, ShowProgress

log = logging.getLogger(__name__)


@dataclass
class TaskResult:
    """What has come of one task: a single dataset, or one of a suite."""

    name: str
    expected_return: float | None
    folder: Path
    dataset: StoredDataset | None = None
    work_done: list[Progress] = field(default_factory=list)  # It covers this machine alone.
    error: RollpackError | None = None
    expected_digest: str | None = None


def collect(request: CollectRequest, output: Path, show: ShowProgress, part: Part | None = None) -> list[TaskResult]:
    """Brings each task's folder up to its budget. A single dataset's failure is raised, and a suite's is noted."""
    recipes = request.recipes
    if request.is_suite:
        require_fit_for_suite(output, recipes)
    results = [
        TaskResult(name, recipe.expected_return, output / name, expected_digest=recipe.expected_digest)
        for name, recipe in recipes.items()
    ]
    on_a_cluster = [result for result in results if recipes[result.name].cluster and part is None]
    here = [result for result in results if not recipes[result.name].cluster or part is not None]
    wait_for_the_cluster = _submit(on_a_cluster, request, results, show)

    for (workers, _), group in itertools.groupby(here, lambda result: what_tasks_share(recipes[result.name])):
        neighbours = list(group)
        queue = [recipes[result.name] for result in neighbours]
        result_of: dict[Job, TaskResult] = {}
        with Node(workers, show, later=queue[1:]) as node:
            for result in neighbours:
                recipe = queue.pop(0)
                with noting_failure(result, request.is_suite):
                    # The recipe is resolved into a plan for each source.
                    job = Job.for_recipe(recipe, result.folder, node.gpus.access_for(recipe, request.access))
                    node.add(job)
                    result_of[job] = result
                    make_task_folders(results if request.is_suite else [])
                    # The folder is checked and claimed, and the runner gets the plans with their missing ids.
                    job.prepare(node.gpus, part or WHOLE)
                    job.start(node.runner)
                # In a suite, the next task is prepared while workers are still at this one.
                for job in node.ended_jobs(later=queue):
                    ended = result_of.pop(job)
                    with noting_failure(ended, request.is_suite):
                        ended.dataset, ended.work_done = job.finish(node.runner), job.work_done
                        require_expected_digest(job.resolved, ended.dataset, ended.folder)

    wait_for_the_cluster()
    return results


def _submit(
    tasks: list[TaskResult], request: CollectRequest, all_tasks: list[TaskResult], show: ShowProgress
) -> Callable[[], None]:
    """Submits all of these tasks, so that a cluster can run them side by side. Returns a function that waits."""
    submitted = []
    for result in tasks:
        with noting_failure(result, request.is_suite):
            job = Job.for_recipe(request.recipes[result.name], result.folder, request.access)
            make_task_folders(all_tasks if request.is_suite else [])
            result.dataset = job.already_finished() or cluster.prepare(job, request.access)
            submission = None if result.dataset.complete else cluster.submit(job, request.access)
            if submission and submission.wants_waiting:
                submitted.append((result, job, submission))
            require_expected_digest(job.resolved, result.dataset, result.folder)

    def wait() -> None:
        for result, job, submission in submitted:
            with noting_failure(result, request.is_suite):
                result.dataset = cluster.wait_for(job, submission, show)
                cluster.require_complete(result.dataset, submission, result.folder)
                result.dataset = job.update_manifest()
                require_expected_digest(job.resolved, result.dataset, result.folder)

    return wait


def make_task_folders(results: list[TaskResult]) -> None:
    """Makes an empty folder for each task, so that one which fails or is never reached shows as missing."""
    for result in results:
        with suppress(OSError):
            result.folder.mkdir(parents=True)


@contextmanager
def noting_failure(result: TaskResult, carry_on: bool) -> Iterator[None]:
    """With `carry_on`, puts an error into the result, so that it stops no other task."""
    try:
        yield
    except Exception as error:
        if not carry_on:
            raise
        result.error = error if isinstance(error, RollpackError) else RollpackError(one_line(error))
        log.error("%s: %s", result.name, result.error)
