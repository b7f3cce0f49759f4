"""Batched inference whose result for a row does not depend on the other rows.

Numeric libraries choose kernels by batch size, which changes the last bits of a result. So rows always go through a
network in batches of one size, called tiles. A part-empty tile is padded. It runs as a smaller batch only after that
batch size has been seen to give the very same bits on a set of trial inputs.
"""

from abc import ABC, abstractmethod

import numpy as np

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Space, Spec
from rollpack.errors import InputError
from rollpack.policies.base import BatchFunction

_FEWEST_TRIAL_ROWS = 16
# These sizes (1, 2, 3, 4, 6, 8, 12 and so on) are few enough to check cheaply, and close enough to need little padding.
_BATCH_SIZES = sorted({factor * 2**power for power in range(13) for factor in (1, 3)})
_DRAWS_RANDOM_NUMBERS = (
    "It seems to draw random numbers of its own. Have it give logits or means, and rollpack will do the sampling. "
    "If another of its outputs is not sampled, name that in output_names. A policy that needs noise, as diffusion "
    "does, can be a plain function policy(observation, state, rng)."
)


class UnstableTileError(InputError):
    """The network's result for a row depends on the row's place in the tile."""


class BatchInvariantNetwork(ABC):
    """A network that takes any number of rows, and has been seen to keep them apart."""

    tile: int
    state_size: int
    trial_outputs: Arrays
    fell_back = False  # It is true if the default tile has failed that check, and 1 is used instead.

    @abstractmethod
    def __call__(self, inputs: Arrays) -> Arrays: ...


class TiledNetwork(BatchInvariantNetwork):
    """Runs a network in tiles. It first checks that a row's result does not depend on the rest of its tile."""

    def __init__(self, network: BatchFunction, observation_space: Space, tile: int, always_whole: bool = False) -> None:
        """Runs the check.

        With `always_whole`, no smaller batch is tried. That is for a GPU, and for outputs too coarse to show a
        rounding error.
        """
        self._network = network
        self.tile = tile
        self.state_size = network.state_size
        trial_rows = divide_rounding_up(_FEWEST_TRIAL_ROWS, tile) * tile
        self._trial_inputs = random_inputs(observation_space, network.state_size, trial_rows)
        self.trial_outputs = self._in_batches(self._trial_inputs, tile)
        self._is_exact_at = dict.fromkeys(_BATCH_SIZES if always_whole else [], False)

        # Reversing and rotating the rows gives nearly every one another place and other neighbours.
        order = np.roll(np.arange(trial_rows)[::-1], 1 + tile // 3)
        # One row is then left out, which shows a network that uses a statistic of the whole batch.
        order[0] = order[1]
        reordered = self._in_batches(_rows(self._trial_inputs, order), tile)
        if not _equal(reordered, _rows(self.trial_outputs, order)):
            remedy = "Pass --set tile=1." if tile > 1 else _DRAWS_RANDOM_NUMBERS
            raise UnstableTileError(f"In tiles of {tile}, the network gives other results for the same row. {remedy}")

    def __call__(self, inputs: Arrays) -> Arrays:
        rows_in_last_tile = _row_count(inputs) % self.tile or self.tile
        return self._in_batches(inputs, self.tile, self._smallest_exact_batch(rows_in_last_tile))

    def _smallest_exact_batch(self, rows: int) -> int:
        for size in _BATCH_SIZES:
            if size >= self.tile:
                break
            if size < rows:
                continue
            if size not in self._is_exact_at:
                self._is_exact_at[size] = _equal(self._in_batches(self._trial_inputs, size), self.trial_outputs)
            if self._is_exact_at[size]:
                return size
        return self.tile

    def _in_batches(self, inputs: Arrays, size: int, last_size: int | None = None) -> Arrays:
        """Runs batches of `size` rows. The last is padded to `last_size` rows, or else to `size`."""
        rows = _row_count(inputs)
        last_size = last_size or size
        if rows == last_size:
            return self._network(inputs)
        results = []
        for start in range(0, rows, size):
            is_last = start + size >= rows
            positions = np.arange(start, start + (last_size if is_last else size))
            results.append(self._network(_rows(inputs, positions)))
        return {name: np.concatenate([result[name] for result in results])[:rows] for name in results[0]}


def _row_count(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def _rows(arrays: Arrays, positions: np.ndarray) -> Arrays:
    """The rows at these positions.

    A position past the end repeats the last row, so that padding is never an impossible observation.
    """
    return {name: array.take(positions, axis=0, mode="clip") for name, array in arrays.items()}


def _equal(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(first[name], second[name], equal_nan=True) for name in first)


def random_inputs(observation_space: Space, state_size: int, rows: int) -> Arrays:
    random = np.random.default_rng(0)

    def draw(spec: Spec) -> np.ndarray:
        if spec.kind == "Text":
            return np.zeros(rows, spec.dtype)
        low, high = spec.bounds()
        shape = (rows, *spec.shape)
        values = random.standard_normal(shape) if spec.continuous else random.integers(0, 256, shape, np.uint8)
        return values.clip(low, high).astype(spec.dtype)

    inputs = {path: draw(spec) for path, spec in spaces.specs_by_path(observation_space, "observations").items()}
    if state_size:
        inputs["state"] = random.uniform(-1, 1, (rows, state_size)).astype(np.float32)
    return inputs
