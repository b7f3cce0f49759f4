"""Chooses a goal for each transition, for goal-conditioned learning."""

from typing import NamedTuple

import numpy as np

from rollpack.dataset.reading.numbering import Numbering
from rollpack.dataset.reading.sampling.choice import integers_below
from rollpack.errors import require

UNIFORMS_PER_GOAL = 2


class GoalRule(NamedTuple):
    future: str  # It is "uniform" or "geometric".
    random_share: float
    gamma: float

    @classmethod
    def checked(cls, goals: str | None, random_goals: float, gamma: float) -> "GoalRule | None":
        require(goals in (None, "uniform", "geometric"), f"goals takes 'uniform' or 'geometric', not {goals!r}")
        require(0 <= random_goals <= 1, f"random_goals is a share from 0 to 1, not {random_goals}")
        require(goals or not random_goals, "random_goals needs goals='uniform' or goals='geometric'")
        return cls(goals, random_goals, gamma) if goals else None

    def draw(
        self, steps: Numbering, episodes: np.ndarray, timesteps: np.ndarray, uniforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each goal's episode, and its position among that episode's T+1 observations."""
        for_kind, for_place = uniforms
        steps_left = steps.counts[episodes] - timesteps
        if self.future == "uniform":
            ahead = 1 + integers_below(steps_left, for_place)
        elif self.gamma == 1:
            ahead = steps_left
        else:
            with np.errstate(divide="ignore"):
                failures = np.floor(np.log1p(-for_place) / np.log(self.gamma))
            ahead = np.minimum(1 + failures, steps_left).astype(np.int64)
        # A goal from anywhere is the observation that follows a random step.
        other_episodes, other_timesteps = steps.locate(integers_below(steps.total, for_place))
        is_random = for_kind < self.random_share
        return np.where(is_random, other_episodes, episodes), np.where(
            is_random, other_timesteps + 1, timesteps + ahead
        )
