"""Asks squeue about jobs. submitit's own check needs a cluster with accounting."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from rollpack.errors import RollpackError


class NoAnswerError(RollpackError):
    """squeue ran but failed, as it does while the controller restarts."""


class QueuedJob(NamedTuple):
    array_id: str  # For a job that is not in an array, it is the job's own id.
    id: str
    state: str
    script: Path


def own_jobs() -> list[QueuedJob]:
    """This user's jobs that have not ended.

    squeue is asked for all of them, since for one job that it has forgotten it fails as it does without a controller.
    """
    lines = _ask("--array", f"--user={os.getuid()}", "--format=%F|%i|%T|%o").splitlines()
    # Another job's command may have several lines.
    rows = [line.split("|", 3) for line in lines if line.count("|") >= 3]
    return [QueuedJob(array_id, job_id, state, Path(script)) for array_id, job_id, state, script in rows]


def is_in_grace_time(job_id: str) -> bool:
    """Whether the job has been pre-empted, but still runs. One that has been cancelled no longer counts as running."""
    preempted_at = _ask(f"--jobs={job_id}", "--states=RUNNING", "--Format=PreemptTime").strip()
    return preempted_at not in ("", "N/A", "None")


def _ask(*options: str) -> str:
    # Variables such as SQUEUE_PARTITION would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(["squeue", "--noheader", "--all", *options], capture_output=True, env=environment)
    except OSError as error:
        raise RollpackError(f"Cannot run squeue to follow Slurm's jobs: {error.strerror}.") from error
    if answer.returncode != 0:
        reason = " ".join(answer.stderr.decode(errors="replace").split())
        raise NoAnswerError(f"Slurm does not say which jobs are alive ({reason}). Try again later.")
    return os.fsdecode(answer.stdout)
