"""Tries an environment out before any policy acts in it."""

import copy
from collections.abc import Iterator
from typing import Any

import gymnasium


def random_steps(env: gymnasium.Env[Any, Any], most_steps: int) -> Iterator[tuple[Any, Any]]:
    """Yields each step's observation and reward, until the episode ends. The actions are the same at every call."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    for _ in range(most_steps):
        observation, reward, terminated, truncated, _ = env.step(actions.sample())
        yield observation, reward
        if terminated or truncated:
            return
