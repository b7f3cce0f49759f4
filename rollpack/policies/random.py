"""The policy `random`."""

from typing import Any

import numpy as np

from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.errors import InputError, require
from rollpack.policies.acting.chunks import GIVES_ONE_ACTION
from rollpack.policies.acting.maths import maths_for
from rollpack.policies.acting.randomness import EpisodeRandomNumbers, RandomActions
from rollpack.policies.base import ActorRequest, Exploration, NoDistributionError


class RandomActor:
    """Draws each action from the whole action space, whatever it observes."""

    tile = 1

    def __init__(self, request: ActorRequest) -> None:
        self.columns: dict[str, Column] = {}
        self._maths = maths = maths_for(request.portable)
        self._actions = RandomActions(request.action_space, maths)
        self._random_numbers = EpisodeRandomNumbers(request.lanes, self._actions.size, self._actions.size, maths)

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._random_numbers.begin(lane, noise_seed)

    def forget(self, lanes: np.ndarray) -> None:
        """Does nothing, as there is no memory to clear."""

    def memories(self, lanes: np.ndarray) -> list[Any]:
        return [None] * len(lanes)

    def resume(self, lanes: np.ndarray, memories: list[Any], rng: np.random.Generator) -> None:
        self._random_numbers.take_next_from(rng, lanes)

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        normals, uniforms = self._random_numbers.draw(lanes)
        actions = self._actions.sample(normals, uniforms)
        return {**actions, "log_probs": self._maths.as_stored(self._actions.log_prob(actions))}


class RandomPolicy:
    """The policy `random`, which fits any environment."""

    training_env = None
    training_return = None

    def actor(self, request: ActorRequest) -> RandomActor:
        require(not request.chunk, f"The random policy {GIVES_ONE_ACTION}")
        if request.extras:
            raise InputError(f"The random policy has no network, so record.{min(request.extras)} must be off.")
        if request.exploration != Exploration():
            error = NoDistributionError if request.exploration.deterministic else InputError
            raise error("The random policy takes none of deterministic, epsilon, noise and temperature.")
        return RandomActor(request)

    def libraries(self, device: str) -> list[str]:
        return []
