"""Starts a worker as a fresh interpreter.

Forking is unsafe from a program with threads or CUDA, and multiprocessing's spawn runs the caller's script again.
"""

import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from multiprocessing.connection import Connection
from typing import IO

import numpy as np

from rollpack.collectors.rollout import IDLE
from rollpack.jobs.worker import PARENT_SIGNALS, Briefing

_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_STANDARD_ERROR = 2


class WorkerProcess:
    def __init__(self, number: int, lanes: int, briefing: Briefing) -> None:
        self.number, self.briefing = number, briefing
        self.started = self.dismissed = False
        self.unsealed: deque[int] = deque()
        self.sealed = self.simulated_steps = 0
        self.silent_seconds = 0.0
        self.last_lane = IDLE

        environment = os.environ | dict.fromkeys(_THREAD_POOLS, "1")
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        ours, theirs = socket.socketpair()
        with theirs, _memory_file() as memory:
            memory.write(np.full(lanes + 1, IDLE, np.int64).tobytes())
            memory.flush()
            self.trace = np.frombuffer(mmap.mmap(memory.fileno(), 0), np.int64)
            descriptors = theirs.fileno(), memory.fileno()
            command = [sys.executable, "-P", "-c", "from rollpack.jobs.worker import main; main()"]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, PARENT_SIGNALS)
            try:
                self.process = subprocess.Popen(
                    [*command, *map(str, descriptors), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=_STANDARD_ERROR,  # what an environment prints is no result
                    pass_fds=descriptors,
                    env=environment,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.connection = Connection(ours.detach())

    def end(self, patience: float = 0) -> str:
        """Reaps the process, killing it if need be, and says how it ended."""
        self.connection.close()
        try:
            status = self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
            status = self.process.wait()
        return f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"


def _memory_file() -> IO[bytes]:
    return open(os.memfd_create("rollpack-trace"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
