"""Notices an environment whose episodes may never end."""

import logging
import time
from collections.abc import Mapping

from rollpack.errors import CollectionError
from rollpack.recipes.episode_maker import EpisodeMaker

log = logging.getLogger(__name__)

# Without a time limit, an episode of this many steps gets a warning. So does one that has long met the budget alone.
_SUSPICIOUS_STEPS = 10_000
_SUSPICIOUS_SECONDS = 5
# An episode is taken to be endless once it has this many steps and this many times the budget, if none has ended.
_ENDLESS_STEPS = 1_000_000
_ENDLESS_BUDGETS = 100


class EndlessWatch:
    def __init__(self, maker: EpisodeMaker) -> None:
        self._env = maker.recipe.env
        self._budget_steps = maker.budget.steps
        self._budget_met_at: float | None = None
        self._has_warned = False

    def look_at(self, running: Mapping[int, int], any_has_ended: bool) -> CollectionError | None:
        """`running` has the steps of some episodes, by id. Returns the error to stop the job with, if there is one."""
        if self._env.max_episode_steps or not running:
            return None
        episode_id, steps = max(running.items(), key=lambda item: item[1])
        finding = f"episode {episode_id} has not ended after {steps:,} steps, and there is no time limit"
        if self._budget_steps and steps >= self._budget_steps:
            self._budget_met_at = self._budget_met_at or time.monotonic()
            if not any_has_ended and steps >= max(_ENDLESS_STEPS, _ENDLESS_BUDGETS * self._budget_steps):
                return CollectionError(f"{finding}. Set env.max_episode_steps")
        is_overdue = self._budget_met_at is not None and time.monotonic() - self._budget_met_at > _SUSPICIOUS_SECONDS
        if not self._has_warned and not any_has_ended and (is_overdue or steps >= _SUSPICIOUS_STEPS):
            self._has_warned = True
            log.warning(
                "In %s, %s. Only whole episodes are stored, so it may need env.max_episode_steps.",
                self._env.id,
                finding,
            )
        return None
