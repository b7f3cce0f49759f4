"""Turns a network's distribution parameters into actions, and gives their log-probabilities, exploration included."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Space, Spec
from rollpack.errors import InputError
from rollpack.policies.acting.maths import LOG_SQRT_2PI, NATIVE, Maths
from rollpack.policies.acting.randomness import RandomActions, joint_log_prob
from rollpack.policies.base import Exploration
from rollpack.policies.runtime.portable.functions import LOG_2

# Sample Factory clamps a deviation between 1e-4 and 1e4. These are the logarithms of those.
_LOG_DEVIATION_RANGE = -9.210340371976182, 9.210340371976184
# A logit this low gives a probability of exactly 0, and is still finite.
IMPOSSIBLE = -1e30

# The density of a noisy tanh is an integral. That is cut into pieces at these multiples of each deviation, so that it
# follows whichever factor is narrower.
_CUTS = np.array([-8, -5, -3, -1.5, 0, 1.5, 3, 5, 8])
# It is also cut where tanh bends.
_BENDS = np.array([-6, -4, -2.5, -1.5, -0.7, 0, 0.7, 1.5, 2.5, 4, 6])
# These are `np.polynomial.legendre.leggauss(4)`, written out because it calls LAPACK, which may round otherwise.
_NODES = np.array([-0.8611363115940526, -0.33998104358485626, 0.33998104358485626, 0.8611363115940526])
_WEIGHTS = np.array([0.34785484513745357, 0.6521451548625464, 0.6521451548625464, 0.34785484513745357])
_ALMOST_ONE = 1 - 1e-15


def choice_counts(spec: Spec) -> list[int]:
    """How many values each entry of a discrete array can take."""
    low, high = spec.bounds()
    return [int(count) + 1 for count in np.ravel(high - low)]


class Categorical:
    """A choice for each entry of an array. Its parameters are each entry's logits in turn."""

    def __init__(self, spec: Spec, exploration: Exploration, maths: Maths) -> None:
        self._spec = spec
        self._exploration = exploration
        self._maths = maths
        self._lowest = spec.bounds()[0].ravel()
        edges = np.cumsum([0, *choice_counts(spec)]).tolist()
        self._logits_of_entries = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
        self._starts_at_zero = not self._lowest.any()
        self._log_probs: list[np.ndarray] = []

    def sample(self, parameters: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        self._log_probs = [self._normalised(parameters[:, logits]) for logits in self._logits_of_entries]
        chosen = np.empty(uniforms.shape, self._spec.dtype)
        for entry, log_probs in enumerate(self._log_probs):
            cumulative = np.add.accumulate(self._maths.exp(log_probs), 1)
            thresholds = uniforms[:, entry, None] * cumulative[:, -1:]
            chosen[:, entry] = np.add.reduce(cumulative[:, :-1] <= thresholds, 1)
        return (chosen if self._starts_at_zero else chosen + self._lowest).reshape(len(chosen), *self._spec.shape)

    def _normalised(self, logits: np.ndarray) -> np.ndarray:
        if self._exploration.deterministic:
            is_best = np.arange(logits.shape[1]) == logits.argmax(axis=1)[:, None]
            return np.where(is_best, 0, -np.inf)
        shifted = logits - np.maximum.reduce(logits, 1, keepdims=True)
        if self._exploration.temperature != 1:
            shifted /= self._exploration.temperature
        return shifted - self._maths.log(self._maths.row_sums(self._maths.exp(shifted)))[:, None]

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        """The log-probabilities of these actions, under the parameters that `sample` was given last."""
        rows = np.arange(len(actions))
        chosen = actions.reshape(len(actions), -1)
        if not self._starts_at_zero:
            chosen = chosen - self._lowest
        return joint_log_prob([log_probs[rows, chosen[:, entry]] for entry, log_probs in enumerate(self._log_probs)])


class Gaussian:
    """A normal distribution for each entry of an array. Its parameters are the means, then the log deviations."""

    def __init__(self, spec: Spec, exploration: Exploration, maths: Maths) -> None:
        self._spec = spec
        self._exploration = exploration
        self._maths = maths
        self._size = math.prod(spec.shape)
        self.normal_count = self._size  # One step takes this many random numbers.
        self._means = np.zeros(0)
        self._deviations: np.ndarray | None = None

    def sample(self, parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        return self._draw(parameters, normals).astype(self._spec.dtype).reshape(len(normals), *self._spec.shape)

    def _draw(self, parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        self._means = parameters[:, : self._size]
        noise = self._exploration.noise
        if self._exploration.deterministic:
            self._deviations = np.full(self._means.shape, noise) if noise else None
        else:
            low, high = _LOG_DEVIATION_RANGE
            deviations = self._maths.exp(np.minimum(np.maximum(parameters[:, self._size :], low), high))
            deviations *= self._exploration.temperature
            self._deviations = self._maths.hypot(deviations, noise) if noise else deviations
        return self._means if self._deviations is None else self._means + self._deviations * normals

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        """The log-densities of these actions, under the parameters that `sample` was given last."""
        if self._deviations is None:  # The action is the mean, which has no density.
            return np.full(len(actions), np.nan)
        scaled = (actions.reshape(self._means.shape) - self._means) / self._deviations
        log_densities = -0.5 * scaled * scaled - self._maths.log(self._deviations)
        return self._maths.row_sums(log_densities) - LOG_SQRT_2PI * self._size


class SquashedGaussian(Gaussian):
    """A Gaussian through tanh, stretched over the action's bounds."""

    def __init__(self, spec: Spec, exploration: Exploration, maths: Maths) -> None:
        super().__init__(spec, exploration, maths)
        low, high = (bound.astype(np.float64).ravel() for bound in spec.bounds())
        self._centre = (high + low) / 2
        self._radius = (high - low) / 2
        self._log_radius = maths.log(self._radius)
        self._unsquashed = self._drawn = np.zeros(0)

    def _draw(self, parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        self._unsquashed = np.ascontiguousarray(super()._draw(parameters, normals))
        self._drawn = (self._centre + self._radius * self._maths.tanh(self._unsquashed)).astype(self._spec.dtype)
        return self._drawn

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        actions = actions.reshape(self._drawn.shape)
        # Near the bounds tanh cannot be inverted accurately. So for an action that was drawn here, and not swapped for
        # a random one, the value from before the tanh is used.
        inverted = self._maths.arctanh(((actions - self._centre) / self._radius).clip(-1 + 1e-7, 1 - 1e-7))
        values = np.where(actions == self._drawn, self._unsquashed, inverted)
        log_slopes = 2 * (LOG_2 - values - self._maths.logaddexp(0, -2 * values)) + self._log_radius
        return super().log_prob(values) - self._maths.row_sums(log_slopes)


class NoisySquashedGaussian(SquashedGaussian):
    """A squashed Gaussian with noise added to the action.

    Before the tanh, the noise would hardly move an action that is near its bounds.
    """

    def __init__(self, spec: Spec, exploration: Exploration, maths: Maths) -> None:
        super().__init__(spec, replace(exploration, noise=0.0), maths)
        self._noise = exploration.noise
        self.normal_count = 2 * self._size

    def _draw(self, parameters: np.ndarray, normals: np.ndarray) -> np.ndarray:
        return super()._draw(parameters, normals[:, : self._size]) + self._noise * normals[:, self._size :]

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        # Here the bounds are -1 and 1.
        values = (actions.reshape(self._means.shape) - self._centre) / self._radius
        noise = self._noise / self._radius
        if self._deviations is None:
            scaled = (values - self._maths.tanh(self._unsquashed)) / noise
            log_densities = -0.5 * scaled * scaled - self._maths.log(noise) - LOG_SQRT_2PI
        else:
            log_densities = _noisy_tanh_log_density(values, self._means, self._deviations, noise, self._maths)
        return self._maths.row_sums(log_densities - self._log_radius)


def _gaussian_for(spec: Spec, exploration: Exploration, squashed: bool, maths: Maths) -> Gaussian:
    if not squashed:
        return Gaussian(spec, exploration, maths)
    if exploration.noise:
        return NoisySquashedGaussian(spec, exploration, maths)
    return SquashedGaussian(spec, exploration, maths)


class _Head(NamedTuple):
    """The distribution of one array of the action, and which parameters and random numbers it takes."""

    distribution: Gaussian | Categorical
    parameters: slice
    noise: slice  # It is a slice of the normal numbers for a Gaussian, and otherwise of the uniform ones.


def parameter_count(space: Space) -> int:
    specs = trees.leaves(space)
    if any(spec.kind == "Box" and not spec.continuous for spec in specs):
        raise InputError(f"This policy cannot act in the space {spaces.describe(space)}, a Box of integers.")
    return sum(2 * math.prod(spec.shape) if spec.continuous else sum(choice_counts(spec)) for spec in specs)


def parameters_of_actions(action_space: Space, actions: Arrays) -> np.ndarray:
    """The parameters from which a deterministic `ActionChooser` takes these very actions."""
    parts = []
    for path, spec in spaces.specs_by_path(action_space, "actions").items():
        values = actions[path].reshape(len(actions[path]), -1)
        if spec.continuous:
            parts += [values, np.zeros_like(values)]
            continue
        for entry, count in zip((values - spec.bounds()[0].ravel()).T, choice_counts(spec), strict=True):
            is_chosen = entry[:, None] == np.arange(count)
            if not is_chosen.any(axis=1).all():
                raise InputError(f"The policy gave an action that is not in {spaces.describe(action_space)}.")
            parts.append(is_chosen)
    return np.concatenate(parts, axis=1, dtype=np.float64)


class _AllowedActions:
    """Random actions among those that a mask allows. It can take the place of `RandomActions`."""

    def __init__(self, action_space: Space, allowed: np.ndarray, maths: Maths) -> None:
        assert isinstance(action_space, Spec), "only a single array of choices has a mask"
        self._choice = Categorical(action_space, Exploration(), maths)
        self._logits = np.where(allowed, 0, IMPOSSIBLE)

    def sample(self, _normals: np.ndarray, uniforms: np.ndarray) -> Arrays:
        return {"actions": self._choice.sample(self._logits, uniforms)}

    def log_prob(self, actions: Arrays) -> np.ndarray:
        return self._choice.log_prob(actions["actions"])


class ActionChooser:
    """Chooses each array of the action independently. With the chance epsilon, the whole action is random instead."""

    def __init__(
        self, action_space: Space, exploration: Exploration, squashed: bool = False, maths: Maths = NATIVE
    ) -> None:
        self._maths = maths
        self._action_space = action_space
        self._epsilon = exploration.epsilon
        self._heads: dict[str, _Head] = {}
        # One step takes this many parameters and random numbers.
        self.parameter_count = 0
        self.normal_count = 0
        self.uniform_count = 0
        for path, spec in spaces.specs_by_path(action_space, "actions").items():
            parameters = slice(self.parameter_count, self.parameter_count + parameter_count(spec))
            self.parameter_count = parameters.stop
            if spec.continuous:
                gaussian = _gaussian_for(spec, exploration, squashed, maths)
                noise = slice(self.normal_count, self.normal_count + gaussian.normal_count)
                self._heads[path] = _Head(gaussian, parameters, noise)
                self.normal_count = noise.stop
            else:
                noise = slice(self.uniform_count, self.uniform_count + math.prod(spec.shape))
                self._heads[path] = _Head(Categorical(spec, exploration, maths), parameters, noise)
                self.uniform_count = noise.stop
        if exploration.noise and not self.normal_count:
            raise InputError("noise applies to continuous actions only. For discrete ones, use epsilon or temperature.")
        self._random = RandomActions(action_space, maths) if self._epsilon else None
        if self._random:
            # After the heads' numbers come one that decides whether to explore, and then those of the random action.
            self.normal_count += self._random.size
            self.uniform_count += 1 + self._random.size

    def choose(
        self, parameters: np.ndarray, normals: np.ndarray, uniforms: np.ndarray, allowed: np.ndarray | None = None
    ) -> Arrays:
        """Draws an action for each row, and gives it with its `log_probs`.

        `allowed` has a flag for each logit. Neither the policy nor exploration takes a choice that it rules out.
        """
        parameters = parameters.astype(np.float64)
        random: RandomActions | _AllowedActions | None = self._random
        if allowed is not None:
            parameters = np.where(allowed, parameters, IMPOSSIBLE)
            random = _AllowedActions(self._action_space, allowed, self._maths) if random else None
        actions: Arrays = {}
        for path, head in self._heads.items():
            numbers = normals if isinstance(head.distribution, Gaussian) else uniforms
            actions[path] = head.distribution.sample(parameters[:, head.parameters], numbers[:, head.noise])
        if self._random and random:
            size = self._random.size
            explores = uniforms[:, -size - 1] < self._epsilon
            for path, random_actions in random.sample(normals[:, -size:], uniforms[:, -size:]).items():
                actions[path][explores] = random_actions[explores]
        log_probs = joint_log_prob([head.distribution.log_prob(actions[path]) for path, head in self._heads.items()])
        if self._random and random:
            from_network = log_probs + self._maths.log1p_of_number(-self._epsilon) if self._epsilon < 1 else -np.inf
            from_chance = random.log_prob(actions) + self._maths.log_of_number(self._epsilon)
            # If the network's action is a mean, it has no density, and neither has the mixture. NaN then stays NaN.
            with np.errstate(invalid="ignore"):
                log_probs = self._maths.logaddexp(from_network, from_chance)
        return {**actions, "log_probs": self._maths.as_stored(log_probs)}


def _noisy_tanh_log_density(
    values: np.ndarray, means: np.ndarray, deviations: np.ndarray, noise: np.ndarray, maths: Maths
) -> np.ndarray:
    """The log-density of `tanh(means + deviations * z) + noise * w` at `values`, for standard normal z and w.

    There is no closed form, so it integrates over the number that went into the tanh, by Gauss-Legendre quadrature.
    """
    values, means, deviations, noise = (
        array[..., None] for array in np.broadcast_arrays(values, means, deviations, noise)
    )
    around_the_mean = means + deviations * _CUTS
    around_the_value = maths.arctanh((values + noise * _CUTS).clip(-_ALMOST_ONE, _ALMOST_ONE))
    bends = np.broadcast_to(_BENDS, (*values.shape[:-1], len(_BENDS)))
    cuts = np.sort(np.concatenate([around_the_mean, around_the_value, bends], axis=-1), axis=-1)

    half_widths = np.repeat(np.diff(cuts) / 2, len(_NODES), axis=-1)
    pieces = cuts.shape[-1] - 1
    points = np.repeat(cuts[..., :-1], len(_NODES), axis=-1) + half_widths * np.tile(1 + _NODES, pieces)
    exponents = -0.5 * (((points - means) / deviations) ** 2 + ((values - maths.tanh(points)) / noise) ** 2)
    exponents[half_widths == 0] = -np.inf
    # Taking out the largest exponent keeps a value far in the tail from having a density of zero.
    largest = exponents.max(axis=-1, keepdims=True)
    total = maths.row_sums(half_widths * np.tile(_WEIGHTS, pieces) * maths.exp(exponents - largest))[..., None]
    return (largest + maths.log(total / (2 * math.pi * deviations * noise)))[..., 0]
