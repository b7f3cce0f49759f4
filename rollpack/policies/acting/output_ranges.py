"""Tells probabilities from logits, and squashed actions from plain ones, where the recipe does not say.

Every function takes `numbers`, which has a row of the outputs that describe the action for each trial input, and
`operators`, which has the last operator of each of those outputs, or None where that is not known.
"""

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema.spaces import Space
from rollpack.policies.acting.distributions import choice_counts
from rollpack.policies.acting.output_roles import MisfitError, is_bits

# This allows for a softmax in half precision.
_ROUNDING = 0.01


def are_probabilities(numbers: np.ndarray, operators: set[str | None], action_space: Space) -> bool:
    if is_bits(action_space):
        if operators != {"Sigmoid"} and _reaches_but_stays_within(numbers, 0, 1):
            raise MisfitError("its numbers stay between 0 and 1. Set outputs to probabilities, actions or logits")
        return operators == {"Sigmoid"}
    counts = [count for spec in trees.leaves(action_space) for count in choice_counts(spec)]
    sums = np.add.reduceat(numbers, np.cumsum([0, *counts[:-1]]), axis=1)
    if len(numbers) and (numbers >= 0).all() and (abs(sums - 1) < _ROUNDING).all():
        return True
    if operators & {"Softmax", "Sigmoid"}:
        raise MisfitError("it ends in a softmax or a sigmoid. Set outputs to probabilities, q_values or logits")
    return False


def require_plain_actions(numbers: np.ndarray, operators: set[str | None], action_space: Space) -> None:
    """Actions with a range of their own may have been stretched over the action space in training, or not."""
    specs = trees.leaves(action_space)
    if not all(spec.continuous and np.isfinite(spec.bounds()).all() for spec in specs):
        return
    if "Sigmoid" in operators:
        lowest, if_stretched = 0, "Put RescaleAction from 0 to 1 in env.wrappers"
    elif "Tanh" in operators or _reaches_but_stays_within(numbers, -1, 1):
        lowest, if_stretched = -1, "Set outputs to unit_actions"
    else:
        return
    bounds = [spec.bounds() for spec in specs]
    lows, highs = (np.concatenate([bound.ravel() for bound in side]) for side in zip(*bounds, strict=True))
    is_narrower = numbers.shape[1:] == lows.shape and (lows >= -1).all() and (highs <= 1).all()
    if is_narrower and not operators & {"Tanh", "Sigmoid"} and ((numbers >= lows) & (numbers <= highs)).all():
        # The network has scaled its actions to the space by itself.
        return
    if not ((lows == lowest).all() and (highs == 1).all()):
        raise MisfitError(
            f"its actions stay between {lowest} and 1, and the action space has other bounds. {if_stretched} if they "
            "were stretched over those in training, and otherwise set outputs to actions"
        )


def _reaches_but_stays_within(numbers: np.ndarray, low: float, high: float) -> bool:
    return bool(len(numbers)) and numbers.min() >= low and 1 - _ROUNDING < abs(numbers).max() <= high
