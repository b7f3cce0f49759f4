"""Random actions: the `random` policy, and what epsilon-greedy exploration mixes in."""

import math
from typing import Any

import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.layout import Column
from rollpack.dataset.spaces import Arrays, Space, Spec
from rollpack.errors import InputError
from rollpack.policies.base import ActorRequest, Exploration
from rollpack.policies.noise import Noise

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class _RandomArray:
    """Uniform between two bounds, exponential from one, and standard normal without any."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.low, self.high = (bound.astype(np.float64).ravel() for bound in spec.bounds())
        self.from_low, self.from_high = np.isfinite(self.low), np.isfinite(self.high)
        self.bounded = self.from_low & self.from_high
        self.edge = np.where(self.from_low, self.low, np.where(self.from_high, self.high, 0))
        self.width = np.where(self.bounded, self.high - self.low + (not spec.continuous), 1)

    def sample(self, normals: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        values = self.edge + self.width * uniforms
        if not self.bounded.all():
            one_sided = self.edge + np.where(self.from_low, -1, 1) * np.log1p(-uniforms)
            values = np.where(self.bounded, values, np.where(self.from_low | self.from_high, one_sided, normals))
        if not self.spec.continuous:
            values = np.minimum(np.floor(values), self.high)
        return values.astype(self.spec.dtype).reshape(len(values), *self.spec.shape)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        values = actions.reshape(len(actions), -1).astype(np.float64)
        # A dimension whose bounds coincide is a certainty.
        logs = np.broadcast_to(-np.log(np.where(self.width > 0, self.width, 1)), values.shape)
        if not self.bounded.all():
            tails = np.where(self.from_low | self.from_high, -abs(values - self.edge), -0.5 * values**2 - LOG_SQRT_2PI)
            logs = np.where(self.bounded, logs, tails)
        return np.where((values >= self.low) & (values <= self.high), logs, -np.inf).sum(axis=1)


class RandomActions:
    def __init__(self, action_space: Space) -> None:
        self._arrays = {path: _RandomArray(spec) for path, spec in spaces.leaves(action_space, "actions").items()}
        self.size = sum(len(array.low) for array in self._arrays.values())

    def sample(self, normals: np.ndarray, uniforms: np.ndarray) -> Arrays:
        """Each argument has `size` columns."""
        actions, start = {}, 0
        for path, array in self._arrays.items():
            stop = start + len(array.low)
            actions[path] = array.sample(normals[:, start:stop], uniforms[:, start:stop])
            start = stop
        return actions

    def log_prob(self, actions: Arrays) -> np.ndarray:
        logs = [array.log_prob(actions[path]) for path, array in self._arrays.items()]
        return sum(logs[1:], logs[0])


class RandomActor:
    tile = 1

    def __init__(self, request: ActorRequest) -> None:
        self.columns: dict[str, Column] = {}
        self._actions = RandomActions(request.action_space)
        self._noise = Noise(request.lanes, self._actions.size, self._actions.size)

    def begin(self, lane: int, seed: int) -> None:
        self._noise.begin(lane, seed)

    def forget(self, lanes: np.ndarray) -> None:
        """It has no memory."""

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        actions = self._actions.sample(*self._noise.draw(lanes))
        return {**actions, "log_probs": self._actions.log_prob(actions)}


class RandomPolicy:
    training_return = None

    @property
    def trained_on(self) -> dict[str, Any]:
        return {}

    def actor(self, request: ActorRequest) -> RandomActor:
        if request.extras:
            raise InputError(f"The random policy has no network, so record.{min(request.extras)} must be off.")
        if request.exploration != Exploration():
            raise InputError("The random policy takes none of deterministic, epsilon, noise and temperature.")
        return RandomActor(request)

    def libraries(self, device: str) -> list[str]:
        return []
