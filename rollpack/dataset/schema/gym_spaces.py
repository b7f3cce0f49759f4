"""Converts between Gymnasium's spaces and rollpack's."""

import string
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces as gym

from rollpack.common import trees
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.errors import InputError

_MOST_TEXT_BYTES = 2**16
_MOST_BYTES_PER_LETTER = 4
# MiniGrid's space of missions states no length. The longest mission that BabyAI can make is well below this.
_MISSION_BYTES = 512


def from_gymnasium(space: gymnasium.Space[Any]) -> Space:
    if isinstance(space, gym.Dict) and len(space) and all(isinstance(key, str) and key for key in space.spaces):
        return {key: from_gymnasium(child) for key, child in space.spaces.items()}
    if isinstance(space, gym.Tuple) and len(space):
        return tuple(map(from_gymnasium, space.spaces))
    if isinstance(space, gym.Text):
        width = min(max(space.max_length, 1) * _MOST_BYTES_PER_LETTER, _MOST_TEXT_BYTES)
        return Spec((), np.dtype(f"S{width}"), kind="Text")
    if space.dtype is not None and space.dtype.kind == "U" and not space.shape:
        return Spec((), np.dtype(f"S{_MISSION_BYTES}"), kind="Text")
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
            "Box, Discrete, MultiDiscrete, MultiBinary or Text spaces, in Tuples or in Dicts with string keys."
        )
    shape, dtype = tuple(map(int, space.shape or ())), np.dtype(space.dtype)
    return Spec(shape, dtype, np.full(shape, low, dtype), np.full(shape, high, dtype), kind)


def to_gymnasium(space: Space) -> gymnasium.Space[Any]:
    # Given pairs rather than a dict, Gymnasium keeps the order of the keys.
    return trees.fold(space, _spec_to_gymnasium, lambda children: gym.Dict(list(children.items())), gym.Tuple)


def _spec_to_gymnasium(_keys: trees.Keys, spec: Spec) -> gymnasium.Space[Any]:
    if spec.kind == "Text":
        return gym.Text(spec.dtype.itemsize, min_length=0, charset=string.printable)
    low, high = (np.array(bound) for bound in spec.bounds())
    if spec.kind == "Discrete":
        return gym.Discrete(int(high - low) + 1, start=int(low))
    if spec.kind == "MultiDiscrete":
        return gym.MultiDiscrete(high - low + 1, spec.dtype.type, start=low)
    if spec.kind == "MultiBinary":
        return gym.MultiBinary(spec.shape[0] if len(spec.shape) == 1 else spec.shape)
    return gym.Box(low, high, spec.shape, spec.dtype.type)
