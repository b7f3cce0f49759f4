"""Each episode's own random numbers, and the random actions that `random` and `epsilon` make of them."""

import functools
from typing import Any

import numpy as np

from rollpack.common.global_generators import derived_seed
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Space, Spec
from rollpack.policies.acting.maths import LOG_SQRT_2PI, NATIVE, Maths

# Numbers are drawn for this many steps at a time. That decides their order, so changing it changes every dataset.
_BLOCK_STEPS = 64


class EpisodeGenerator(np.random.Generator):
    """An episode's own generator, with which a loaded policy draws the very numbers that a collection would.

    It gives what `np.random.default_rng(noise_seed)` does. But it also holds what a collection keeps in a lane.

    Attributes:
        noise_seed: The episode's seed.
        drawn_ahead: The unused rows of the latest block, for each count of normal and of uniform numbers in a step.
        has_begun: Whether a function's episode has taken that seed. Any further episode gets another.
        for_exploration: The generator of `epsilon` and `noise`, for a policy that is a function.
    """

    noise_seed: int
    drawn_ahead: dict[tuple[int, int], np.ndarray]
    has_begun = False

    @classmethod
    def of(cls, noise_seed: int) -> "EpisodeGenerator":
        generator = cls(np.random.PCG64(noise_seed))
        generator.noise_seed, generator.drawn_ahead = noise_seed, {}
        return generator

    @functools.cached_property
    def for_exploration(self) -> "EpisodeGenerator":
        return self.of(exploration_seed(self.noise_seed))

    def spawn(self, n_children: int) -> list[np.random.Generator]:
        """Gives plain generators, since they are not the episode's own."""
        return np.random.Generator(self.bit_generator).spawn(n_children)

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the class and the attributes, which NumPy's own pickle would drop."""
        return EpisodeGenerator, (self.bit_generator,), vars(self)

    def __setstate__(self, attributes: Any) -> None:
        vars(self).update(attributes)


def exploration_seed(noise_seed: int) -> int:
    """With a function's own seed, exploration would draw the very numbers that the function draws."""
    return derived_seed(noise_seed, "exploration")


class EpisodeRandomNumbers:
    """The random numbers of each lane. They follow from its episode's seed, whichever lane or worker runs that."""

    def __init__(self, lanes: int, normal_count: int, uniform_count: int, maths: Maths = NATIVE) -> None:
        """Makes room for the given counts of numbers for each step."""
        self._normal_count = normal_count
        self._maths = maths
        self._blocks = np.zeros((lanes, _BLOCK_STEPS, normal_count + uniform_count))
        self._rows = self._blocks.reshape(lanes * _BLOCK_STEPS, normal_count + uniform_count)
        self._next_rows = np.arange(lanes) * _BLOCK_STEPS  # Each lane's next numbers are in this one of `_rows`.
        self._generators: dict[int, np.random.Generator] = {}

    def begin(self, lane: int, seed: int) -> None:
        self._generators[lane] = np.random.Generator(np.random.PCG64(seed))
        self._refill(lane)

    def draw(self, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One step's standard normal numbers, and its uniform ones in [0, 1), with a row for each lane."""
        if len(lanes) == 1:  # Plain numbers are quicker than arrays of one.
            lane = lanes.item()
            row = self._next_rows.item(lane)
            rows = self._rows[row : row + 1].copy()
            self._next_rows[lane] = row + 1
            used_up = [] if (row + 1) % _BLOCK_STEPS else [lane]
        else:
            positions = self._next_rows.take(lanes)
            rows = self._rows.take(positions, axis=0)
            positions += 1
            self._next_rows[lanes] = positions
            used_up = lanes[positions % _BLOCK_STEPS == 0].tolist()
        for lane in used_up:
            self._refill(lane)
        return rows[:, : self._normal_count], rows[:, self._normal_count :]

    def take_next_from(self, rng: np.random.Generator, lanes: np.ndarray) -> None:
        """Has the next `draw` for these lanes give numbers from `rng`. They need not have begun."""
        width = self._rows.shape[1]
        if isinstance(rng, EpisodeGenerator):
            counts = self._normal_count, width - self._normal_count
            rows = rng.drawn_ahead.get(counts, np.empty((0, width)))
            while len(rows) < len(lanes):
                rows = np.concatenate([rows, self._filled(np.empty((_BLOCK_STEPS, width)), rng)])
            rng.drawn_ahead[counts] = rows[len(lanes) :]
        else:
            rows = self._filled(np.empty((len(lanes), width)), rng)
        self._next_rows[lanes] = first_rows = lanes * _BLOCK_STEPS
        self._rows[first_rows] = rows[: len(lanes)]

    def _refill(self, lane: int) -> None:
        self._filled(self._blocks[lane], self._generators[lane])
        self._next_rows[lane] = lane * _BLOCK_STEPS

    def _filled(self, block: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        normals, uniforms = block[:, : self._normal_count], block[:, self._normal_count :]
        if normals.size:
            normals[:] = self._maths.standard_normal(generator, normals.shape)
        if uniforms.size:
            uniforms[:] = generator.random(uniforms.shape)
        return block


def joint_log_prob(log_probs: list[np.ndarray]) -> np.ndarray:
    """The log-probability of independent choices together.

    Python's `sum` would start from 0, which turns a -0.0 into 0.0 and changes digests.
    """
    return functools.reduce(np.add, log_probs)


class _RandomArray:
    """Random values for one array of an action.

    An entry with two bounds is uniform, one with a single bound is exponential, and one with none is normal.
    """

    def __init__(self, spec: Spec, maths: Maths) -> None:
        self._spec = spec
        self._maths = maths
        self._low, self._high = (bound.astype(np.float64).ravel() for bound in spec.bounds())
        self.size = len(self._low)
        has_low, has_high = np.isfinite(self._low), np.isfinite(self._high)
        self._has_both_bounds = has_low & has_high
        self._is_uniform = bool(self._has_both_bounds.all())
        self._has_any_bound = has_low | has_high
        # Values are measured from the lower bound upwards, or else from the upper bound downwards.
        self._origin = np.where(has_low, self._low, np.where(has_high, self._high, 0))
        self._direction = np.where(has_low, 1, -1)
        widths = self._high - self._low if spec.continuous else self._high - self._low + 1
        self._width = np.where(self._has_both_bounds, widths, 1)
        # An entry whose two bounds are equal has only one possible value, so its probability is 1.
        self._uniform_log_probs = -maths.log(np.where(self._width > 0, self._width, 1))

    def sample(self, normals: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        values = self._origin + self._width * uniforms
        if not self._is_uniform:
            exponentials = -self._maths.log1p(-uniforms)
            unbounded = np.where(self._has_any_bound, self._origin + self._direction * exponentials, normals)
            values = np.where(self._has_both_bounds, values, unbounded)
        if not self._spec.continuous:
            values = np.minimum(np.floor(values), self._high)
        return values.astype(self._spec.dtype).reshape(len(values), *self._spec.shape)

    def log_prob(self, actions: np.ndarray) -> np.ndarray:
        values = actions.reshape(len(actions), -1).astype(np.float64)
        logs = self._uniform_log_probs
        if not self._is_uniform:
            unbounded = np.where(self._has_any_bound, -abs(values - self._origin), -0.5 * values**2 - LOG_SQRT_2PI)
            logs = np.where(self._has_both_bounds, logs, unbounded)
        return self._maths.row_sums(np.where((values >= self._low) & (values <= self._high), logs, -np.inf))


class RandomActions:
    """Draws actions from the whole action space, and gives their log-probabilities."""

    def __init__(self, action_space: Space, maths: Maths = NATIVE) -> None:
        specs = spaces.specs_by_path(action_space, "actions")
        self._arrays = {path: _RandomArray(spec, maths) for path, spec in specs.items()}
        self.size = sum(array.size for array in self._arrays.values())

    def sample(self, normals: np.ndarray, uniforms: np.ndarray) -> Arrays:
        """Turns random numbers into actions. Each argument has a row for each action, and `size` columns."""
        actions = {}
        start = 0
        for path, array in self._arrays.items():
            stop = start + array.size
            actions[path] = array.sample(normals[:, start:stop], uniforms[:, start:stop])
            start = stop
        return actions

    def log_prob(self, actions: Arrays) -> np.ndarray:
        return joint_log_prob([array.log_prob(actions[path]) for path, array in self._arrays.items()])
