"""The GPUs of this machine. Each has one inference process, which runs the networks of all workers."""

import logging
import queue
import secrets
import socket
import threading
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.reduction import send_handle

from rollpack.common.deadline import START_UP_SECONDS
from rollpack.common.device import CPU, Device
from rollpack.errors import InputError, import_extra
from rollpack.policies.served.messages import Alive, MakingWay
from rollpack.recipes.episode_maker import policy_code
from rollpack.recipes.policy_files import PolicyAccess
from rollpack.recipes.schema import Recipe
from rollpack.run.process import ChildProcess, Surroundings

log = logging.getLogger(__name__)

# A GPU that has worked is given up after this many processes in a row have failed to start on it.
_ATTEMPTS_TO_RESTART = 3
# A recipe's timeout may be any number of seconds, and the system refuses to wait for much longer than this.
_LONGEST_WAIT = 1e6


class Gpus:
    """Their processes start when a device is first asked for."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._processes: list[InferenceProcess] = []
        self._started: list[Device] | None = None
        self._faults: list[str] = []  # There is one for each GPU that is listed but has not started.

    def devices(self, choice: str) -> list[Device]:
        """The devices that workers take in turn. `choice` is the recipe's `run.device`."""
        if choice == "cpu":
            return [CPU]
        if self._started is None:
            self._started = self._start(listed_gpus(choice))
            if self._faults and (self._started or choice == "auto"):
                instead = "The other GPUs are used" if self._started else "The CPU is used"
                log.warning("%s. %s.", "; ".join(self._faults), instead)
        if self._started or choice == "auto":
            return self._started or [CPU]
        if self._faults:
            raise InputError(f"{'; '.join(self._faults)}. Check `nvidia-smi`, or use --device cpu.")
        raise InputError(
            "--device cuda needs a GPU, and torch sees none. Check `nvidia-smi`, CUDA_VISIBLE_DEVICES and that torch "
            "is a CUDA build, or use --device cpu."
        )

    def device_standing_in_for_nodes(self, choice: str) -> Device:
        """For work that this machine does on behalf of a cluster's nodes. A login node may have no GPU."""
        return self.devices("cpu" if choice == "cpu" else "auto")[0]

    def access_for(self, recipe: Recipe, access: PolicyAccess) -> PolicyAccess:
        """With it, the recipe's tiles are chosen and checked on the device that will run them."""
        return replace(access, device=lambda: self.devices(recipe.run.device)[0])

    def close(self) -> None:
        for process in self._processes:
            process.close()

    def _start(self, names: list[str]) -> list[Device]:
        started: list[Device] = []
        while names and len(started) < self._most:
            count = self._most - len(started)
            processes, names = [InferenceProcess(name) for name in names[:count]], names[count:]
            self._processes += processes
            for process in processes:
                outcome = process.first_start.get()
                if isinstance(outcome, Device):
                    started.append(outcome)
                else:
                    self._faults.append(outcome)
        return started


def listed_gpus(choice: str) -> list[str]:
    """Listing them opens none."""
    try:
        count = import_extra("torch", "torch", "--device cuda").cuda.device_count()
    except InputError:
        if choice == "cuda":
            raise
        count = 0
    return [f"cuda:{index}" for index in range(count)]


def code_for_the_gpu(recipe: Recipe) -> object:
    """Names the user's code that an inference process may run for this recipe. It is None if there is none.

    Such code may change anything in its process. So tasks share one only if this is the same for them.
    """
    if recipe.run.device == "cpu":
        return None
    policy, *other_policies = {policy_code(source) for source in recipe.sources.values()}
    if other_policies:
        return object()  # It equals nothing. The task's own sources take turns, so no other task can run beside it.
    code = recipe.imports, policy, (recipe.env.id or "").rpartition(":")[0]
    return code if any(code) else None


class InferenceProcess:
    """Keeps a process running for one device.

    The socket on which it listens is held here. So while one process takes the place of another, its clients just wait.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._surroundings = Surroundings.now()
        # A socket whose address begins with a zero has no file, so a killed command leaves nothing behind.
        self._address = f"\0rollpack-{secrets.token_hex(16)}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self._address)
        self._listener.listen(socket.SOMAXCONN)
        self._bell, self._bell_push = socket.socketpair()  # Closing the second of these ends the thread.
        self.first_start: queue.SimpleQueue[Device | str] = queue.SimpleQueue()  # A string says why it has failed.
        self._thread = threading.Thread(target=self._keep_running, name=f"rollpack-{name}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._bell_push.close()
        self._thread.join()
        self._bell.close()

    def _keep_running(self) -> None:
        with self._listener:
            fault, attempts_left = None, 1
            while attempts_left and not self._is_closed():
                try:
                    self._run_one_process()
                    attempts_left = _ATTEMPTS_TO_RESTART
                except (InputError, OSError) as error:
                    fault, attempts_left = str(error), attempts_left - 1
            self.first_start.put(f"{self._name} cannot start ({fault})")

    def _is_closed(self) -> bool:
        return bool(wait([self._bell], 0))

    def _run_one_process(self) -> None:
        """Returns when the process has ended, or is no longer needed. Raises InputError if it does not start."""
        child = ChildProcess("rollpack.jobs.inference_process", 0, self._surroundings)
        answer: Device | str | None = None
        last_word = None
        try:
            with suppress(EOFError, ConnectionError):
                child.connection.send(self._name)
                send_handle(child.connection, self._listener.fileno(), child.process.pid)
                has_answered = child.connection in wait([child.connection, self._bell], START_UP_SECONDS)
                answer = child.connection.recv() if has_answered else f"no answer after {START_UP_SECONDS} s"
            if isinstance(answer, Device):
                self.first_start.put(answer._replace(server_address=self._address))
                last_word = self._listen_to(child)
        finally:
            how_it_ended = child.end()
        if not isinstance(answer, Device):
            raise InputError(answer or f"its process died of {how_it_ended}")
        if not self._is_closed() and not isinstance(last_word, MakingWay):
            fault = "hangs" if last_word else f"has ended ({how_it_ended})"
            log.warning("The inference process of %s %s. Another takes its place.", self._name, fault)

    def _listen_to(self, child: ChildProcess) -> Alive | MakingWay | None:
        """Gives its last message, once it falls silent or makes way. It gives None if the process has died."""
        message = Alive(START_UP_SECONDS)
        while isinstance(message, Alive):
            if wait([child.connection, self._bell], min(message.patience_seconds, _LONGEST_WAIT)) != [child.connection]:
                break
            try:
                message = child.connection.recv()
            except (EOFError, ConnectionError):
                return None
        return message
