"""Batched inference whose result for a row does not depend on the other rows.

Numeric libraries choose kernels by batch size, which changes the last bits. So rows go through in tiles of one
size. A smaller batch stands in for a part-empty tile only where it has been seen to give the very same bits.
"""

import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.spaces import Arrays, Space, Spec
from rollpack.errors import InputError
from rollpack.policies.base import Network

_FEWEST_PROBE_ROWS = 16


class UnstableTileError(InputError):
    """The network's result for a row depends on the row's place in the tile."""


class Tiled:
    def __init__(self, network: Network, observation_space: Space, tile: int) -> None:
        self._network, self._tile = network, tile
        self._probe = _probe(observation_space, network.state_size, -(-_FEWEST_PROBE_ROWS // tile) * tile)
        self.sample = self._in_batches(self._probe, tile)  # what it gives for the probe
        # Few enough sizes to check cheaply, close enough to leave little padding.
        self._sizes = sorted({size for power in range(13) for size in (2**power, 3 * 2**power) if size < tile})
        self._checked: set[int] = set()
        order = np.roll(np.arange(len(self.sample["parameters"]))[::-1], 1 + tile // 3)
        shuffled = self._in_batches({name: rows[order] for name, rows in self._probe.items()}, tile)
        if not _equal(shuffled, {name: rows[order] for name, rows in self.sample.items()}):
            remedy = "Pass --set tile=1." if tile > 1 else "It seems to draw random numbers of its own."
            raise UnstableTileError(f"In tiles of {tile}, the network gives other results for the same row. {remedy}")

    def __call__(self, inputs: Arrays) -> Arrays:
        rows = len(next(iter(inputs.values())))
        return self._in_batches(inputs, self._tile, self._smallest_batch(rows % self._tile or self._tile))

    def _smallest_batch(self, rows: int) -> int:
        while size := next((size for size in self._sizes if size >= rows), None):
            if size in self._checked or _equal(self._in_batches(self._probe, size), self.sample):
                self._checked.add(size)
                return size
            self._sizes.remove(size)
        return self._tile

    def _in_batches(self, inputs: Arrays, size: int, last_size: int | None = None) -> Arrays:
        rows, last_size = len(next(iter(inputs.values()))), last_size or size
        if rows == last_size:
            return self._network(inputs)
        results = []
        for start in range(0, rows, size):
            # Padding repeats the last row, so that the network never meets an impossible observation.
            wanted = np.arange(start, start + (size if start + size < rows else last_size))
            results.append(
                self._network({name: each.take(wanted, axis=0, mode="clip") for name, each in inputs.items()})
            )
        return {name: np.concatenate([result[name] for result in results])[:rows] for name in results[0]}


def _equal(first: Arrays, second: Arrays) -> bool:
    return all(np.array_equal(first[name], second[name], equal_nan=True) for name in first)


def _probe(observation_space: Space, state_size: int, rows: int) -> Arrays:
    random = np.random.default_rng(0)

    def draw(spec: Spec) -> np.ndarray:
        low, high = spec.bounds()
        shape = (rows, *spec.shape)
        if spec.continuous:
            return random.standard_normal(shape).clip(low, high).astype(spec.dtype)
        return random.integers(0, 256, shape, np.uint8).clip(low, high).astype(spec.dtype)

    inputs = {path: draw(spec) for path, spec in spaces.leaves(observation_space, "observations").items()}
    if state_size:
        inputs["state"] = random.uniform(-1, 1, (rows, state_size)).astype(np.float32)
    return inputs
