"""`rollpack collect`, from its recipes to finished folders."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rollpack.common import versions
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import DigestMismatchError, RollpackError, abridged, one_line
from rollpack.jobs.executors import cluster
from rollpack.jobs.folder import require_fit_for_suite
from rollpack.jobs.job import Job
from rollpack.jobs.local import LocalJobs, what_tasks_share
from rollpack.recipes.request import CollectRequest
from rollpack.recipes.resolve import ResolvedRecipe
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
        with LocalJobs(workers, show, later=queue[1:]) as local:
            for result in neighbours:
                recipe = queue.pop(0)
                with noting_failure(result, request.is_suite):
                    # The recipe is resolved into a plan for each source.
                    job = Job.for_recipe(recipe, result.folder, local.gpus.access_for(recipe, request.access))
                    local.add(job)
                    result_of[job] = result
                    make_task_folders(results if request.is_suite else [])
                    # The folder is checked and claimed, and the runner gets the plans with their missing ids.
                    job.prepare(local.gpus, part or WHOLE)
                    job.start(local.runner)
                # In a suite, the next task is prepared while workers are still at this one.
                for job in local.ended_jobs(later=queue):
                    ended = result_of.pop(job)
                    with noting_failure(ended, request.is_suite):
                        ended.dataset, ended.work_done = job.finish(local.runner), job.work_done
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


def require_expected_digest(resolved: ResolvedRecipe, dataset: StoredDataset, folder: Path) -> None:
    """Holds a finished dataset to its recipe's `expected_digest`."""
    expected = resolved.recipe.expected_digest
    if expected is None or not dataset.complete or dataset.digest == expected:
        return
    lines = [
        f"The digest is not the one that the recipe expects. The data is kept in {folder}.",
        f"  expected  {expected}",
        f"  found     {dataset.digest}",
        "Any of these may differ from where the expected digest was made. That dataset's manifest.json lists its own.",
        *(f"  - {suspect}" for suspect in _suspects(resolved, dataset)),
    ]
    raise DigestMismatchError("\n".join(lines))


def _suspects(resolved: ResolvedRecipe, dataset: StoredDataset) -> list[str]:
    suspects = []
    if dataset.not_reproducible:
        suspects.append(f"Every run, as the dataset is not reproducible. {dataset.not_reproducible}")
    suspects.append("The recipe, if it has been edited since.")
    for name, source in resolved.recipe.sources.items():
        if source.checkpoint_sha256:
            weights = source.checkpoint_file or source.policy
            suspects.append(f"The policy of source {name}: here {weights}, with the hash {source.checkpoint_sha256}.")
    if not all(plan.is_known_to_repeat for plan in resolved.plans.values()):
        suspects.append("The code of the environment or the policy.")
    ordinary = [name for name, source in resolved.recipe.sources.items() if not source.portable]
    if ordinary:
        suspects.append(f"How the processor rounds, as `portable` is not set for source {abridged(ordinary)}.")
    # These are the versions that made the shards, which on a cluster are not this machine's.
    immaterial = {"rollpack", *frozenset.intersection(*(plan.indifferent_to for plan in resolved.plans.values()))}
    for key in dict.fromkeys(key for made_with in dataset.versions for key in made_with if key not in immaterial):
        values = dict.fromkeys(made_with[key] for made_with in dataset.versions if key in made_with)
        suspects.append(f"{versions.DESCRIPTIONS.get(key, key)}: here {' and '.join(values)}.")
    return suspects
