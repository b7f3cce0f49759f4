"""A BabyAI level that reports success, and minigrid's bot as a policy.

Minari exports name `rollpack.envs.babyai_level:make_level`, so that must keep working.
"""

import io
from contextlib import redirect_stdout, suppress
from typing import Any

import gymnasium
from minigrid.utils.baby_ai_bot import BabyAIBot

from rollpack.envs.success import EVER_KEY
from rollpack.errors import GaveUp

# Before minigrid 3.4, the bot may plan for ever. It gives up after consulting its plan this often for one action.
_MOST_PLANNING_STEPS = 200


def make_level(level: str, **kwargs: Any) -> "ReportingLevel":
    """Makes the level that has this id in minigrid."""
    return ReportingLevel(gymnasium.make(level, disable_env_checker=True, **kwargs).unwrapped)


class ReportingLevel(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A level that reports success in its info, and remembers the latest action for the bot."""

    latest_action: int | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.latest_action = None
        with redirect_stdout(io.StringIO()):  # minigrid prints a line for each layout that it rejects.
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        self.latest_action = int(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, {**info, EVER_KEY: bool(terminated and float(reward) > 0)}


class _LimitedPlan(list[Any]):
    """The bot's stack of subgoals. Each round of its planning looks at the top one, which gives a place to count."""

    steps_left = _MOST_PLANNING_STEPS

    def __getitem__(self, index: Any) -> Any:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise RuntimeError("the bot plans without end")
        return super().__getitem__(index)


class _BotEpisode:
    """The bot's work on one episode."""

    def __init__(self, level: ReportingLevel) -> None:
        self._level = level
        self._bot = BabyAIBot(level)
        self._bot.stack = self._plan = _LimitedPlan(self._bot.stack)
        self._suggested: int | None = None
        self._is_stuck = False

    def next_action(self) -> int:
        if not self._is_stuck:  # As a teacher it is asked again after that, but its plan is no longer sound.
            with suppress(Exception):  # The bot says that it is stuck by failing an assertion, among other ways.
                return self._replan()
        self._is_stuck = True
        raise GaveUp(int(self._level.get_wrapper_attr("actions").done))

    def _replan(self) -> int:
        self._plan.steps_left = _MOST_PLANNING_STEPS
        # Exploration may have replaced the bot's action. It must then be told, to mend its plan.
        taken = self._level.latest_action
        self._suggested = int(self._bot.replan(None if taken == self._suggested else taken))
        return self._suggested


class BotExpert:
    """minigrid's bot as a policy. It raises GaveUp when it is stuck."""

    def begin_episode(self, env: Any) -> _BotEpisode:
        while not isinstance(env, ReportingLevel):
            env = env.env
        return _BotEpisode(env)

    def __call__(self, _observation: Any, episode: _BotEpisode, _rng: Any) -> tuple[int, _BotEpisode, float]:
        return episode.next_action(), episode, 0.0
