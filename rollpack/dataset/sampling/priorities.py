"""Draws items in proportion to weights that keep changing."""

import numpy as np


class WeightTree:
    """Binary trees of sums and of least positive weights, in arrays: node i has the children 2i and 2i+1."""

    def __init__(self, weights: np.ndarray) -> None:
        self._depth = max(len(weights) - 1, 1).bit_length()
        self._first_leaf = 2**self._depth
        self._sums, self._least = np.zeros(2 * self._first_leaf), np.full(2 * self._first_leaf, np.inf)
        self.update(np.arange(len(weights)), weights)

    @property
    def total(self) -> float:
        return float(self._sums[1])

    @property
    def least(self) -> float:
        return float(self._least[1])

    def weights(self, items: np.ndarray) -> np.ndarray:
        return self._sums[self._first_leaf + items]

    def update(self, items: np.ndarray, weights: np.ndarray) -> None:
        """Of several weights for one item, the last counts."""
        nodes, last = np.unique(self._first_leaf + items[::-1], return_index=True)
        self._sums[nodes] = weights = weights[::-1][last]
        self._least[nodes] = np.where(weights > 0, weights, np.inf)
        for _ in range(self._depth):
            nodes = nodes >> 1
            nodes = nodes[np.diff(nodes, prepend=0) > 0] if len(nodes) > 1024 else nodes
            # Recomputed, never adjusted, so the tree depends on the weights and not on their history.
            self._sums[nodes] = self._sums[2 * nodes] + self._sums[2 * nodes + 1]
            self._least[nodes] = np.minimum(self._least[2 * nodes], self._least[2 * nodes + 1])

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        remaining, nodes = uniforms * self.total, np.ones(len(uniforms), np.int64)
        for _ in range(self._depth):
            left = self._sums[2 * nodes]
            # Rounding must not lead into a branch without weight.
            right = (remaining >= left) & (self._sums[2 * nodes + 1] > 0)
            remaining, nodes = remaining - left * right, 2 * nodes + right
        return nodes - self._first_leaf
