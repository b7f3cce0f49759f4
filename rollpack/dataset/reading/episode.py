"""The record that a dataset gives for one episode."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """One episode of T steps, as `data[position]` gives it. `len(episode)` is T.

    `actions[t]` is taken at `observations[t]`, and leads to `rewards[t]` and `observations[t + 1]`. Observations and
    actions are arrays, or dicts and tuples of arrays that are nested as their spaces are. A column that was not
    stored, or not selected, is None.

    Attributes:
        source: The name of the source that made it.
        id: Its number within that source, from 0.
        seed: The seed that the environment was reset with.
        length: Its number of steps, T.
        score: The sum of its rewards.
        observations: T+1 rows. The last is the true final observation.
        actions: T rows, as they were passed to the environment.
        rewards: T rewards, neither clipped nor scaled.
        terminations: T flags. The last is true if the task ended.
        truncations: T flags. The last is true if a time limit cut the episode short.
        log_probs: The log-probability of each action under the policy, exploration included.
        pixels: T+1 RGB pictures, if the recipe set `record.pixels`.
        sim_state: T+1 states of the simulator, if the recipe set `record.sim_state`.
        infos: A dict of further columns with T rows, such as `lives` or `raw_actions`.
    """

    source: str
    id: int
    seed: int
    length: int
    score: float
    observations: Any = None
    actions: Any = None
    rewards: np.ndarray | None = None
    terminations: np.ndarray | None = None
    truncations: np.ndarray | None = None
    log_probs: np.ndarray | None = None
    pixels: np.ndarray | None = None
    sim_state: np.ndarray | None = None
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
