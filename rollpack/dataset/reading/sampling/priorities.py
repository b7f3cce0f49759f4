"""Draws items in proportion to weights that keep changing."""

import numpy as np

# Removing repeated nodes costs more than it saves in a small update.
_FEWEST_NODES_TO_DEDUPLICATE = 1024


class WeightTree:
    """A binary tree with a weight at each leaf. A node holds the sum of its leaves, and their least positive weight.

    The tree lies in arrays: the root is node 1, and node i has the children 2i and 2i+1.
    """

    def __init__(self, weights: np.ndarray) -> None:
        self._depth = max(len(weights) - 1, 1).bit_length()
        self._first_leaf = 2**self._depth
        self._sums = np.zeros(2 * self._first_leaf)
        self._least = np.full(2 * self._first_leaf, np.inf)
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
        """If an item is given several times, its last weight counts."""
        nodes, places_from_the_end = np.unique(self._first_leaf + items[::-1], return_index=True)
        weights = weights[::-1][places_from_the_end]
        self._sums[nodes] = weights
        self._least[nodes] = np.where(weights > 0, weights, np.inf)
        for _ in range(self._depth):
            nodes = nodes // 2
            if len(nodes) > _FEWEST_NODES_TO_DEDUPLICATE:
                nodes = nodes[np.diff(nodes, prepend=0) > 0]
            # Sums are recomputed rather than adjusted, so that rounding errors from earlier updates cannot build up.
            self._sums[nodes] = self._sums[2 * nodes] + self._sums[2 * nodes + 1]
            self._least[nodes] = np.minimum(self._least[2 * nodes], self._least[2 * nodes + 1])

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        """One item for each uniform number in [0, 1)."""
        remaining = uniforms * self.total
        nodes = np.ones(len(uniforms), np.int64)
        for _ in range(self._depth):
            left, right = 2 * nodes, 2 * nodes + 1
            left_sums = self._sums[left]
            # The second condition keeps a rounding error from leading into a branch without weight.
            go_right = (remaining >= left_sums) & (self._sums[right] > 0)
            remaining = np.where(go_right, remaining - left_sums, remaining)
            nodes = np.where(go_right, right, left)
        return nodes - self._first_leaf
