"""Gives one running number to items that belong to episodes, such as steps or windows."""

from collections.abc import Iterator

import numpy as np


class Numbering:
    """One running number for items that belong to episodes.

    With counts of 2 and 3, items 0 and 1 belong to episode 0, and items 2 to 4 belong to episode 1.
    """

    def __init__(self, counts: np.ndarray) -> None:
        self.counts = counts
        self.ends = np.cumsum(counts)
        self.starts = self.ends - counts
        self.total = int(counts.sum())

    def locate(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each item's episode, and its number within that episode."""
        episodes = self.ends.searchsorted(items, side="right")
        return episodes, items - self.starts[episodes]

    def tally(self, items: np.ndarray) -> np.ndarray:
        """How many of these items each episode has."""
        return np.bincount(self.locate(items)[0], minlength=len(self.counts))

    def blocks(self, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Locates all the items in order, `size` of them at a time."""
        for start in range(0, self.total, size):
            yield self.locate(np.arange(start, min(start + size, self.total)))
