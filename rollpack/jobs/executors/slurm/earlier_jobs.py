"""Finds the jobs that an earlier command has submitted for a dataset, so that no more are submitted.

Slurm's queue is the only record of them. A job is known by its script, which lies in the dataset's logs. Unlike a
stored job id, that cannot go stale or come to mean another job.
"""

import logging
import os
import pickle
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollpack.common import announcements
from rollpack.errors import InputError, abridged
from rollpack.jobs.executors.slurm import squeue
from rollpack.jobs.executors.slurm.array import SlurmArray, files_of_job
from rollpack.recipes.schema import Recipe

log = logging.getLogger(__name__)

# A job whose node has stopped answering can take much longer to end, and is then not waited for.
_ENDING_SECONDS = 60


@contextmanager
def turn_to_submit(logs: Path, recipe: Recipe) -> Iterator[None]:
    """Lets one command at a time look for jobs and submit them. It needs no file locks."""
    logs.mkdir(exist_ok=True)
    announcements.remove_those_of_killed_runs(logs)
    while True:
        with announcements.announced(logs, recipe.identity_hash()) as own_announcement:
            if not announcements.identities_at_work(logs, apart_from=own_announcement):
                yield
                return
        # Two commands that see each other both step back. Chance decides which returns first.
        time.sleep(random.SystemRandom().uniform(0.1, 1))


def array_to_follow(recipe: Recipe, logs: Path) -> SlurmArray | None:
    """Raises InputError if live jobs are working on another recipe or budget, since each would undo the other's."""
    for job in _live_jobs(logs):
        submitted = _submitted_recipe(job, logs)
        if submitted is None:
            continue
        differences = submitted.identity_differences(recipe, "there", "here") or _budget_differences(submitted, recipe)
        if differences:
            raise InputError(
                f"Slurm job {job.array_id} is still collecting {logs.parent}, and these differ: "
                f"{abridged(differences, 6)}. Wait for it, or run `scancel {job.array_id}`, and then run this again."
            )
        return SlurmArray(job.array_id, logs, submitted, recipe.slurm.wait)
    return None


def _live_jobs(logs: Path) -> list[squeue.QueuedJob]:
    """A job that is ending may have been cancelled or requeued, which squeue shows alike. So this waits to see."""
    if not logs.is_dir():
        return []
    for seconds_waited in range(_ENDING_SECONDS):
        jobs = [job for job in squeue.own_jobs() if _lies_in(job.script, logs)]
        live = [job for job in jobs if not _is_ending(job, logs)]
        if live or not jobs:
            return live
        if seconds_waited == 3:
            log.warning("Waiting for Slurm job %s to end.", jobs[0].array_id)
        time.sleep(1)
    return []


def _lies_in(script: Path, logs: Path) -> bool:
    """A link may give the folder another path. If it has been deleted and made again, the script is gone."""
    return script.is_absolute() and os.path.exists(script) and script.parent.samefile(logs)


def _is_ending(job: squeue.QueuedJob, logs: Path) -> bool:
    has_result = files_of_job(job.id, logs).result_pickle.exists()
    return job.state == "COMPLETING" or (job.state == "RUNNING" and has_result)


def _submitted_recipe(job: squeue.QueuedJob, logs: Path) -> Recipe | None:
    """None if the command was killed before it wrote the job's input, so that the job can only fail."""
    try:
        content = files_of_job(job.id, logs).submitted_pickle.read_bytes()
    except FileNotFoundError:
        return None
    # This user's own job loads the same file, so reading it trusts nothing new.
    [work] = pickle.loads(content).args
    return work.recipe


def _budget_differences(submitted: Recipe, recipe: Recipe) -> list[str]:
    differences = []
    for name, source in recipe.sources.items():
        for key in ("episodes", "steps"):
            there, here = getattr(submitted.sources[name], key), getattr(source, key)
            if there != here:
                differences.append(f"sources.{name}.{key} ({there} there, {here} here)")
    return differences
