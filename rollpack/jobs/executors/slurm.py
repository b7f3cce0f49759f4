"""Runs a dataset's parts as one Slurm job array, through submitit.

The jobs need nothing of the command that submitted them. If it is run again, it finds them and follows them.
"""

import logging
import math
import os
import pickle
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rollpack.common import announcements
from rollpack.common.signals import handling_stop_signals, postponing_stop_signals
from rollpack.dataset.storage import files
from rollpack.errors import InputError, RollpackError, Stopped, abridged, import_extra, one_line, require
from rollpack.jobs.executors.cluster import NodeWork, run_on_node
from rollpack.recipes.schema import Recipe, SlurmSettings

log = logging.getLogger(__name__)

SbatchOptions = dict[str, str | int | bool]

# These options are not switches, but their values mean true and false.
_WORDS_FOR_TRUTH = {"kill-on-invalid-dep": {True: "yes", False: "no"}, "wait-all-nodes": {True: "1", False: "0"}}
# With one of these, sbatch does not answer at once with the sentence from which submitit reads the job's id.
_HIDING_THE_JOB_ID = ("parsable", "quiet", "test-only", "wait")
# An exclusive job gets all of its node's GPUs. "mps" and "shard" are Slurm's names for shares of one.
_GPU_REQUEST = re.compile(r"--gpus|\s-G|--exclusive(?!=)|--(gres|tres-per-task)[= ].*(gpu|mps|shard)")
# Variables that begin so are the user's own settings for reaching the cluster, and for sbatch.
_USER_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_")

# From Slurm 22.05, srun does not inherit --cpus-per-task. A site that binds tasks would give all workers one core.
_PASS_CPUS_TO_SRUN = 'export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"'

# Imports take seconds, in which SIGTERM would end the job for good. So Python starts with that signal held back.
_START_WITH_SIGTERM_BLOCKED = (
    "import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)
_PYTHON_COMMAND = shlex.join([sys.executable, "-I", "-S", "-c", _START_WITH_SIGTERM_BLOCKED, sys.executable])

_POLL_SECONDS = 5
# A job whose node has stopped answering can take much longer to end, and is then not waited for.
_ENDING_SECONDS = 60


class SqueueError(RollpackError):
    """squeue ran but failed, as it does while the controller restarts."""


class QueuedJob(NamedTuple):
    """One job, as squeue lists it."""

    array_id: str  # For a job that is not in an array, it is the job's own id.
    id: str
    state: str
    script: Path


def check(recipe: Recipe, folder: Path) -> None:
    if recipe.run.device == "cuda" and not _may_get_gpus(recipe.slurm):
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
    _check_options(recipe.slurm)
    # This refuses another recipe or budget before it is written over the one that live jobs are working on.
    _array_to_follow(recipe, files.inside(folder, files.LOGS))


def submit(recipe: Recipe, work: list[NodeWork]) -> "SlurmArray":
    logs = files.inside(work[0].folder, files.LOGS)
    with _turn_to_submit(logs, recipe):
        array = _array_to_follow(recipe, logs)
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


def _submit_array(recipe: Recipe, work: list[NodeWork], logs: Path) -> "SlurmArray":
    import submitit

    settings = recipe.slurm
    # Slurm reuses job ids, and an old result would then pass for that of a new job.
    for result in logs.glob("*_result.pkl"):
        result.unlink(missing_ok=True)
    options = _sbatch_options(settings)
    options.setdefault("job-name", f"rollpack-{logs.parent.name}")
    requeues = settings.requeues if "requeue" in options else 0
    cluster = submitit.SlurmExecutor(logs, max_num_timeout=requeues, python=_PYTHON_COMMAND)
    cluster.update_parameters(
        # submitit has defaults for these two, and reads the time to tell a time-out from a pre-emption.
        job_name=options.pop("job-name"),
        time=settings.minutes,
        array_parallelism=settings.jobs,
        # Slurm warns a job this long before its time limit, or up to a minute earlier. A short job must still get time.
        signal_delay_s=min(90, settings.minutes * 10),
        setup=[*settings.setup, _PASS_CPUS_TO_SRUN],
        additional_parameters=options,
    )
    try:
        with _outside_any_allocation():
            jobs = cluster.map_array(PartRunner(), work)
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


class SlurmArray:
    """Follows the jobs of one dataset until they end. `recipe` is the one that they were submitted with."""

    def __init__(self, array_id: str, logs: Path, recipe: Recipe, wants_waiting: bool) -> None:
        self.id = array_id
        self.wants_waiting = wants_waiting
        self._recipe = recipe
        count = recipe.slurm.jobs
        # submitit makes no array for a single job.
        job_ids = [array_id] if count == 1 else [f"{array_id}_{number}" for number in range(count)]
        self._files = {job_id: _files_of_job(job_id, logs) for job_id in job_ids}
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
            return all(job.array_id != self.id for job in _own_jobs())
        except SqueueError:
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


class PartRunner:
    """What a job runs on its node: it collects its part, and returns to the queue if it is made to leave early."""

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
            if _is_in_grace_time(job.job_id):
                subprocess.run(["scontrol", "requeue", job.job_id])
            sys.exit(128 + stop.signal_number)

    def checkpoint(self, work: NodeWork) -> Any:
        """Has submitit requeue a job that runs out of time. The shards hold all progress, so nothing is saved."""
        import submitit

        return submitit.helpers.DelayedSubmission(self, work)


def _stop(number: int, _frame: Any) -> None:
    raise Stopped(number)


def _sbatch_options(settings: SlurmSettings) -> SbatchOptions:
    """The [slurm] table as options for sbatch, without their dashes. True stands for a switch, and none is False."""
    options: SbatchOptions = {"cpus-per-task": settings.cpus}
    if settings.partition is not None:
        options["partition"] = settings.partition
    if settings.account is not None:
        options["account"] = settings.account
    if settings.gpus:
        options["gres"] = f"gpu:{settings.gpus}"
    if settings.memory_gb:
        options["mem"] = f"{math.ceil(settings.memory_gb * 1024)}M"
    for key, value in settings.options.items():
        name = key.replace("_", "-")
        if isinstance(value, bool) and name in _WORDS_FOR_TRUTH:
            options[name] = _WORDS_FOR_TRUTH[name][value]
        elif name == "requeue" and value is False:
            options["no-requeue"] = True  # Leaving the switch out is not enough, as most clusters requeue by default.
        elif value is not False:
            options[name] = value
    if "no-requeue" in options:
        options.pop("requeue", None)
    else:
        options.setdefault("requeue", True)
    return options


def _check_options(settings: SlurmSettings) -> None:
    """Refuses what sbatch would accept, but take in another way than was meant."""
    for name, value in _sbatch_options(settings).items():
        require(
            name not in _HIDING_THE_JOB_ID, f"slurm.options.{name} would hide the job's id from rollpack. Remove it"
        )
        if value is True and name != "requeue":
            # Left without its value, such an option would silently take the next option for it.
            require(not _needs_a_value(name), f"slurm.options.{name} is true, but --{name} needs a value. Give it one")


def _needs_a_value(name: str) -> bool:
    """Asks sbatch, which alone knows the options of its version and plugins. With no script, it submits nothing."""
    in_english = os.environ | {"LC_ALL": "C"}
    answer = subprocess.run(["sbatch", f"--{name}"], input="", capture_output=True, text=True, env=in_english)
    return "requires an argument" in answer.stderr


def _may_get_gpus(settings: SlurmSettings) -> bool:
    """Whether the jobs ask for a GPU, in an option, in an #SBATCH line of the setup, or in a variable."""
    requests = [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in _sbatch_options(settings).items()
    ]
    requests += [line for text in settings.setup for line in text.splitlines() if line.startswith("#SBATCH")]
    for variable, value in os.environ.items():
        if variable.startswith("SBATCH_"):
            name = variable.removeprefix("SBATCH_").lower().replace("_", "-")
            requests.append("--exclusive" if name == "exclusive" else f"--{name}={value}")
    return settings.gpus > 0 or any(_GPU_REQUEST.search(request) for request in requests)


@contextmanager
def _turn_to_submit(logs: Path, recipe: Recipe) -> Iterator[None]:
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


def _array_to_follow(recipe: Recipe, logs: Path) -> SlurmArray | None:
    """The live jobs that an earlier command has submitted for this dataset, if there are any.

    Raises InputError if they are working on another recipe or budget, since each would undo the other's.
    """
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


def _live_jobs(logs: Path) -> list[QueuedJob]:
    """This user's jobs on the dataset that will go on working.

    Slurm's queue is the only record of them. A job is known by its script, which lies in the dataset's logs. Unlike a
    stored job id, that cannot go stale or come to mean another job.
    """
    if not logs.is_dir():
        return []
    # A job that is ending may have been cancelled or requeued, which squeue shows alike. So this waits to see.
    for seconds_waited in range(_ENDING_SECONDS):
        jobs = [job for job in _own_jobs() if _lies_in(job.script, logs)]
        live = [job for job in jobs if not _is_ending(job, logs)]
        if live or not jobs:
            return live
        if seconds_waited == 3:
            log.warning("Waiting for Slurm job %s to end.", jobs[0].array_id)
        time.sleep(1)
    return []


def _lies_in(script: Path, logs: Path) -> bool:
    # A link may give the folder another path. If it has been deleted and made again, the script is gone.
    return script.is_absolute() and os.path.exists(script) and script.parent.samefile(logs)


def _is_ending(job: QueuedJob, logs: Path) -> bool:
    has_result = _files_of_job(job.id, logs).result_pickle.exists()
    return job.state == "COMPLETING" or (job.state == "RUNNING" and has_result)


def _submitted_recipe(job: QueuedJob, logs: Path) -> Recipe | None:
    """The recipe in a job's input. It is None if the command was killed before writing that, so the job must fail."""
    try:
        content = _files_of_job(job.id, logs).submitted_pickle.read_bytes()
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


def _files_of_job(job_id: str, logs: Path) -> Any:
    """The paths at which submitit keeps a job's input, its result and its logs."""
    import submitit

    return submitit.core.utils.JobPaths(logs, job_id)


def _own_jobs() -> list[QueuedJob]:
    """This user's jobs that have not ended.

    squeue is asked for all of them, since for one job that it has forgotten it fails as it does without a controller.
    """
    lines = _squeue("--array", f"--user={os.getuid()}", "--format=%F|%i|%T|%o").splitlines()
    # Another job's command may have several lines.
    rows = [line.split("|", 3) for line in lines if line.count("|") >= 3]
    return [QueuedJob(array_id, job_id, state, Path(script)) for array_id, job_id, state, script in rows]


def _is_in_grace_time(job_id: str) -> bool:
    """Whether the job has been pre-empted, but still runs. One that has been cancelled no longer counts as running."""
    preempted_at = _squeue(f"--jobs={job_id}", "--states=RUNNING", "--Format=PreemptTime").strip()
    return preempted_at not in ("", "N/A", "None")


def _squeue(*options: str) -> str:
    """What squeue prints. submitit's own check of a job needs a cluster with accounting."""
    # Variables such as SQUEUE_PARTITION would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(["squeue", "--noheader", "--all", *options], capture_output=True, env=environment)
    except OSError as error:
        raise RollpackError(f"Cannot run squeue to follow Slurm's jobs: {error.strerror}.") from error
    if answer.returncode != 0:
        reason = " ".join(answer.stderr.decode(errors="replace").split())
        raise SqueueError(f"Slurm does not say which jobs are alive ({reason}). Try again later.")
    return os.fsdecode(answer.stdout)
