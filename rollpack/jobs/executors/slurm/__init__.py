"""A job array for each dataset, through submitit. The jobs need nothing of the process that submitted them."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollpack.common.signals import postponing_stop_signals
from rollpack.dataset.storage import files
from rollpack.errors import InputError, import_extra, one_line
from rollpack.jobs.executors.base import NodeWork
from rollpack.jobs.executors.slurm import node
from rollpack.jobs.executors.slurm.array import SlurmArray
from rollpack.jobs.executors.slurm.earlier_jobs import array_to_follow, turn_to_submit
from rollpack.jobs.executors.slurm.node import RequeuedPart
from rollpack.jobs.executors.slurm.options import check_options, may_get_gpus, sbatch_options
from rollpack.recipes.schema import Recipe

log = logging.getLogger(__name__)

# Variables that begin so are the user's own settings for reaching the cluster, and for sbatch.
_USER_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")


def check(recipe: Recipe, folder: Path) -> None:
    if recipe.run.device == "cuda" and not may_get_gpus(recipe.slurm):
        raise InputError(
            "run.device is cuda, but the jobs ask for no GPU. Set slurm.gpus, or use --device cpu. "
            "If the nodes' GPUs need no request, use --device auto."
        )
    import_extra("submitit", "slurm", "--executor slurm")
    if not shutil.which("sbatch"):
        raise InputError("--executor slurm needs sbatch, which is not on PATH. Run this on a login node.")
    # To sbatch and to submitit, % in a path starts a placeholder.
    if "%" in str(folder):
        raise InputError(f"Slurm cannot write its logs under {folder}, since the path has a % in it.")
    check_options(recipe.slurm)
    # This refuses another recipe or budget before it is written over the one that live jobs are working on.
    array_to_follow(recipe, files.inside(folder, files.LOGS))


def submit(recipe: Recipe, work: list[NodeWork]) -> SlurmArray:
    logs = files.inside(work[0].folder, files.LOGS)
    with turn_to_submit(logs, recipe):
        array = array_to_follow(recipe, logs)
        if array:
            log.warning("Slurm job %s is already collecting %s, so no more are submitted.", array.id, logs.parent)
            if not array.has_settings_of(recipe):
                log.warning("It keeps its own [run] and [slurm] settings. To change them, run `scancel %s`.", array.id)
            return array
        # A stop between sbatch and the writing of the jobs' input would leave jobs that can only fail.
        with postponing_stop_signals():
            array = _submit_array(recipe, work, logs)
            log.warning(
                "Submitted Slurm job %s; its logs are in %s. It goes on if this command is stopped.", array.id, logs
            )
        return array


def _submit_array(recipe: Recipe, work: list[NodeWork], logs: Path) -> SlurmArray:
    import submitit

    settings = recipe.slurm
    # Slurm reuses job ids, and an old result would then pass for that of a new job.
    for result in logs.glob("*_result.pkl"):
        result.unlink(missing_ok=True)
    options = sbatch_options(settings)
    options.setdefault("job-name", f"rollpack-{logs.parent.name}")
    requeues = settings.requeues if "requeue" in options else 0
    cluster = submitit.SlurmExecutor(logs, max_num_timeout=requeues, python=node.PYTHON_COMMAND)
    cluster.update_parameters(
        # submitit has defaults for these two, and reads the time to tell a time-out from a pre-emption.
        job_name=options.pop("job-name"),
        time=settings.minutes,
        array_parallelism=settings.jobs,
        # Slurm warns a job this long before its time limit, or up to a minute earlier. A short job must still get time.
        signal_delay_s=min(90, settings.minutes * 10),
        setup=[*settings.setup, node.PASS_CPUS_TO_SRUN],
        additional_parameters=options,
    )
    try:
        with _outside_any_allocation():
            jobs = cluster.map_array(RequeuedPart(), work)
    except submitit.core.utils.FailedJobError as error:
        raise InputError(
            f"Slurm refused the job: {one_line(error).partition(': ')[2]}. Check the [slurm] table."
        ) from error
    return SlurmArray(jobs[0].job_id.partition("_")[0], logs, recipe, settings.wait)


@contextmanager
def _outside_any_allocation() -> Iterator[None]:
    """Hides the variables of the job that this process runs in. A new job would take them for its own."""
    import submitit

    if "SLURM_JOB_ID" not in os.environ:
        yield
        return
    own = {name: value for name, value in os.environ.items() if name.startswith(_USER_VARIABLES)}
    with submitit.helpers.clean_env():
        os.environ.update(own)
        yield
