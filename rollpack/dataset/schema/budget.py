"""How much a source is to collect, and which of its stored episodes count towards that."""

from typing import NamedTuple

import numpy as np


class Budget(NamedTuple):
    """How much a source is to collect. Episodes count in order of id, until either limit is reached."""

    episodes: int | None = None
    steps: int | None = None

    def episodes_within(self, ids: np.ndarray, lengths: np.ndarray) -> int:
        """How many of these stored episodes lie within the budget. Their ids are distinct and ascending.

        Where a source has rejects, the ids are first renumbered to leave those out.
        """
        count = len(ids) if self.episodes is None else int(np.searchsorted(ids, self.episodes))
        if self.steps is not None:
            needed_for_steps = int(np.searchsorted(np.cumsum(lengths), self.steps)) + 1
            count = min(count, needed_for_steps)
        return count

    def is_met(self, ids: np.ndarray, lengths: np.ndarray) -> bool:
        """Whether the episodes that count reach a limit, with no id missing among them."""
        count = self.episodes_within(ids, lengths)
        enough_episodes = count == self.episodes
        enough_steps = self.steps is not None and lengths[:count].sum() >= self.steps
        return bool((enough_episodes or enough_steps) and ids[count - 1] == count - 1)
