"""Follows the jobs of one dataset until they end."""

import pickle
import time
from pathlib import Path
from typing import Any

from rollpack.jobs.executors.slurm import squeue
from rollpack.recipes.schema import Recipe

_POLL_SECONDS = 5


def files_of_job(job_id: str, logs: Path) -> Any:
    """The paths at which submitit keeps a job's input, its result and its logs."""
    import submitit

    return submitit.core.utils.JobPaths(logs, job_id)


class SlurmArray:
    def __init__(self, array_id: str, logs: Path, recipe: Recipe, wants_waiting: bool) -> None:
        """`recipe` is the one that the jobs were submitted with."""
        self.id = array_id
        self.wants_waiting = wants_waiting
        self._recipe = recipe
        count = recipe.slurm.jobs
        # submitit makes no array for a single job.
        job_ids = [array_id] if count == 1 else [f"{array_id}_{number}" for number in range(count)]
        self._files = {job_id: files_of_job(job_id, logs) for job_id in job_ids}
        self._asked_at = time.monotonic()

    def has_settings_of(self, recipe: Recipe) -> bool:
        ours, theirs = (each.slurm.model_dump(exclude={"wait"}) for each in (self._recipe, recipe))
        return ours == theirs and self._recipe.run.model_dump() == recipe.run.model_dump()

    def done(self) -> bool:
        if all(paths.result_pickle.exists() for paths in self._files.values()):
            return True
        if time.monotonic() - self._asked_at < _POLL_SECONDS:
            return False
        self._asked_at = time.monotonic()
        try:
            return all(job.array_id != self.id for job in squeue.own_jobs())
        except squeue.NoAnswerError:
            return False

    def failures(self) -> list[str]:
        found = []
        for job_id, paths in self._files.items():
            if not paths.result_pickle.exists():
                found.append(f"job {job_id} was cancelled or killed (see {paths.stderr})")
                continue
            outcome, traceback = pickle.loads(paths.result_pickle.read_bytes())
            if outcome != "success":
                last_line = traceback.strip().splitlines()[-1]
                found.append(f"job {job_id}: {last_line.removeprefix('rollpack.errors.')}")
        return found
