"""Turns a network's distribution parameters into actions, and into the log-probability of the behaviour used."""

import math
from typing import NamedTuple

import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.spaces import Arrays, Space, Spec
from rollpack.errors import InputError
from rollpack.policies.base import Exploration
from rollpack.policies.random import LOG_SQRT_2PI, RandomActions

_LOG_DEVIATION_RANGE = math.log(1e-4), math.log(1e4)  # as Sample Factory clamps it


class Categorical:
    def __init__(self, spec: Spec, logits: np.ndarray, exploration: Exploration) -> None:
        self._spec, self._first = spec, 0 if spec.low is None else spec.low
        if exploration.deterministic:
            self._log_probs = np.full(logits.shape, -np.inf)
            self._log_probs[np.arange(len(logits)), logits.argmax(axis=1)] = 0
        else:
            shifted = (logits - logits.max(axis=1, keepdims=True)) / exploration.temperature
            self._log_probs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    def sample(self, uniforms: np.ndarray) -> np.ndarray:
        cumulative = np.exp(self._log_probs).cumsum(axis=1)
        chosen = (cumulative[:, :-1] <= uniforms * cumulative[:, -1:]).sum(axis=1)
        return (chosen + self._first).astype(self._spec.dtype)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        return self._log_probs[np.arange(len(actions)), actions - self._first]


class Gaussian:
    """Its parameters are the means, then the logarithms of the deviations."""

    def __init__(self, spec: Spec, parameters: np.ndarray, exploration: Exploration) -> None:
        self._dtype, size = spec.dtype, spec.shape[0]
        self._means = parameters[:, :size]
        self._deviations: np.ndarray | None
        if exploration.deterministic:
            self._deviations = np.full(self._means.shape, exploration.noise) if exploration.noise else None
        else:
            low, high = _LOG_DEVIATION_RANGE
            deviations = np.exp(np.minimum(np.maximum(parameters[:, size:], low), high)) * exploration.temperature
            self._deviations = np.hypot(deviations, exploration.noise) if exploration.noise else deviations

    def sample(self, normals: np.ndarray) -> np.ndarray:
        return (self._means if self._deviations is None else self._means + self._deviations * normals).astype(
            self._dtype
        )

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        if self._deviations is None:
            return np.full(len(actions), np.nan)
        scaled = (actions - self._means) / self._deviations
        return (-0.5 * scaled * scaled - np.log(self._deviations)).sum(axis=1) - LOG_SQRT_2PI * actions.shape[1]


class _Head(NamedTuple):
    path: str
    spec: Spec
    parameters: slice
    noise: slice  # of the normal numbers if it is continuous, else of the uniform ones


def parameter_count(space: Space) -> int:
    if isinstance(space, tuple):
        return sum(map(parameter_count, space))
    if isinstance(space, Spec) and space.kind == "Discrete":
        low, high = space.bounds()
        return int(high - low) + 1
    if isinstance(space, Spec) and space.continuous and len(space.shape) == 1:
        return 2 * space.shape[0]
    raise InputError(
        f"This policy cannot act in the space {spaces.describe(space)}: it needs Discrete, a flat Box or a Tuple of them."
    )


class Behaviour:
    """Independent heads, one for each array of the action space, under an exploration rule."""

    def __init__(self, action_space: Space, exploration: Exploration) -> None:
        self._exploration = exploration
        self._heads: list[_Head] = []
        self.size = self.normals = self.uniforms = 0  # how many parameters and random numbers a step takes
        for path, spec in spaces.leaves(action_space, "actions").items():
            parameters = slice(self.size, self.size + parameter_count(spec))
            self.size = parameters.stop
            if spec.continuous:
                noise = slice(self.normals, self.normals + spec.shape[0])
                self.normals = noise.stop
            else:
                noise = slice(self.uniforms, self.uniforms + 1)
                self.uniforms = noise.stop
            self._heads.append(_Head(path, spec, parameters, noise))
        if exploration.noise and not self.normals:
            raise InputError("noise applies to continuous actions only. For discrete ones, use epsilon or temperature.")
        self._random = RandomActions(action_space) if exploration.epsilon else None
        if self._random:
            self.normals += self._random.size
            self.uniforms += self._random.size + 1

    def choose(self, parameters: np.ndarray, normals: np.ndarray, uniforms: np.ndarray) -> Arrays:
        parameters = parameters.astype(np.float64)
        actions: Arrays = {}
        distributions: list[Gaussian | Categorical] = []
        for head in self._heads:
            kind, numbers = (Gaussian, normals) if head.spec.continuous else (Categorical, uniforms)
            distributions.append(kind(head.spec, parameters[:, head.parameters], self._exploration))
            actions[head.path] = distributions[-1].sample(numbers[:, head.noise])
        if self._random:
            size = self._random.size
            explores = uniforms[:, -size - 1] < self._exploration.epsilon
            for path, random in self._random.sample(normals[:, -size:], uniforms[:, -size:]).items():
                actions[path][explores] = random[explores]
        logs = [each.log_prob(chosen) for each, chosen in zip(distributions, actions.values(), strict=True)]
        log_probs = sum(logs[1:], logs[0])
        if self._random:
            epsilon = self._exploration.epsilon
            with np.errstate(invalid="ignore"):  # NaN stays NaN: a mixture with a point mass has no density
                own = log_probs + math.log1p(-epsilon) if epsilon < 1 else -np.inf
                log_probs = np.logaddexp(own, self._random.log_prob(actions) + math.log(epsilon))
        return {**actions, "log_probs": log_probs}
