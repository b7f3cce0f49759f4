"""The record that a dataset gives for one episode."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """T steps: `actions[t]` is taken at `observations[t]`, and leads to `rewards[t]` and `observations[t + 1]`.

    Observations and actions are arrays, or dicts and tuples of arrays nested as their spaces are. A column that was
    not stored, or not selected, is None.
    """

    source: str
    id: int
    seed: int
    length: int
    score: float  # the sum of its rewards
    observations: Any = None  # T+1 rows
    actions: Any = None
    rewards: np.ndarray | None = None
    terminations: np.ndarray | None = None
    truncations: np.ndarray | None = None
    log_probs: np.ndarray | None = None
    pixels: np.ndarray | None = None  # T+1 rows
    sim_state: np.ndarray | None = None  # T+1 rows
    infos: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"Episode(source={self.source!r}, id={self.id}, length={self.length}, score={self.score:g})"


COLUMN_FIELDS = (
    "observations",
    "actions",
    "rewards",
    "terminations",
    "truncations",
    "log_probs",
    "pixels",
    "sim_state",
    "infos",
)
