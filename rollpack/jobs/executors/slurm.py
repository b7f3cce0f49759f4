"""A job array for each dataset, through submitit. The jobs need nothing of the process that submitted them."""

import logging
import math
import pickle
import shutil
import subprocess
import time
from typing import Any

from rollpack.dataset import files
from rollpack.errors import InputError, RollpackError, import_extra, one_line
from rollpack.jobs.executors import PartOrder, run_part
from rollpack.jobs.recipe import Recipe

log = logging.getLogger(__name__)

_POLL_SECONDS = 5


class RequeuedPart:
    def __call__(self, order: PartOrder) -> None:
        run_part(order)

    def checkpoint(self, order: PartOrder) -> Any:
        """Having this makes submitit requeue a job that runs out of time. The shards are all the state there is."""
        return import_extra("submitit", "slurm", "--executor slurm").helpers.DelayedSubmission(self, order)


def check(recipe: Recipe) -> None:
    import_extra("submitit", "slurm", "--executor slurm")
    if not shutil.which("sbatch"):
        raise InputError("--executor slurm needs sbatch, which is not on PATH. Run this on a login node.")


def submit(recipe: Recipe, orders: list[PartOrder]) -> "SlurmArray":
    submitit, settings = import_extra("submitit", "slurm", "--executor slurm"), recipe.slurm
    folder = orders[0].folder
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
        # Slurm may send the warning a minute early, which must leave a short job some time to work.
        "signal_delay_s": min(90, settings.minutes * 10),
        "setup": settings.setup or None,
        "additional_parameters": {"requeue": True, **settings.options},
    }
    cluster.update_parameters(**{key: value for key, value in parameters.items() if value is not None})
    try:
        jobs = cluster.map_array(RequeuedPart(), orders)
    except submitit.core.utils.FailedJobError as error:
        raise InputError(
            f"Slurm refused the job: {one_line(error).partition(': ')[2]}. Check the [slurm] table."
        ) from error
    array = SlurmArray(jobs)
    log.warning("Submitted Slurm job %s; its logs are in %s. It goes on if this command is stopped.", array.id, logs)
    return array


class SlurmArray:
    """Asks squeue rather than submitit, whose own check needs a cluster with accounting."""

    def __init__(self, jobs: list[Any]) -> None:
        self._jobs, self.id = jobs, str(jobs[0].job_id).partition("_")[0]
        self._asked_at = time.monotonic()

    def done(self) -> bool:
        if all(job.paths.result_pickle.exists() for job in self._jobs):
            return True
        if time.monotonic() - self._asked_at < _POLL_SECONDS:
            return False
        self._asked_at = time.monotonic()
        try:
            queue = subprocess.run(["squeue", "--noheader", "--jobs", self.id], capture_output=True, text=True)
        except OSError as error:
            raise RollpackError(f"Cannot run squeue to follow job {self.id}: {error.strerror}.") from error
        # Any other failure may be a controller that is restarting.
        return not queue.stdout.strip() and (queue.returncode == 0 or "Invalid job id" in queue.stderr)

    def failures(self) -> list[str]:
        found = []
        for job in self._jobs:
            if not job.paths.result_pickle.exists():
                found.append(f"job {job.job_id} was cancelled or killed (see {job.paths.stderr})")
            elif (outcome := pickle.loads(job.paths.result_pickle.read_bytes()))[0] != "success":
                found.append(
                    f"job {job.job_id}: {outcome[1].strip().splitlines()[-1].removeprefix('rollpack.errors.')}"
                )
        return found
