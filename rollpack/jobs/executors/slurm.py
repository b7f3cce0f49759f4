"""A job array for each dataset, through submitit. The jobs need nothing of the process that submitted them."""

import logging
import math
import os
import pickle
import shutil
import subprocess
import time
from typing import Any

from rollpack.dataset.storage import files
from rollpack.errors import InputError, RollpackError, import_extra, one_line
from rollpack.jobs.executors.base import NodeWork, run_on_node
from rollpack.recipes.schema import Recipe

log = logging.getLogger(__name__)

_POLL_SECONDS = 5


def _submitit() -> Any:
    return import_extra("submitit", "slurm", "--executor slurm")


class RequeuedPart:
    def __call__(self, work: NodeWork) -> None:
        run_on_node(work)

    def checkpoint(self, work: NodeWork) -> Any:
        """submitit requeues a job that runs out of time only if it has this method. The shards hold all progress."""
        return _submitit().helpers.DelayedSubmission(self, work)


def check(recipe: Recipe) -> None:
    _submitit()
    if not shutil.which("sbatch"):
        raise InputError("--executor slurm needs sbatch, which is not on PATH. Run this on a login node.")


def submit(recipe: Recipe, work: list[NodeWork]) -> "SlurmArray":
    submitit, settings = _submitit(), recipe.slurm
    folder = work[0].folder
    logs = files.inside(folder, files.LOGS)
    # To sbatch and to submitit, % in a path starts a placeholder.
    if "%" in str(logs):
        raise InputError(f"Slurm cannot write its logs under {folder}, since the path has a % in it.")
    cluster = submitit.SlurmExecutor(logs, max_num_timeout=settings.requeues + 1)
    parameters = {
        "job_name": f"rollpack-{folder.name}",
        "partition": settings.partition,
        "account": settings.account,
        "time": settings.minutes,
        "cpus_per_task": settings.cpus,
        "gres": f"gpu:{settings.gpus}" if settings.gpus else None,
        "mem": f"{math.ceil(settings.memory_gb * 1024)}M" if settings.memory_gb else None,
        "array_parallelism": settings.jobs,
        # Slurm warns a job this long before its time limit, or up to a minute earlier. A short job must still get time.
        "signal_delay_s": min(90, settings.minutes * 10),
        "setup": settings.setup or None,
        "additional_parameters": {"requeue": True, **settings.options},
    }
    cluster.update_parameters(**{key: value for key, value in parameters.items() if value is not None})
    try:
        jobs = cluster.map_array(RequeuedPart(), work)
    except submitit.core.utils.FailedJobError as error:
        raise InputError(
            f"Slurm refused the job: {one_line(error).partition(': ')[2]}. Check the [slurm] table."
        ) from error
    array = SlurmArray(jobs, settings.wait)
    log.warning("Submitted Slurm job %s; its logs are in %s. It goes on if this command is stopped.", array.id, logs)
    return array


class SlurmArray:
    """Asks squeue rather than submitit, whose own check needs a cluster with accounting."""

    def __init__(self, jobs: list[Any], wants_waiting: bool) -> None:
        self._jobs = jobs
        self.id = str(jobs[0].job_id).partition("_")[0]
        self.wants_waiting = wants_waiting
        self._asked_at = time.monotonic()

    def done(self) -> bool:
        if all(job.paths.result_pickle.exists() for job in self._jobs):
            return True
        if time.monotonic() - self._asked_at < _POLL_SECONDS:
            return False
        self._asked_at = time.monotonic()
        # Asked about one job that it has forgotten, squeue fails just as it does while the controller restarts. So it
        # is asked for all of this user's arrays instead.
        command = ["squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%F"]
        try:
            queue = subprocess.run(command, capture_output=True, text=True)
        except OSError as error:
            raise RollpackError(f"Cannot run squeue to follow job {self.id}: {error.strerror}.") from error
        return queue.returncode == 0 and self.id not in queue.stdout.split()

    def failures(self) -> list[str]:
        found = []
        for job in self._jobs:
            if not job.paths.result_pickle.exists():
                found.append(f"job {job.job_id} was cancelled or killed (see {job.paths.stderr})")
                continue
            outcome, traceback = pickle.loads(job.paths.result_pickle.read_bytes())
            if outcome != "success":
                last_line = traceback.strip().splitlines()[-1]
                found.append(f"job {job.job_id}: {last_line.removeprefix('rollpack.errors.')}")
        return found
