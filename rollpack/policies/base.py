"""What the rollout loop asks of a policy."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rollpack.dataset.layout import Column
from rollpack.dataset.spaces import Arrays, Space


@dataclass(frozen=True)
class Exploration:
    deterministic: bool = False
    epsilon: float = 0.0
    noise: float = 0.0
    temperature: float = 1.0


@dataclass(frozen=True)
class ActorRequest:
    observation_space: Space
    action_space: Space
    exploration: Exploration = Exploration()
    extras: frozenset[str] = frozenset()  # which of distribution, values and rnn_state to record
    tile: int | None = None  # None for the network's default
    lanes: int = 1
    device: str = "cpu"
    tf32: bool = False


class Actor(Protocol):
    """A policy at work on several lanes, each with its own memory and noise."""

    def begin(self, lane: int, seed: int) -> None:
        """Starts an episode whose noise depends on `seed` alone."""

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        """By column path, with a row for each lane: the actions, `log_probs` and whatever else is recorded."""


class PolicyActor(Actor, Protocol):
    tile: int
    columns: dict[str, Column]  # those that it adds under infos/

    def forget(self, lanes: np.ndarray) -> None:
        """Zeroes recurrent state."""


class Policy(Protocol):
    """Loaded once, then pickled for the workers."""

    @property
    def trained_on(self) -> dict[str, Any]:
        """Defaults for the recipe's [env] table."""

    @property
    def training_return(self) -> float | None:
        """What it scored in training, if its files say."""

    def actor(self, request: ActorRequest) -> PolicyActor:
        """Raises InputError where the policy does not fit the spaces."""

    def libraries(self, device: str) -> list[str]:
        """The packages whose versions can change its results."""


class FilePolicy(Policy, Protocol):
    @property
    def config_sha256(self) -> str:
        """Of whatever besides the checkpoint can change an action."""


class Network(Protocol):
    """Maps observations (by column path) and `state` to `parameters`, the next `state` and perhaps `values`.

    Networks without memory have a `state_size` of 0, and neither take nor give a state.
    """

    state_size: int

    def __call__(self, inputs: Arrays) -> Arrays: ...
