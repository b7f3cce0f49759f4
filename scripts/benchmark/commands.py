"""Times whole commands."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import rollpack


class Timed(NamedTuple):
    seconds: float
    cpu_seconds: float  # It covers the command and all of its workers.
    steps: int


def timed_collect(*arguments, cwd=None):
    """Runs `rollpack collect` into a temporary folder."""
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "rollpack", "collect", *map(str, arguments), "-o", output]
        cpu_before, started = _cpu_seconds_of_children(), time.perf_counter()
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        seconds, cpu_seconds = time.perf_counter() - started, _cpu_seconds_of_children() - cpu_before
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr}")
        steps = sum(rollpack.load(path.parent).lengths.sum() for path in Path(output).rglob("manifest.json"))
    return Timed(seconds, cpu_seconds, steps)


def _cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
