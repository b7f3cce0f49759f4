"""Reads from an environment's info dict whether its task has been solved."""

from numbers import Real
from typing import Any

import numpy as np

from rollpack.dataset.storage.episode_table import FAILED, SUCCEEDED

# Meta-World and the mazes use this key, and count an episode in which it is ever true.
EVER_KEY = "success"
# The goal-conditioned robots and Stable-Baselines3 use this key, and count an episode that ends with it true.
AT_END_KEY = "is_success"


def flag_in(info: Any, key: str) -> bool | None:
    """The truth of an info key, or None unless it holds one truth value or number."""
    value = info.get(key) if isinstance(info, dict) else None
    is_one_number = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf"
    return bool(value) if is_one_number or isinstance(value, Real | np.bool_) else None


def success_after(info: Any, so_far: int) -> int:
    """An episode's `success` after a step with this info. Both are values as the episode table has them."""
    at_end = flag_in(info, AT_END_KEY)
    if at_end is not None:
        return SUCCEEDED if at_end else FAILED
    now = flag_in(info, EVER_KEY)
    if now is None:
        return so_far
    return SUCCEEDED if now or so_far == SUCCEEDED else FAILED
