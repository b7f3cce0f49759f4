"""Tells the differences that rounding can explain from those that it cannot.

A simulation can magnify a difference in the last bit until two episodes have nothing in common. So a large difference
counts as rounding if a small one in the actions or observations came before it.
"""

import math

from rollpack.replay.differences import Departure


def unexplained(departure: Departure, machine_changed: bool) -> dict[str, int]:
    """The columns with a difference that rounding does not explain, each with the step of that difference.

    `machine_changed` means other hardware or library versions. Without that, a simulator rounds as it did before.
    """
    actions_drift_at = _first_small_difference(departure, "actions")
    if _first_difference(departure, "observations") < actions_drift_at:
        actions_drift_at = math.inf  # The policy has only passed on a difference that it was shown.
    observations_drift_at = _first_small_difference(departure, "observations") if machine_changed else math.inf
    # An action affects its own step, and an observation only the steps after it.
    explained_from = min(actions_drift_at, observations_drift_at + 1)
    return {path: step for path, step in departure.steps_beyond_rounding.items() if step < explained_from}


def may_be_a_near_tie(departure: Departure, discrete_action_paths: list[str]) -> bool:
    """Whether it begins with another discrete action, as happens once in a while when two are almost equally likely."""
    steps = departure.steps_beyond_rounding
    return any(steps.get(path) == min(steps.values()) for path in discrete_action_paths)


def _first_difference(departure: Departure, root: str) -> float:
    return min((step for path, step in departure.steps.items() if path.startswith(root)), default=math.inf)


def _first_small_difference(departure: Departure, root: str) -> float:
    """The first step at which a column under `root` differs, if all of them differ only slightly there."""
    first = _first_difference(departure, root)
    is_large = any(path.startswith(root) and step == first for path, step in departure.steps_beyond_rounding.items())
    return math.inf if is_large else first
