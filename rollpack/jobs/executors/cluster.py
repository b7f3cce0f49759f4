"""Hands a job to the cluster that its recipe names, runs its parts on the nodes, and waits for them."""

import importlib
import logging
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, cast

from rollpack.dataset.storage.scanner import Scrutiny
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import CollectionError, abridged, require
from rollpack.jobs.job import Job
from rollpack.jobs.local import run_alone
from rollpack.recipes.policy_files import PolicyAccess
from rollpack.recipes.schema import Recipe
from rollpack.run.ids import Part
from rollpack.run.progress import Progress, ProgressDisplay, ShowProgress

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_SCAN_SECONDS = 10


@dataclass(frozen=True)
class NodeWork:
    """One part of a dataset, as it is pickled and sent to a node."""

    recipe: Recipe  # Its checkpoints are pinned, so that every node uses the weights that are kept in the folder.
    folder: Path
    part: Part
    cores: int
    trust: bool
    module_folder: str  # `--import` looked for modules here.


def run_on_node(work: NodeWork) -> None:
    """Collects one part, as `--part` would. Every executor calls this on its nodes."""
    sys.path.append(work.module_folder)
    job = Job.for_recipe(work.recipe, work.folder, PolicyAccess(trust=work.trust))
    run_alone(job, ProgressDisplay(), work.part, work.cores)


class Submission(Protocol):
    """The jobs of one dataset, on their way through a cluster."""

    wants_waiting: bool  # If false, the command ends once they are submitted.

    def done(self) -> bool: ...

    def failures(self) -> list[str]:
        """A line for each job that failed. It is asked for only once they are done."""


class Executor(Protocol):
    """What a kind of cluster must supply. Each is a module of this package, with the name that `run.executor` has."""

    def check(self, recipe: Recipe, folder: Path) -> None:
        """Raises InputError where the cluster cannot be used. It is called before anything is written."""

    def submit(self, recipe: Recipe, work: list[NodeWork]) -> Submission:
        """Starts a job for each part. Where the cluster already has jobs for this work, it may give those."""


def prepare(job: Job, access: PolicyAccess) -> StoredDataset:
    """Checks that the cluster can be used, and then readies the folder."""
    require(access.policy_object is None, "A cluster cannot be sent an object. Use py:MODULE:FACTORY")
    env_is_an_object = str(job.recipe.env.id).startswith("object:")
    require(not env_is_an_object, "A cluster cannot be sent a function as `env`. Use py:FILE.py:NAME")
    _executor(job).check(job.recipe, job.folder)
    settings = job.recipe.cluster
    if settings and settings.gpus and job.recipe.run.device == "cpu":
        log.warning("GPUs are requested, but run.device is cpu. Pass --device cuda to use them.")
    return job.prepare_for_nodes()


def submit(job: Job, access: PolicyAccess) -> Submission:
    """Splits the dataset into parts, and hands them to the cluster."""
    settings = job.recipe.cluster
    assert settings is not None, "a local job is never submitted"
    parts = [Part(number, settings.jobs) for number in range(settings.jobs)]
    work = [NodeWork(job.recipe, job.folder, part, settings.cpus, access.trust, str(Path.cwd())) for part in parts]
    return _executor(job).submit(job.recipe, work)


def wait_for(job: Job, submission: Submission, show: ShowProgress) -> StoredDataset:
    """Waits until the jobs have ended, and meanwhile shows what has reached the shards."""
    progress = Progress(str(job.recipe.env.id))
    dataset = job.scan(Scrutiny.TABLES)
    steps_at_first = dataset.totals().steps
    scanned_at = time.monotonic()
    while True:
        progress.over = submission.done()
        if progress.over or time.monotonic() - scanned_at >= _SCAN_SECONDS:
            dataset = job.scan(Scrutiny.TABLES)
            scanned_at = time.monotonic()
        progress.episodes = progress.new_episodes = len(dataset.episodes)
        progress.steps = int(dataset.episodes["length"].sum())
        progress.simulated_steps = progress.steps - steps_at_first
        progress.new_return_sum = float(dataset.episodes["return"].sum())
        show(progress)
        if progress.over:
            return dataset
        time.sleep(_POLL_SECONDS)


def require_complete(dataset: StoredDataset, submission: Submission, folder: Path) -> None:
    if not dataset.complete:
        failures = submission.failures() or ["shards were lost or damaged"]
        raise CollectionError(f"{folder} is unfinished: {abridged(failures, 2)}. Run the same command to go on.")


def _executor(job: Job) -> Executor:
    return cast(Executor, importlib.import_module(f"rollpack.jobs.executors.{job.recipe.run.executor}"))
