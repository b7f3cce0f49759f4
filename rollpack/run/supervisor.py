"""Starts and watches the processes that run episodes or networks. Each is a fresh interpreter.

Forking is unsafe in a program that has threads or uses CUDA. multiprocessing's "spawn" would run the caller's script
again in each process.
"""

import ctypes
import logging
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import IO, Any, Generic, NamedTuple, TypeVar

import numpy as np

from rollpack.collectors.trace import Trace
from rollpack.common.signals import STOP_SIGNALS

_TICK_SECONDS = 0.1
# Slurm sends these to all processes of a job at once. The parent acts on them for its children.
_SIGNALS_FOR_THE_PARENT = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
_THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
# Importing ONNX Runtime, Gymnasium or OpenCV sets these, so a child that needs them sets them for itself.
_SET_BY_IMPORTS = {"ORT_DISABLE_TELEMETRY", "PYGAME_HIDE_SUPPORT_PROMPT", "LD_LIBRARY_PATH"}
_STANDARD_ERROR = 2
_PR_SET_PDEATHSIG = 1
# The guard waits for its input to close, as it does even if the parent is killed. Then it kills its process group.
_GUARD_SCRIPT = "trap '' HUP INT TERM USR1 USR2; read -r line; kill -s KILL 0"


class Surroundings(NamedTuple):
    """What a child starts in. The main thread notes it down, since a policy's code may change all of it for a while."""

    working_folder: str
    variables: dict[str, str]

    @classmethod
    def now(cls) -> "Surroundings":
        variables = os.environ | dict.fromkeys(_THREAD_POOLS, "1")
        variables["PYTHONHASHSEED"] = "0"  # A set of strings then has the same order in every process.
        variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        return cls(os.getcwd(), variables)

    def are_as_good_as(self, other: "Surroundings") -> bool:
        """Whether a child that has started in these can serve where the others are wanted.

        Preparing a task may set a variable, such as MUJOCO_GL, that a library reads only as it is imported.
        """
        changed = {name for name, _ in self.variables.items() ^ other.variables.items()}
        return self.working_folder == other.working_folder and changed <= _SET_BY_IMPORTS


class ChildProcess:
    """A child as its parent sees it.

    The child shares a process group with a guard, which ends whatever the child's environments have started. On Linux,
    it is killed when the thread that has started it ends.
    """

    def __init__(self, module: str, lanes: int, surroundings: Surroundings) -> None:
        """The child calls `serve(connection, trace)` of that module."""
        self._silent_seconds = 0.0
        self._last_seen_trace: list[int] = []
        our_socket, its_socket = socket.socketpair()
        with its_socket, _memory_file() as memory:
            memory.write(Trace.for_lanes(lanes).array.tobytes())
            memory.flush()
            self.trace = Trace(np.frombuffer(mmap.mmap(memory.fileno(), 0), np.int64))
            # Both processes inherit this mask, so that no signal arrives before they have set their own handlers.
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS_FOR_THE_PARENT)
            try:
                self._guard = subprocess.Popen(["/bin/sh", "-c", _GUARD_SCRIPT], stdin=subprocess.PIPE, process_group=0)
                descriptors = its_socket.fileno(), memory.fileno()
                self.process = _start_interpreter(module, descriptors, self._guard.pid, surroundings)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        self.connection = Connection(our_socket.detach())

    def note_sign_of_life(self) -> None:
        self._silent_seconds = 0

    def silent_seconds(self, since_last_call: float) -> float:
        """How long it has shown no sign of life."""
        # Starting up, or one step of all lanes, may take long. A child that is on another lane or episode is alive.
        trace = self.trace.array.tolist()
        self._silent_seconds = self._silent_seconds + since_last_call if trace == self._last_seen_trace else 0
        self._last_seen_trace = trace
        return self._silent_seconds

    def has_died_unnoticed(self) -> bool:
        """Whether it is dead with its connection open, which a process that an environment has forked can cause."""
        return self.process.poll() is not None and not self.connection.poll()

    def end(self, patience: float = 0) -> str:
        """Waits up to `patience` seconds for the process, kills its whole group, and says how it ended."""
        self.connection.close()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(patience)
        finally:
            # The guard has not been waited for, so no other group can have taken its number.
            os.killpg(self._guard.pid, signal.SIGKILL)
            self._guard.communicate()
        self.process.kill()
        status = self.process.wait()
        return f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"


Child = TypeVar("Child", bound=ChildProcess)


class Supervisor(ABC, Generic[Child]):
    """Answers some children from a thread of its own, and notices those that die or fall silent.

    A subclass says what to do in each case. Only its public methods and attributes are for other threads.
    """

    def __init__(self, name: str) -> None:
        """Starts the thread, so a subclass calls this last."""
        self._children: list[Child] = []
        self._is_closing = False
        self._bell, self._bell_push = socket.socketpair()  # Other threads wake this one with it.
        self._thread = threading.Thread(target=self._supervise, name=f"rollpack-{name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Has it wind down. A signal handler may call this."""
        self._is_closing = True

    def close(self) -> None:
        """Returns once all children have ended."""
        self.stop()
        self._wake()
        self._thread.join()
        self._bell.close()
        self._bell_push.close()

    @abstractmethod
    def _arrange(self) -> bool:
        """Starts the children that are needed, and gives them work. Says whether to go on supervising."""

    @abstractmethod
    def _answer(self, child: Child, message: Any) -> None: ...

    @abstractmethod
    def _patience_with(self, child: Child) -> float:
        """For how many seconds the child may show no sign of life."""

    @abstractmethod
    def _on_silence(self, child: Child) -> None: ...

    @abstractmethod
    def _on_death(self, child: Child) -> None: ...

    @abstractmethod
    def _on_end(self, error: BaseException | None) -> None:
        """Ends the children that are left. `error` is whatever has cut the supervision short."""

    def _on_tick(self, seconds: float) -> None:
        """Does whatever goes by the clock."""
        return None

    def _wake(self) -> None:
        self._bell_push.send(b"!")

    def _remove(self, child: Child, patience: float = 0) -> str:
        """Ends a child, and says how it ended."""
        self._children.remove(child)
        return child.end(patience)

    def _supervise(self) -> None:
        try:
            last_tick = time.monotonic()
            while self._arrange():
                self._answer_messages()
                elapsed = time.monotonic() - last_tick
                if elapsed >= _TICK_SECONDS:
                    last_tick += elapsed
                    # A longer gap means that this process was suspended, which is not held against the children.
                    self._watch(min(elapsed, 1.0))
        except BaseException as error:
            self._on_end(error)
        else:
            self._on_end(None)

    def _answer_messages(self) -> None:
        ready = set(wait([self._bell, *(child.connection for child in self._children)], _TICK_SECONDS))
        if self._bell in ready:
            self._bell.recv(4096)
        for child in list(self._children):
            if child.connection in ready:
                child.note_sign_of_life()
                try:
                    self._answer(child, child.connection.recv())
                except (EOFError, OSError):
                    self._on_death(child)

    def _watch(self, seconds: float) -> None:
        for child in list(self._children):
            if child.has_died_unnoticed():
                self._on_death(child)
            elif child.silent_seconds(seconds) > self._patience_with(child):
                self._on_silence(child)
        self._on_tick(seconds)


def _start_interpreter(
    module: str, descriptors: tuple[int, int], group: int, surroundings: Surroundings
) -> subprocess.Popen[bytes]:
    script = f"from {__name__} import run_as_child; from {module} import serve; run_as_child(serve)"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", script, *map(str, descriptors), str(os.getpid())],
        stdin=subprocess.DEVNULL,
        stdout=_STANDARD_ERROR,  # Standard output is for results, and not for what an environment prints.
        pass_fds=descriptors,
        cwd=surroundings.working_folder,
        env=surroundings.variables,
        process_group=group,
    )


def _memory_file() -> IO[bytes]:
    return open(os.memfd_create("rollpack-trace"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def run_as_child(serve: Callable[[Connection, Trace], None]) -> None:
    socket_descriptor, trace_descriptor, parent = map(int, sys.argv[1:])
    if sys.platform == "linux":
        # The kernel kills this process when its parent dies, even if it hangs in native code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # The parent died before that took effect.
        return
    for number in _SIGNALS_FOR_THE_PARENT:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    # Outside the terminal's own process group, printing could otherwise suspend this process.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS_FOR_THE_PARENT)
    logging.getLogger("rollpack").setLevel(logging.ERROR)  # The parent has already given the same warnings.
    warnings.simplefilter("ignore", DeprecationWarning)
    # A process that an environment starts must not be able to hold the connection open.
    os.set_inheritable(socket_descriptor, False)

    trace = Trace(np.frombuffer(mmap.mmap(trace_descriptor, 0), np.int64))
    with suppress(EOFError, ConnectionError):
        serve(Connection(socket_descriptor), trace)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # An ordinary exit would unload the simulators' libraries, which is slow and makes some of them print.
