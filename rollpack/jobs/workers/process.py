"""Starts a worker as a fresh interpreter.

Forking is unsafe in a program that has threads or uses CUDA. multiprocessing's "spawn" would run the caller's script
again in each worker.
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

from rollpack.collectors.trace import IDLE, Trace
from rollpack.jobs.workers.messages import SIGNALS_FOR_THE_POOL, WorkerSetup

_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_STANDARD_ERROR = 2


class WorkerProcess:
    """A worker as its pool sees it."""

    def __init__(self, number: int, lanes: int, setup: WorkerSetup) -> None:
        self.number = number
        self.setup = setup
        self.is_set_up = False  # It becomes true with the worker's first update.
        self.was_told_to_stop = False
        self.unsealed_ids: deque[int] = deque()  # These are finished, but would be lost if the worker died now.
        self.sealed_count = 0
        self.simulated_steps = 0
        self.silent_seconds = 0.0
        self.last_seen_lane = IDLE

        our_socket, its_socket = socket.socketpair()
        with its_socket, _memory_file() as memory:
            memory.write(Trace.for_lanes(lanes).array.tobytes())
            memory.flush()
            self.trace = Trace(np.frombuffer(mmap.mmap(memory.fileno(), 0), np.int64))
            self.process = _start_interpreter(its_socket.fileno(), memory.fileno())
        self.connection = Connection(our_socket.detach())

    def end(self, patience: float = 0) -> str:
        """Waits up to `patience` seconds for the process, kills it if need be, and says how it ended."""
        self.connection.close()
        try:
            status = self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
            status = self.process.wait()
        return f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"


def _start_interpreter(socket_descriptor: int, trace_descriptor: int) -> subprocess.Popen[bytes]:
    environment = os.environ | dict.fromkeys(_THREAD_POOLS, "1")
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    command = [sys.executable, "-P", "-c", "from rollpack.jobs.workers.worker import main; main()"]
    command += [str(socket_descriptor), str(trace_descriptor), str(os.getpid())]
    # The worker inherits this mask, and lifts it once it has set its own handlers.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS_FOR_THE_POOL)
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=_STANDARD_ERROR,  # Standard output is for results, and not for what an environment prints.
            pass_fds=(socket_descriptor, trace_descriptor),
            env=environment,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _memory_file() -> IO[bytes]:
    return open(os.memfd_create("rollpack-trace"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
