"""`rollpack collect`, from its recipes to finished folders."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rollpack.common import versions
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import DigestMismatchError, RollpackError, abridged, one_line
from rollpack.jobs.executors import cluster
from rollpack.jobs.folder import require_fit_for_suite
from rollpack.jobs.job import Job
from rollpack.jobs.local import LocalJobs, sharing_key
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
    results = _empty_results(request, output)
    on_a_cluster = [name for name, recipe in request.recipes.items() if recipe.cluster and part is None]
    submitted = _submit(on_a_cluster, request, results, show)

    for names in _side_by_side([name for name in results if name not in on_a_cluster], request):
        recipes = [request.recipes[name] for name in names]
        result_of: dict[Job, TaskResult] = {}
        with LocalJobs(recipes[0].run.workers, show, later=recipes[1:]) as local:
            for position, (name, recipe) in enumerate(zip(names, recipes, strict=True)):
                with noting_failure(results[name], request.is_suite):
                    # 1. The recipe becomes a plan for each source.
                    access = local.gpus.access_for(recipe, request.access)
                    job = Job.for_recipe(recipe, results[name].folder, access, show)
                    local.add(job)
                    result_of[job] = results[name]
                    make_task_folders(results.values() if request.is_suite else ())
                    # 2. The folder is checked and claimed.
                    job.prepare(local.gpus, part or WHOLE)
                    # 3. The runner gets each plan, with its missing ids.
                    job.start(local.runner)
                # 4. The folder is finished. In a suite, that may come after the next task has started.
                for ended in local.wait_for_jobs(later=recipes[position + 1 :]):
                    result = result_of.pop(ended)
                    with noting_failure(result, request.is_suite):
                        result.dataset, result.work_done = ended.finish(local.runner), ended.work_done
                        require_expected_digest(ended.resolved, result.dataset, result.folder)

    for result, job, submission in submitted:
        with noting_failure(result, request.is_suite):
            _follow(result, job, submission, show)
    return list(results.values())


def _empty_results(request: CollectRequest, output: Path) -> dict[str, TaskResult]:
    if request.is_suite:
        require_fit_for_suite(output, request.recipes)
    return {
        name: TaskResult(name, recipe.expected_return, output / name, expected_digest=recipe.expected_digest)
        for name, recipe in request.recipes.items()
    }


def _side_by_side(names: list[str], request: CollectRequest) -> list[list[str]]:
    """The tasks, in groups of neighbours that can share their workers and GPUs."""
    return [list(group) for _, group in itertools.groupby(names, lambda name: sharing_key(request.recipes[name]))]


def _submit(
    names: list[str], request: CollectRequest, results: dict[str, TaskResult], show: ShowProgress
) -> list[tuple[TaskResult, Job, cluster.Submission]]:
    """Submits all of these tasks, so that a cluster can run them side by side. Gives those that are to be followed."""
    submitted = []
    for name in names:
        result = results[name]
        with noting_failure(result, request.is_suite):
            job = Job.for_recipe(request.recipes[name], result.folder, request.access, show)
            make_task_folders(results.values() if request.is_suite else ())
            result.dataset = job.already_finished() or cluster.prepare(job, request.access)
            submission = None if result.dataset.complete else cluster.submit(job, request.access)
            if submission and submission.wants_waiting:
                submitted.append((result, job, submission))
            require_expected_digest(job.resolved, result.dataset, result.folder)
    return submitted


def _follow(result: TaskResult, job: Job, submission: cluster.Submission, show: ShowProgress) -> None:
    result.dataset = cluster.wait_for(job, submission, show)
    if not result.dataset.complete:
        job.holdings().require_attempts_to_suffice(result.dataset, result.folder)
    cluster.require_complete(result.dataset, submission, result.folder)
    result.dataset = job.update_manifest()
    require_expected_digest(job.resolved, result.dataset, result.folder)


def make_task_folders(results: Iterable[TaskResult]) -> None:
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
    for name, source in resolved.recipe.all_policies.items():
        if source.checkpoint_sha256:
            weights = source.checkpoint_file or source.policy
            suspects.append(f"The policy of source {name}: here {weights}, with the hash {source.checkpoint_sha256}.")
    if not all(plan.is_known_to_repeat for plan in resolved.plans.values()):
        suspects.append("The code of the environment or the policy.")
    ordinary = [name for name, source in resolved.recipe.all_policies.items() if not source.portable]
    if ordinary:
        suspects.append(f"How the processor rounds, as `portable` is not set for source {abridged(ordinary)}.")
    # These are the versions that made the shards, which on a cluster are not this machine's.
    immaterial = {"rollpack", *frozenset.intersection(*(plan.indifferent_to for plan in resolved.plans.values()))}
    for key in dict.fromkeys(key for made_with in dataset.versions for key in made_with if key not in immaterial):
        values = dict.fromkeys(made_with[key] for made_with in dataset.versions if key in made_with)
        suspects.append(f"{versions.DESCRIPTIONS.get(key, key)}: here {' and '.join(values)}.")
    return suspects
