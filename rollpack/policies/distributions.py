"""Turns a network's distribution parameters into actions, and into the log-probability of the behaviour used."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.spaces import Arrays, Space, Spec
from rollpack.errors import InputError
from rollpack.policies.base import Exploration
from rollpack.policies.random import LOG_SQRT_2PI, RandomActions

_LOG_DEVIATION_RANGE = math.log(1e-4), math.log(1e4)  # as Sample Factory clamps it


def _choices(spec: Spec) -> list[int]:
    """How many values each entry of a discrete array can take."""
    low, high = spec.bounds()
    return [int(count) + 1 for count in np.ravel(high - low)]


class Categorical:
    """A choice for each entry of an array. Its parameters are each entry's logits in turn."""

    def __init__(self, spec: Spec, exploration: Exploration) -> None:
        self._spec, self._exploration, self._first = spec, exploration, spec.bounds()[0].ravel()
        self._edges = np.cumsum([0, *_choices(spec)]).tolist()
        self._log_probs: list[np.ndarray] = []

    def sample(self, parameters: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        self._log_probs = [self._normalised(parameters[:, a:b]) for a, b in itertools.pairwise(self._edges)]
        chosen = np.empty(uniforms.shape, self._spec.dtype)
        for entry, log_probs in enumerate(self._log_probs):
            cumulative = np.exp(log_probs).cumsum(axis=1)
            chosen[:, entry] = (cumulative[:, :-1] <= uniforms[:, entry, None] * cumulative[:, -1:]).sum(axis=1)
        return (chosen + self._first).reshape(len(chosen), *self._spec.shape)

    def _normalised(self, logits: np.ndarray) -> np.ndarray:
        if self._exploration.deterministic:
            return np.where(np.arange(logits.shape[1]) == logits.argmax(axis=1)[:, None], 0, -np.inf)
        shifted = (logits - logits.max(axis=1, keepdims=True)) / self._exploration.temperature
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        """Under the parameters of the latest sample."""
        rows, chosen = np.arange(len(actions)), actions.reshape(len(actions), -1) - self._first
        logs = [log_probs[rows, chosen[:, entry]] for entry, log_probs in enumerate(self._log_probs)]
        return sum(logs[1:], logs[0])


class Gaussian:
    """Its parameters are the means, then the logarithms of the deviations."""

    def __init__(self, spec: Spec, exploration: Exploration) -> None:
        self._spec, self._exploration, self._size = spec, exploration, math.prod(spec.shape)
        self._means = np.zeros(0)
        self._deviations: np.ndarray | None = None

    def sample(self, parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        return self._draw(parameters, normals).astype(self._spec.dtype).reshape(len(normals), *self._spec.shape)

    def _draw(self, parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        self._means, noise = parameters[:, : self._size], self._exploration.noise
        if self._exploration.deterministic:
            self._deviations = np.full(self._means.shape, noise) if noise else None
        else:
            low, high = _LOG_DEVIATION_RANGE
            deviations = np.exp(np.minimum(np.maximum(parameters[:, self._size :], low), high))
            deviations *= self._exploration.temperature
            self._deviations = np.hypot(deviations, noise) if noise else deviations
        return self._means if self._deviations is None else self._means + self._deviations * normals

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        """Under the parameters of the latest sample."""
        if self._deviations is None:
            return np.full(len(actions), np.nan)
        scaled = (actions.reshape(self._means.shape) - self._means) / self._deviations
        return (-0.5 * scaled * scaled - np.log(self._deviations)).sum(axis=1) - LOG_SQRT_2PI * self._size


class SquashedGaussian(Gaussian):
    """A Gaussian through tanh, stretched over the action's bounds."""

    def __init__(self, spec: Spec, exploration: Exploration) -> None:
        super().__init__(spec, exploration)
        low, high = (bound.astype(np.float64).ravel() for bound in spec.bounds())
        self._centre, self._radius = (high + low) / 2, (high - low) / 2
        self._unsquashed = self._drawn = np.zeros(0)

    def _draw(self, parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        self._unsquashed = np.ascontiguousarray(super()._draw(parameters, normals))
        self._drawn = (self._centre + self._radius * np.tanh(self._unsquashed)).astype(self._spec.dtype)
        return self._drawn

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        actions = actions.reshape(self._drawn.shape)
        # Near the bounds tanh cannot be undone, so its own draws are taken as they were.
        undone = np.arctanh(((actions - self._centre) / self._radius).clip(-1 + 1e-7, 1 - 1e-7))
        values = np.where(actions == self._drawn, self._unsquashed, undone)
        log_slopes = 2 * (math.log(2) - values - np.logaddexp(0, -2 * values)) + np.log(self._radius)
        return super().log_prob(values) - log_slopes.sum(axis=1)


class _Head(NamedTuple):
    distribution: Gaussian | Categorical
    parameters: slice
    noise: slice  # of the normal numbers for a Gaussian, else of the uniform ones


def parameter_count(space: Space) -> int:
    specs = spaces.leaves(space, "").values()
    if any(spec.kind == "Box" and not spec.continuous for spec in specs):
        raise InputError(f"This policy cannot act in the space {spaces.describe(space)}, a Box of integers.")
    return sum(2 * math.prod(spec.shape) if spec.continuous else sum(_choices(spec)) for spec in specs)


class Behaviour:
    """Independent heads, one for each array of the action space, under an exploration rule."""

    def __init__(self, action_space: Space, exploration: Exploration, squashed: bool = False) -> None:
        self._exploration = exploration
        self._heads: dict[str, _Head] = {}
        self.size = self.normals = self.uniforms = 0  # how many parameters and random numbers a step takes
        for path, spec in spaces.leaves(action_space, "actions").items():
            parameters, entries = slice(self.size, self.size + parameter_count(spec)), math.prod(spec.shape)
            self.size = parameters.stop
            if spec.continuous:
                gaussian = (SquashedGaussian if squashed else Gaussian)(spec, exploration)
                self._heads[path] = _Head(gaussian, parameters, slice(self.normals, self.normals + entries))
                self.normals += entries
            else:
                noise = slice(self.uniforms, self.uniforms + entries)
                self._heads[path] = _Head(Categorical(spec, exploration), parameters, noise)
                self.uniforms += entries
        if exploration.noise and not self.normals:
            raise InputError("noise applies to continuous actions only. For discrete ones, use epsilon or temperature.")
        self._random = RandomActions(action_space) if exploration.epsilon else None
        if self._random:
            self.normals += self._random.size
            self.uniforms += self._random.size + 1

    def choose(self, parameters: np.ndarray, normals: np.ndarray, uniforms: np.ndarray) -> Arrays:
        parameters = parameters.astype(np.float64)
        actions: Arrays = {}
        for path, head in self._heads.items():
            numbers = normals if isinstance(head.distribution, Gaussian) else uniforms
            actions[path] = head.distribution.sample(parameters[:, head.parameters], numbers[:, head.noise])
        if self._random:
            size = self._random.size
            explores = uniforms[:, -size - 1] < self._exploration.epsilon
            for path, random in self._random.sample(normals[:, -size:], uniforms[:, -size:]).items():
                actions[path][explores] = random[explores]
        logs = [head.distribution.log_prob(actions[path]) for path, head in self._heads.items()]
        log_probs = sum(logs[1:], logs[0])
        if self._random:
            epsilon = self._exploration.epsilon
            with np.errstate(invalid="ignore"):  # NaN stays NaN: a mixture with a point mass has no density
                own = log_probs + math.log1p(-epsilon) if epsilon < 1 else -np.inf
                log_probs = np.logaddexp(own, self._random.log_prob(actions) + math.log(epsilon))
        return {**actions, "log_probs": log_probs}
