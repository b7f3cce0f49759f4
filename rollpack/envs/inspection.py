"""Looks inside a wrapped Gymnasium environment, and tries it out with random actions."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium

# `gymnasium.make` adds these, and they pass every observation and reward on as it is.
_PASSIVE_WRAPPERS = (gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing)


def layers_of(env: gymnasium.Env[Any, Any]) -> list[gymnasium.Env[Any, Any]]:
    """The wrappers from the outermost inwards, and then the bare environment."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return layers


def active_layers_of(env: gymnasium.Env[Any, Any]) -> list[gymnasium.Env[Any, Any]]:
    """The layers that may have a say in the observations and the rewards."""
    return [layer for layer in layers_of(env) if type(layer) not in _PASSIVE_WRAPPERS]


def mujoco_data(env: gymnasium.Env[Any, Any]) -> Any:
    """The environment's MjData, or None if it has none."""
    mujoco = sys.modules.get("mujoco")
    data = getattr(env.unwrapped, "data", None)
    return data if mujoco and isinstance(data, mujoco.MjData) else None


def mujoco_model(env: gymnasium.Env[Any, Any]) -> Any:
    """The environment's MjModel, or None if it has none."""
    physics = getattr(env.unwrapped, "physics", None)  # DeepMind Control has this.
    model = getattr(env.unwrapped, "model", None) or getattr(getattr(physics, "model", None), "ptr", None)
    mujoco = sys.modules.get("mujoco")
    return model if mujoco and isinstance(model, mujoco.MjModel) else None


def random_steps(env: gymnasium.Env[Any, Any], most_steps: int) -> Iterator[tuple[Any, Any]]:
    """Yields each step's observation and reward, until the episode ends. The actions are the same at every call."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    for _ in range(most_steps):
        observation, reward, terminated, truncated, _ = env.step(actions.sample())
        yield observation, reward
        if terminated or truncated:
            return
