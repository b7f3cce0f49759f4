"""The two places from which an actor may learn which choices are allowed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollpack.dataset.schema.spaces import Arrays

MASK_KEY = "action_mask"


def from_the_observation(_lanes: np.ndarray, observations: Arrays, _environment: Callable[[int], Any]) -> np.ndarray:
    allowed = observations[f"observations/{MASK_KEY}"] != 0
    # Where a mask allows nothing, Sample Factory chooses among all actions.
    return allowed | ~allowed.any(axis=1, keepdims=True)


def from_the_environment(lanes: np.ndarray, _observations: Arrays, environment: Callable[[int], Any]) -> np.ndarray:
    masks = []
    for lane in lanes.tolist():
        env = environment(lane)
        while "action_masks" not in dir(env):
            env = env.env
        masks.append(np.ravel(env.action_masks()).astype(bool))
    return np.stack(masks)
