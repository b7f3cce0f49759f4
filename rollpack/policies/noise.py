"""Random numbers that belong to an episode, wherever it runs."""

import numpy as np

_BLOCK = 64  # steps drawn at a time; it shapes the streams, so changing it changes every dataset


class Noise:
    def __init__(self, lanes: int, normals: int, uniforms: int) -> None:
        self._normals = normals
        self._blocks = np.zeros((lanes, _BLOCK, normals + uniforms))
        self._positions = np.zeros(lanes, np.intp)
        self._generators: dict[int, np.random.Generator] = {}

    def begin(self, lane: int, seed: int) -> None:
        self._generators[lane] = np.random.Generator(np.random.PCG64(seed))
        self._refill(lane)

    def draw(self, lanes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One step's standard normal numbers, and its uniform ones in [0, 1)."""
        positions = self._positions[lanes]
        rows = self._blocks[lanes, positions]
        self._positions[lanes] = positions + 1
        for lane in lanes[positions == _BLOCK - 1].tolist():
            self._refill(lane)
        return rows[:, : self._normals], rows[:, self._normals :]

    def _refill(self, lane: int) -> None:
        generator, block = self._generators[lane], self._blocks[lane]
        normals, uniforms = block[:, : self._normals], block[:, self._normals :]
        if normals.size:
            normals[:] = generator.standard_normal(normals.shape)
        if uniforms.size:
            uniforms[:] = generator.random(uniforms.shape)
        self._positions[lane] = 0
