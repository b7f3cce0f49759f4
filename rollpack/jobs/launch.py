"""Runs the datasets of a recipe or a suite, here or on a cluster. In a suite, one failure stops no other task."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from rollpack.dataset.inventory import Depth
from rollpack.dataset.manifest import Catalog
from rollpack.errors import CollectionError, RollpackError, abridged, one_line, require
from rollpack.jobs.compose import Composition
from rollpack.jobs.executors import Submission, executor, part_orders
from rollpack.jobs.folder import check_for_suite
from rollpack.jobs.planner import WHOLE, Part
from rollpack.jobs.pool import Status
from rollpack.jobs.recipe import Recipe
from rollpack.jobs.replay import warn_if_unrepeatable
from rollpack.jobs.run import Run, Show
from rollpack.jobs.sources import Access

log = logging.getLogger(__name__)

_POLL_SECONDS, _SURVEY_SECONDS = 0.5, 10


@dataclass
class TaskResult:
    name: str
    recipe: Recipe
    folder: Path
    catalog: Catalog | None = None
    runs: list[Status] = field(default_factory=list)  # on this machine
    error: RollpackError | None = None


def launch(composition: Composition, output: Path, show: Show, part: Part | None = None) -> list[TaskResult]:
    """Raises for a single dataset. For a suite, each result has its own error."""
    if composition.is_suite:
        check_for_suite(output, composition.recipes)
    results = [TaskResult(name, recipe, output / name) for name, recipe in composition.recipes.items()]
    waiting: list[tuple[TaskResult, Run, Submission]] = []
    for result in results:
        with _noting_failure(result, composition.is_suite):
            run = Run.of(result.recipe, result.folder, composition.access)
            if composition.is_suite:  # so that a task which fails, or is never reached, shows as missing
                for each in results:
                    with suppress(OSError):
                        each.folder.mkdir(parents=True)
            if result.recipe.run.executor == "local" or part:
                done = run.collect(show, part or WHOLE)
                result.catalog, result.runs = done.catalog, done.runs
                if done.runs and done.catalog.complete:
                    warn_if_unrepeatable(run.job, done.catalog)
            elif (submission := _submit(run, result, composition.access)) and (
                result.recipe.run.executor != "slurm" or result.recipe.slurm.wait
            ):
                waiting.append((result, run, submission))
    for result, run, submission in waiting:
        with _noting_failure(result, composition.is_suite):
            _follow(run, submission, show)
            result.catalog = run.survey(Depth.TABLES)
            if not result.catalog.complete:
                failures = submission.failures() or ["shards were lost or damaged"]
                raise CollectionError(
                    f"{result.folder} is unfinished: {abridged(failures, 2)}. Run the same command to go on."
                )
            result.catalog = run.publish()
    return results


@contextmanager
def _noting_failure(result: TaskResult, carry_on: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not carry_on:
            raise
        result.error = error if isinstance(error, RollpackError) else RollpackError(one_line(error))
        log.error("%s: %s", result.name, result.error)


def _submit(run: Run, result: TaskResult, access: Access) -> Submission | None:
    result.catalog = run.finished()
    if result.catalog:
        return None
    recipe = run.job.recipe
    require(access.supplied is None, "A cluster cannot be sent an object. Use py:MODULE:FACTORY")
    cluster = executor(recipe.run.executor)
    cluster.check(recipe)
    if getattr(recipe, recipe.run.executor).gpus and recipe.run.device == "cpu":
        log.warning("GPUs are requested, but run.device is cpu. Pass --device cuda to use them.")
    result.catalog = run.prepare()
    return None if result.catalog.complete else cluster.submit(recipe, part_orders(recipe, run.folder, access.trust))


def _follow(run: Run, submission: Submission, show: Show) -> None:
    """Progress is what has reached the shards."""
    status, survey_at, before = Status(str(run.job.recipe.env.id)), 0.0, None
    while not status.over:
        status.over = submission.done()
        if status.over or time.monotonic() >= survey_at:
            episodes = run.survey(Depth.TABLES).episodes
            status.episodes, status.steps = len(episodes), int(episodes["length"].sum())
            before = status.steps if before is None else before
            status.simulated_steps = status.steps - before
            status.new_episodes, status.new_return_sum = len(episodes), float(episodes["return"].sum())
            survey_at = time.monotonic() + _SURVEY_SECONDS
        show(status)
        time.sleep(0 if status.over else _POLL_SECONDS)
