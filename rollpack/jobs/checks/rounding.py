"""Tells the differences that rounding can explain from those that it cannot.

The episodes were made again with their stored actions, so a policy's rounding cannot add up over time. A simulator's
can: on another machine it may magnify a difference in the last bit until two episodes have nothing in common.
"""

import math

from rollpack.replay.differences import Departure

# A simulator takes at least this many steps to magnify a difference in the last bit beyond rounding.
_FEWEST_STEPS_TO_MAGNIFY = 3


def unexplained(departure: Departure, machine_changed: bool) -> dict[str, int]:
    """The columns with a difference that rounding does not explain, each with the step of that difference.

    `machine_changed` means other hardware or library versions. Without that, a simulator rounds as it did before.
    """
    drifts_at = _first_in_observations(departure.steps)
    diverges_at = _first_in_observations(departure.steps_beyond_rounding)
    if not machine_changed or drifts_at == math.inf or diverges_at < drifts_at + _FEWEST_STEPS_TO_MAGNIFY:
        return departure.steps_beyond_rounding
    # While the observations are only slightly off, the rewards and actions that follow from them stay near too.
    return {path: step for path, step in departure.steps_of_gross_differences.items() if step < diverges_at}


def may_be_a_near_tie(departure: Departure, discrete_action_paths: list[str]) -> bool:
    """Whether rounding may have tipped a decision, such as between two equally likely actions or whether to end."""
    first_step = min(departure.steps_beyond_rounding.values())
    chose_otherwise = any(departure.steps_beyond_rounding.get(path) == first_step for path in discrete_action_paths)
    return chose_otherwise or _first_in_observations(departure.steps) < first_step


def _first_in_observations(steps: dict[str, int]) -> float:
    return min((step for path, step in steps.items() if path.startswith("observations")), default=math.inf)
