"""What the rollout loop asks of a policy. tests/policies/test_conformance.py holds every actor to it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays, Space

# What a network gives, where its files do not say.
OutputKind: TypeAlias = Literal[
    "logits", "probabilities", "q_values", "gaussian", "squashed_gaussian", "actions", "unit_actions"
]


@dataclass(frozen=True)
class Exploration:
    """The recipe keys of the same names."""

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
    tf32: bool = False
    portable: bool = False  # It is set only for `random`, and for a format that says it `can_be_portable`.
    copy_for_each_episode: bool = False  # This is for a policy written in Python, which may keep state in itself.
    outputs: OutputKind | None = None
    output_names: tuple[str, ...] = ()  # If there are any, a network's other outputs are ignored.
    frame_stack: int = 0  # If it is not 0, the first axis of each array of an observation counts this many frames.
    environment: Callable[[int], Any] = _no_environment  # It gives a lane's environment, once its episode has begun.
    surroundings: Callable[[], AbstractContextManager[Any]] = nullcontext  # A policy in Python is called inside this.
    has_action_masks: bool = False  # The environments have the method `action_masks`.

    def of_the_network_alone(self) -> "ActorRequest":
        """Without what belongs to one worker. It can be pickled, and is the same for all workers of a source."""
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
        """Clears these lanes' recurrent state in the middle of an episode."""


class Policy(Protocol):
    """It is loaded once, and then pickled for the workers."""

    @property
    def training_env(self) -> TrainingEnv | None:
        """It is None for a policy that was not trained."""

    @property
    def training_return(self) -> float | None:
        """What it scored in training, if its files say."""

    def actor(self, request: ActorRequest) -> PolicyActor:
        """Raises InputError where the policy does not fit the spaces."""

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


class Network(Protocol):
    """Maps observations (by column path) and `state` to `parameters`, the next `state` and perhaps `values`.

    `parameters` are those of the action distribution; see acting/distributions.py. A network without memory has a
    `state_size` of 0, and neither takes nor gives a state. One that rules out choices also gives `allowed`.
    """

    state_size: int

    def __call__(self, inputs: Arrays) -> Arrays: ...
