"""A real Slurm of one node, on loopback."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from helpers import ROOT, needs, wait_for

LOOPBACK = {socket.inet_aton("127.0.0.1")[::-1].hex().upper()}


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@contextmanager
def running_slurm(folder, *more_lines):
    """The variable SLURM_CONF must name slurm.conf in this folder. `more_lines` are added to that file."""
    needs(shutil.which("sbatch") and os.geteuid() == 0, "Slurm's packages, and root")
    daemons = subprocess.Popen([ROOT / "scripts/local_slurm.sh", folder, *more_lines])
    try:
        wait_for(lambda: (folder / "slurmd.log").exists() and "idle" in ask("sinfo"))
        assert listening_addresses(daemons.pid) == LOOPBACK
        yield
    finally:
        daemons.terminate()
        daemons.wait(60)


def listening_addresses(root):
    """Of a process and all its descendants."""
    inodes, pending = set(), [root]
    while pending:
        with suppress(OSError):
            process = Path("/proc", str(pending.pop()))
            pending += [child for task in process.glob("task/*/children") for child in task.read_text().split()]
            for descriptor in process.glob("fd/*"):
                with suppress(OSError):
                    inodes.add(os.readlink(descriptor).removeprefix("socket:[").rstrip("]"))
    rows = [line.split() for path in Path("/proc/net").glob("tcp*") for line in path.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0][-8:] for row in rows if row[3] == "0A" and row[9] in inodes}
