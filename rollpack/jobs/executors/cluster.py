"""Hands a job to the cluster that its recipe names, and follows it there."""

import importlib
import logging
import time
from pathlib import Path
from typing import cast

from rollpack.dataset.storage.scanner import Scrutiny
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import CollectionError, abridged, require
from rollpack.jobs.executors.base import Executor, NodeWork, Submission
from rollpack.jobs.job import Job
from rollpack.recipes.loaded_source import PolicyAccess
from rollpack.run.ids import Part
from rollpack.run.progress import Progress, ShowProgress

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_SCAN_SECONDS = 10


def prepare(job: Job, access: PolicyAccess) -> StoredDataset:
    """Checks that the cluster can be used, and then readies the folder."""
    require(access.policy_object is None, "A cluster cannot be sent an object. Use py:MODULE:FACTORY")
    _executor(job).check(job.recipe, job.folder)
    settings = job.recipe.cluster
    if settings and settings.gpus and job.recipe.run.device == "cpu":
        log.warning("GPUs are requested, but run.device is cpu. Pass --device cuda to use them.")
    return job.prepare_for_nodes()


def submit(job: Job, access: PolicyAccess) -> Submission:
    settings = job.recipe.cluster
    assert settings is not None, "a local job is never submitted"
    parts = [Part(number, settings.jobs) for number in range(settings.jobs)]
    work = [NodeWork(job.recipe, job.folder, part, settings.cpus, access.trust, str(Path.cwd())) for part in parts]
    return _executor(job).submit(job.recipe, work)


def wait_for(job: Job, submission: Submission, show: ShowProgress) -> StoredDataset:
    """The progress that it shows is what has reached the shards."""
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
