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

    def _refill(self, lane: int) -> None:
        generator, block = self._generators[lane], self._blocks[lane]
        normals, uniforms = block[:, : self._normal_count], block[:, self._normal_count :]
        if normals.size:
            normals[:] = self._maths.standard_normal(generator, normals.shape)
        if uniforms.size:
            uniforms[:] = generator.random(uniforms.shape)
        self._next_rows[lane] = lane * _BLOCK_STEPS
