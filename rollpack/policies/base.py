"""What rollpack asks of an actor, of a policy, and of a format of saved policies.

tests/policies/test_conformance.py holds every actor to it.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays, Space
from rollpack.errors import InputError, abridged, require, suggestion

# What a network gives, where its files do not say.
OutputKind: TypeAlias = Literal[
    "logits", "probabilities", "q_values", "gaussian", "squashed_gaussian", "actions", "unit_actions"
]


class NoDistributionError(InputError):
    """A policy was asked to be deterministic, but has no distribution whose best action could be taken."""


@dataclass(frozen=True)
class Exploration:
    """How far a policy's actions depart from its best ones. The fields are the recipe keys of the same names."""

    deterministic: bool = False
    epsilon: float = 0.0
    noise: float = 0.0
    temperature: float = 1.0


def _no_environment(_lane: int) -> Any:
    raise RuntimeError("This actor was made without a simulator.")


@dataclass(frozen=True)
class ActorRequest:
    """All that a policy needs to know to make an actor."""

    observation_space: Space
    action_space: Space
    exploration: Exploration = Exploration()
    extras: frozenset[str] = frozenset()  # These are to be recorded: any of "distribution", "values" and "rnn_state".
    tile: int | None = None  # None lets the actor choose.
    lanes: int = 1
    device: str = "cpu"
    server_address: str = ""  # The device's inference process listens here.
    stands_in_for_a_gpu: bool = False  # The tile that this CPU settles is for the GPUs of a cluster's nodes.
    tf32: bool = False
    portable: bool = False  # It is set only for `random`, and for a format that says it `can_be_portable`.
    copy_for_each_episode: bool = False  # This is for a policy written in Python, which may keep state in itself.
    outputs: OutputKind | None = None
    output_names: tuple[str, ...] = ()  # If there are any, a network's other outputs are ignored.
    chunk: int | None = None  # The policy gives several actions at once, and this many of them are taken.
    frame_stack: int = 0  # If it is not 0, the first axis of each array of an observation counts this many frames.
    environment: Callable[[int], Any] = _no_environment  # It gives a lane's environment, once its episode has begun.
    surroundings: Callable[[], AbstractContextManager[Any]] = nullcontext  # A policy in Python is called inside this.
    has_action_masks: bool = False  # The environments have the method `action_masks`.

    def of_the_network_alone(self) -> "ActorRequest":
        """The request without what belongs to one worker. It can be pickled, and is the same for all of them."""
        return replace(self, lanes=1, server_address="", environment=_no_environment)


@dataclass(frozen=True)
class TrainingEnv:
    """What a policy asks of its environment. Most of that is what its files say about where it was trained."""

    id: str | None = None
    keys: dict[str, Any] = field(default_factory=dict)  # These are values for [env]. A task family uses those it has.
    notice: str | None = None  # It is given as a warning if the recipe leaves the choice of environment to `id`.
    # The task was made with these values of [env], which go by dotted name, such as "kwargs.g". They apply wherever the
    # recipe sets none. None stands for a value that the recipe must give, since the files have none that can be used.
    settings: dict[str, Any] = field(default_factory=dict)


class Actor(Protocol):
    """Chooses actions for several lanes. Each lane has its own memory and its own random numbers."""

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        """Starts an episode on a lane. Nothing that the lane did before may affect it."""

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        """Returns the actions, `log_probs` and whatever else is recorded, by column path, with a row for each lane.

        A lane's row must not depend on which other lanes are acting.
        """


class PolicyActor(Actor, Protocol):
    """An actor as a policy makes it, before a task family wraps it."""

    tile: int
    columns: dict[str, Column]  # It adds these under infos/.

    def forget(self, lanes: np.ndarray) -> None:
        """Clears these lanes' recurrent state, and drops what is left of their chunks, in the middle of an episode."""

    def memories(self, lanes: np.ndarray) -> list[Any]:
        """What each lane remembers of its episode, or None if nothing. Later steps leave that as it is."""

    def resume(self, lanes: np.ndarray, memories: list[Any], rng: np.random.Generator) -> None:
        """Readies lanes for one step, in the place of `begin`. That step's random numbers come from `rng`.

        A memory of None begins an episode.
        """


class Policy(Protocol):
    """A way of acting, which makes an actor for each worker. It is loaded once, and then pickled for them."""

    @property
    def training_env(self) -> TrainingEnv | None:
        """Where it was trained, or None for a policy that was not."""

    @property
    def training_return(self) -> float | None:
        """What it scored in training, if its files say."""

    def actor(self, request: ActorRequest) -> PolicyActor:
        """Makes an actor, or raises InputError where the policy does not fit the spaces."""

    def libraries(self, device: str) -> list[str]:
        """The packages whose versions can change its results."""


class SavedPolicy(Policy, Protocol):
    """A policy that was loaded from files."""

    @property
    def config_sha256(self) -> str:
        """A hash of everything besides the checkpoint that can change an action."""


@runtime_checkable
class Translatable(Protocol):
    """A policy that may have a faster form, once its environment is known."""

    def translated_for(self, request: ActorRequest) -> Policy:
        """What workers get in its place. That need only serve requests with the same spaces and extras."""


class ScoresToReach(NamedTuple):
    """The last episodes of training. A policy that falls far short of them is not being run as it was trained."""

    returns: list[float]
    longest_episode: int
    advice: str


@runtime_checkable
class MayNeedNormaliser(Protocol):
    """A policy whose observations may have been normalised in training, with statistics that it does not hold."""

    def check_normaliser(self, vec_normalize: bool | None) -> ScoresToReach | None:
        """Raises InputError if it lacks them. It returns scores if only playing can show whether it does."""


class BatchFunction(Protocol):
    """A network as an actor calls it, on a batch of rows.

    It maps observations (by column path) and `state` to `parameters`, the next `state` and perhaps `values`.
    `parameters` are those of the action distribution; see acting/distributions.py. A network without memory has a
    `state_size` of 0, and neither takes nor gives a state. One that rules out choices also gives `allowed`.

    For a request with a `chunk`, each output but the state has a second axis of that length, which counts steps.
    """

    state_size: int

    def __call__(self, inputs: Arrays) -> Arrays: ...


class LocalPolicy(NamedTuple):
    """The policy that a path on this machine stands for."""

    folder: Path  # It holds all of the policy's files.
    checkpoint: str | None = None  # It is set if the path singles out one checkpoint.
    policy_index: int | None = None  # It is set if the path singles out one policy of a population.


class PolicyFormat(ABC):
    """A format of saved policies, which recognises its files and loads them. Register it in `formats.FORMATS`.

    A subclass needs `description`, `suffixes` and `load`. The defaults suit a policy that is a single file.

    `files` always lists a folder or a Hub repository, as relative paths with forward slashes. `where` names that place
    in messages.
    """

    description: str  # It completes the sentence "A policy can be ...".
    # Its checkpoints have these. If other files may too, as with .json, also override `checkpoints` to leave those out.
    suffixes: tuple[str, ...]
    nested_folders: tuple[str, ...] = ()  # A listing goes one folder deep, and two into folders of these names.
    can_be_portable = False  # If true, its policies must honour `ActorRequest.portable`, or refuse it.
    most_bytes: int | None = None  # A larger file cannot be one of its own, and is refused without being read.

    @abstractmethod
    def load(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> SavedPolicy:
        """Makes a policy of a checkpoint.

        `content` is the checkpoint, already read. Code that the files name may run only if `trust` is true.
        """

    def recognises(self, name: str, content: bytes) -> bool:
        """Whether this file is one of its checkpoints."""
        return name.endswith(self.suffixes)

    def require_small_enough(self, path: Path) -> None:
        size = path.stat().st_size
        if self.most_bytes is not None and size > self.most_bytes:
            raise InputError(
                f"{path} has {size / 1e9:.1f} GB, but {self.description} can have {self.most_bytes / 1e9:.1f} GB at "
                "most. Check that it is the right file, or export a smaller model."
            )

    def checkpoints(self, files: list[str]) -> list[str]:
        return [file for file in files if file.endswith(self.suffixes) and "/" not in file]

    def recognises_folder(self, files: list[str]) -> bool:
        return bool(self.checkpoints(files))

    def locate(self, path: Path) -> LocalPolicy | None:
        """The policy that an existing file or folder stands for, or None if it is not of this format."""
        if path.is_dir():
            return LocalPolicy(path) if self.recognises_folder(os.listdir(path)) else None
        return LocalPolicy(path.parent, path.name) if path.name.endswith(self.suffixes) else None

    def choose(self, files: list[str], request: str | None, policy_index: int, where: str) -> str:
        """The checkpoint to load. `request` is the recipe's `checkpoint`, which is None unless the user has set it."""
        require(not policy_index, f"{where} has one policy. Remove --policy-index")
        checkpoints = self.checkpoints(files)
        if request is None or request == "latest":
            require(
                len(checkpoints) == 1, f"{where} holds several. Pass --checkpoint with one of: {abridged(checkpoints)}"
            )
            return checkpoints[0]
        if request not in checkpoints:
            raise InputError(
                f"{where} has no {request}.{suggestion(request, checkpoints)} It has {abridged(checkpoints)}."
            )
        return request

    def companions(self, files: list[str], checkpoint: str, content: bytes, where: str) -> dict[str, str]:
        """The other files that a checkpoint needs. `load` gets each one, and a dataset keeps it, under its key here."""
        return {}

    def milestones(self, files: list[str], policy_index: int, where: str) -> dict[str, int]:
        """The checkpoints that were saved along the way, with the training steps of each. There is at least one."""
        raise InputError(f"{where} has no milestones. Choose one checkpoint.")

    def is_milestone(self, checkpoint: str) -> bool:
        return False

    def training_steps(self, checkpoint: str, fetch: Callable[[str], Path]) -> int | None:
        """How long a checkpoint was trained, if known. Prefer its name to its content, as `fetch` may download it."""
        return None
