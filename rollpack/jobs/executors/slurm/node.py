"""What a Slurm job does on its node: it runs its part, and returns to the queue if it is made to leave early."""

import shlex
import signal
import subprocess
import sys
from typing import Any

from rollpack.common.signals import handling_stop_signals
from rollpack.errors import Stopped
from rollpack.jobs.executors.base import NodeWork, run_on_node
from rollpack.jobs.executors.slurm import squeue

# From Slurm 22.05, srun does not inherit --cpus-per-task. A site that binds tasks would give all workers one core.
PASS_CPUS_TO_SRUN = 'export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"'

# Imports take seconds, in which SIGTERM would end the job for good. So Python starts with that signal held back.
_START_WITH_SIGTERM_BLOCKED = (
    "import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)
PYTHON_COMMAND = shlex.join([sys.executable, "-I", "-S", "-c", _START_WITH_SIGTERM_BLOCKED, sys.executable])


class RequeuedPart:
    def __call__(self, work: NodeWork) -> None:
        import submitit

        job = submitit.JobEnvironment()
        # An earlier start of this job may have failed, and its result would make this one seem to be over.
        job.paths.result_pickle.unlink(missing_ok=True)
        try:
            with handling_stop_signals(_stop):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
                run_on_node(work)
        except Stopped as stop:
            # Slurm does not requeue a job that ends within its grace time. scancel sends the very same signal.
            if squeue.is_in_grace_time(job.job_id):
                subprocess.run(["scontrol", "requeue", job.job_id])
            sys.exit(128 + stop.signal_number)

    def checkpoint(self, work: NodeWork) -> Any:
        """submitit requeues a job that runs out of time only if it has this method. The shards hold all progress."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, work)


def _stop(number: int, _frame: Any) -> None:
    raise Stopped(number)
