"""Random numbers that belong to an episode, whichever lane or worker runs it."""

import numpy as np

from rollpack.policies.acting.maths import NATIVE, Maths

# Numbers are drawn for this many steps at a time. That decides their order, so changing it changes every dataset.
_BLOCK_STEPS = 64


class Noise:
    def __init__(self, lanes: int, normal_count: int, uniform_count: int, maths: Maths = NATIVE) -> None:
        """The counts say how many numbers of each kind one step takes."""
        self._normal_count = normal_count
        self._maths = maths
        self._blocks = np.zeros((lanes, _BLOCK_STEPS, normal_count + uniform_count))
        self._positions = np.zeros(lanes, np.intp)
        self._generators: dict[int, np.random.Generator] = {}

    def begin(self, lane: int, seed: int) -> None:
        self._generators[lane] = np.random.Generator(np.random.PCG64(seed))
        self._refill(lane)

    def draw(self, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One step's standard normal numbers, and its uniform ones in [0, 1), with a row for each lane."""
        positions = self._positions[lanes]
        rows = self._blocks[lanes, positions]
        self._positions[lanes] = positions + 1
        for lane in lanes[positions == _BLOCK_STEPS - 1].tolist():
            self._refill(lane)
        return rows[:, : self._normal_count], rows[:, self._normal_count :]

    def _refill(self, lane: int) -> None:
        generator, block = self._generators[lane], self._blocks[lane]
        normals, uniforms = block[:, : self._normal_count], block[:, self._normal_count :]
        if normals.size:
            normals[:] = self._maths.standard_normal(generator, normals.shape)
        if uniforms.size:
            uniforms[:] = generator.random(uniforms.shape)
        self._positions[lane] = 0
