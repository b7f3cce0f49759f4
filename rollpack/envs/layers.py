"""Looks inside a wrapped Gymnasium environment."""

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
    """Those layers that may have a say in the observations and the rewards."""
    return [layer for layer in layers_of(env) if type(layer) not in _PASSIVE_WRAPPERS]
