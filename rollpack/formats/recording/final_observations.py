"""Finds the true final observation of an episode whose environment was reset in the step that ended it."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gymnasium

from rollpack.envs.batches import bytes_of
from rollpack.envs.true_endings import FINAL_OBSERVATION_KEYS
from rollpack.errors import InputError


def key_in(info: Any, keys: Iterable[str] = FINAL_OBSERVATION_KEYS) -> str | None:
    """The key under which this info has a final observation, if it has one."""
    return next((key for key in keys if isinstance(info, Mapping) and info.get(key) is not None), None)


def require_same_form(wrappers: Iterable[Any]) -> None:
    """Refuses if one of Gymnasium's wrappers changes the observations, but not the final one in the info."""
    for wrapper in wrappers:
        names = [base.__name__ for base in type(wrapper).__mro__ if base.__module__.startswith("gymnasium.")]
        if any("Observation" in name for name in names) and "VectorizeTransformObservation" not in names:
            raise InputError(
                f"{type(wrapper).__name__} changes observations, but not the final ones that the environment under "
                "it gives in its info. Record under that wrapper, or put it inside whatever resets the environment."
            )


class Lookout:
    """Sees the final observations of a vector environment's members, before the reset that follows.

    A member that gives the same array at every step overwrites its final observation as it resets, and neither
    Gymnasium nor Stable-Baselines3 has made a copy by then. Members in other processes cannot be seen.
    """

    def __init__(self, members: Sequence[Any], wrappers: Sequence[str]) -> None:
        """`wrappers` are the names of those around the vector environment that may change an observation."""
        self._wrappers = wrappers
        self._finals: dict[int, tuple[Any, Any]] = {}  # Each lane has the very object here, and a copy of it.
        for lane, member in enumerate(members):
            # A wrapper would hide the member's attributes from its owner, so the method is replaced on the object.
            if isinstance(member, gymnasium.Env):
                vars(member)["step"] = functools.partial(self._step, lane, member.step)

    def mended(self, lane: int, reported: Any) -> Any:
        """The true final observation, given the one that the vector environment has reported."""
        given, as_given = self._finals.pop(lane, (None, None))
        if bytes_of(given) == bytes_of(as_given):
            return reported
        if self._wrappers:
            raise InputError(
                f"The environment overwrites its final observation as it resets, so {self._wrappers[0]} never sees "
                "that. Have the environment give a new array from reset, or record under that wrapper."
            )
        return as_given

    def _step(self, lane: int, own_step: Callable[[Any], Any], action: Any) -> Any:
        result = own_step(action)
        if result[2] or result[3]:
            self._finals[lane] = result[0], copy.deepcopy(result[0])
        return result
