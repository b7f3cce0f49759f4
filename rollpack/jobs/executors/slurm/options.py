"""Turns the [slurm] table into options for sbatch."""

import math
import os
import re
import subprocess

from rollpack.errors import require
from rollpack.recipes.schema import SlurmSettings

Options = dict[str, str | int | bool]

# These options are not switches, but their values mean true and false.
_WORDS_FOR_TRUTH = {"kill-on-invalid-dep": {True: "yes", False: "no"}, "wait-all-nodes": {True: "1", False: "0"}}
# With one of these, sbatch does not answer at once with the sentence from which submitit reads the job's id.
_HIDING_THE_JOB_ID = ("parsable", "quiet", "test-only", "wait")
# An exclusive job gets all of its node's GPUs. "mps" and "shard" are Slurm's names for shares of one.
_GPU_REQUEST = re.compile(r"--gpus|\s-G|--exclusive(?!=)|--(gres|tres-per-task)[= ].*(gpu|mps|shard)")


def sbatch_options(settings: SlurmSettings) -> Options:
    """By name, without the leading dashes. True stands for a switch, and no value is False."""
    options: Options = {"cpus-per-task": settings.cpus}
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


def check_options(settings: SlurmSettings) -> None:
    """Refuses what sbatch would accept, but take in another way than was meant."""
    for name, value in sbatch_options(settings).items():
        require(
            name not in _HIDING_THE_JOB_ID, f"slurm.options.{name} would hide the job's id from rollpack. Remove it"
        )
        if value is True and name != "requeue":
            # Left without its value, such an option would silently take the next option for it.
            require(not _needs_a_value(name), f"slurm.options.{name} is true, but --{name} needs a value. Give it one")


def _needs_a_value(name: str) -> bool:
    """Only sbatch knows the options of its version and its plugins. Its script is empty, so it submits nothing."""
    in_english = os.environ | {"LC_ALL": "C"}
    answer = subprocess.run(["sbatch", f"--{name}"], input="", capture_output=True, text=True, env=in_english)
    return "requires an argument" in answer.stderr


def may_get_gpus(settings: SlurmSettings) -> bool:
    """sbatch takes requests from its options, from #SBATCH lines in the setup, and from variables."""
    requests = [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in sbatch_options(settings).items()
    ]
    requests += [line for text in settings.setup for line in text.splitlines() if line.startswith("#SBATCH")]
    for variable, value in os.environ.items():
        if variable.startswith("SBATCH_"):
            name = variable.removeprefix("SBATCH_").lower().replace("_", "-")
            requests.append("--exclusive" if name == "exclusive" else f"--{name}={value}")
    return settings.gpus > 0 or any(_GPU_REQUEST.search(request) for request in requests)
