"""The GPUs of this machine. Each has one inference process, which runs the networks of all workers."""

import logging
import queue
import secrets
import socket
from contextlib import suppress
from dataclasses import replace
from multiprocessing.reduction import send_handle

from rollpack.common.deadline import START_UP_SECONDS
from rollpack.common.device import CPU, Device
from rollpack.errors import InputError, import_extra
from rollpack.policies.served.messages import Alive, ReplacementWanted
from rollpack.recipes.plan import policy_code
from rollpack.recipes.policy_files import PolicyAccess
from rollpack.recipes.schema import Recipe
from rollpack.run.supervisor import ChildProcess, Supervisor, Surroundings

log = logging.getLogger(__name__)

# A GPU that has worked is given up after this many processes in a row have failed to start on it.
_ATTEMPTS_TO_RESTART = 3


class Gpus:
    """The GPUs of one command. Their processes start when a device is first asked for."""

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
        """The device for work on behalf of a cluster's nodes. A login node may have no GPU."""
        return self.devices("cpu" if choice == "cpu" else "auto")[0]

    def access_for(self, recipe: Recipe, access: PolicyAccess) -> PolicyAccess:
        """The same access, with which the recipe's networks are tried on the device that will run them."""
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
    """The names of the GPUs that torch sees. Listing them opens none."""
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
    policy, *other_policies = {policy_code(source.policies) for source in recipe.sources.values()}
    if other_policies:
        return object()  # It equals nothing. The task's own sources take turns, so no other task can run beside it.
    code = recipe.imports, policy, (recipe.env.id or "").rpartition(":")[0]
    return code if any(code) else None


class InferenceProcess(Supervisor[ChildProcess]):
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
        self.first_start: queue.SimpleQueue[Device | str] = queue.SimpleQueue()  # A string says why it has failed.
        self._attempts_left = 1
        self._has_started = False  # These two are of the present process.
        self._patience_seconds = 0.0
        self._fault = ""  # It says why the latest process has failed to start.
        super().__init__(name)

    def _arrange(self) -> bool:
        if not self._children and self._attempts_left and not self._is_closing:
            child = ChildProcess("rollpack.run.inference_process", 0, self._surroundings)
            self._children.append(child)
            self._attempts_left -= 1
            self._has_started, self._patience_seconds = False, START_UP_SECONDS
            with suppress(ConnectionError):  # The next read notices that it has died.
                child.connection.send(self._name)
                send_handle(child.connection, self._listener.fileno(), child.process.pid)
        return bool(self._children) and not self._is_closing

    def _answer(self, child: ChildProcess, message: Device | Alive | ReplacementWanted | str) -> None:
        if isinstance(message, Device):
            self._has_started, self._attempts_left = True, _ATTEMPTS_TO_RESTART
            self.first_start.put(message._replace(server_address=self._address))
        elif isinstance(message, Alive):
            self._patience_seconds = message.patience_seconds
        else:
            self._remove(child)
            if isinstance(message, str):
                self._fault = message

    def _patience_with(self, child: ChildProcess) -> float:
        return self._patience_seconds

    def _on_silence(self, child: ChildProcess) -> None:
        self._remove(child)
        self._note_loss("hangs")

    def _on_death(self, child: ChildProcess) -> None:
        self._note_loss(f"has ended ({self._remove(child)})")

    def _note_loss(self, fault: str) -> None:
        if not self._has_started:
            self._fault = f"its process {fault}"
        elif not self._is_closing:
            log.warning("The inference process of %s %s. Another takes its place.", self._name, fault)

    def _on_end(self, error: BaseException | None) -> None:
        self.first_start.put(f"{self._name} cannot start ({error or self._fault})")
        self._listener.close()
        for child in self._children:
            child.end()
