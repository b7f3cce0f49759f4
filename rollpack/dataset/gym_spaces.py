"""Converts between Gymnasium's spaces and rollpack's."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces as gym

from rollpack.dataset.spaces import Space, Spec
from rollpack.errors import InputError


def from_gymnasium(space: gymnasium.Space[Any]) -> Space:
    if isinstance(space, gym.Dict) and len(space) and all(isinstance(key, str) and key for key in space.spaces):
        return {key: from_gymnasium(child) for key, child in space.spaces.items()}
    if isinstance(space, gym.Tuple) and len(space):
        return tuple(map(from_gymnasium, space.spaces))
    low: Any
    high: Any
    if isinstance(space, gym.Box) and space.low.size:
        kind, low, high = "Box", space.low, space.high
    elif isinstance(space, gym.Discrete):
        kind, low, high = "Discrete", space.start, space.start + space.n - 1
    elif isinstance(space, gym.MultiDiscrete):
        kind, low, high = "MultiDiscrete", space.start, space.start + space.nvec - 1
    elif isinstance(space, gym.MultiBinary):
        kind, low, high = "MultiBinary", 0, 1
    else:
        raise InputError(
            f"The space {space!s:.100} cannot be stored in columns of one shape. Wrap the environment so that it has "
            "Box, Discrete, MultiDiscrete or MultiBinary spaces, in Tuples or in Dicts with string keys."
        )
    shape, dtype = tuple(map(int, space.shape or ())), np.dtype(space.dtype)
    return Spec(shape, dtype, np.full(shape, low, dtype), np.full(shape, high, dtype), kind)


def to_gymnasium(space: Space) -> gymnasium.Space[Any]:
    if isinstance(space, dict):
        return gym.Dict([(key, to_gymnasium(child)) for key, child in space.items()])
    if isinstance(space, tuple):
        return gym.Tuple(map(to_gymnasium, space))
    low, high = (np.array(bound) for bound in space.bounds())
    if space.kind == "Discrete":
        return gym.Discrete(int(high - low) + 1, start=int(low))
    if space.kind == "MultiDiscrete":
        return gym.MultiDiscrete(high - low + 1, space.dtype.type, start=low)
    if space.kind == "MultiBinary":
        return gym.MultiBinary(space.shape[0] if len(space.shape) == 1 else space.shape)
    return gym.Box(low, high, space.shape, space.dtype.type)
