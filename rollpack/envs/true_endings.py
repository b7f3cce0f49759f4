"""Gets the true final observation from an environment that resets itself in the step that ends an episode.

Any layer may be the one that resets, and the wrappers around it must see the true observation too. So each layer's
methods are replaced on the object. A wrapper between two layers would hide the inner one's attributes from the outer.
"""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from rollpack.common import trees
from rollpack.envs.inspection import active_layers_of, layers_of

# These are the names that Gymnasium 1.x, Gymnasium 0.29 and Stable-Baselines3 give it in the step's info.
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")
FINAL_INFO_KEY = "final_info"
_METHODS = ("step", "reset")


def keep_true_endings(env: gymnasium.Env[Any, Any], state_is_recorded: bool) -> None:
    """Makes the last step of an episode give its true final observation, or raise if that is lost.

    `state_is_recorded` says that a picture or the simulator's state is taken after each step.
    """
    endings = _Endings(state_is_recorded)
    *wrappers, bare = layers_of(env)
    for layer in active_layers_of(env):
        methods = {
            "step": functools.partial(endings.step, layer.step),
            "reset": functools.partial(endings.reset, layer.reset),
        }
        if layer is bare and wrappers:
            # A planner may step a shallow copy of the bare environment, whose methods must not be the original's.
            vars(wrappers[-1])["step"] = functools.partial(_while_replaced, bare, methods, wrappers[-1].step)
        else:
            vars(layer).update(methods)


def release(env: gymnasium.Env[Any, Any]) -> None:
    """Undoes `keep_true_endings`, whose methods would keep a closed environment in memory by referring to it."""
    for layer in layers_of(env):
        for name in _METHODS:
            vars(layer).pop(name, None)


def _while_replaced(bare: Any, methods: dict[str, Any], step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    attributes = vars(bare)
    own = {name: attributes[name] for name in _METHODS if name in attributes}
    attributes.update(methods)
    try:
        return step(*args, **kwargs)
    finally:
        del attributes["step"], attributes["reset"]
        attributes.update(own)


class _Endings:
    """Notices a reset within a step, and mends that step's result. All layers of one environment share it."""

    def __init__(self, state_is_recorded: bool) -> None:
        self._state_is_recorded = state_is_recorded
        self._next_start: Any = None  # This is the observation of a reset that happened within the present step.

    def reset(self, own_reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = own_reset(*args, **kwargs)
        self._next_start = result[0] if isinstance(result, tuple) else None
        return result

    def step(self, own_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._next_start = None
        result = own_step(*args, **kwargs)
        # A wrapper further out may be there to convert another form of result, such as the old Gym's.
        if len(result) != 5 or not (result[2] or result[3]):
            return result
        observation, reward, terminated, truncated, info = result
        observation, info = self._true_ending(observation, info)
        return observation, reward, terminated, truncated, info

    def _true_ending(self, observation: Any, info: Any) -> tuple[Any, Any]:
        next_start, self._next_start = self._next_start, None
        keys = [key for key in FINAL_OBSERVATION_KEYS if isinstance(info, dict) and info.get(key) is not None]
        if not keys:
            if next_start is not None and _are_equal(observation, next_start):
                raise ValueError(
                    "the environment resets itself as an episode ends, so the final observation is lost. Take that "
                    'reset out, or give the final observation as info["final_obs"]'
                )
            return observation, info
        final_observation = info[keys[0]]
        if self._state_is_recorded and not _are_equal(observation, final_observation):
            raise ValueError(
                "the environment resets itself as an episode ends, so its last picture or state would be the next "
                "episode's. Take that reset out, or do without record.pixels and record.sim_state"
            )
        if isinstance(info.get(FINAL_INFO_KEY), dict):  # The rest of the info is then that of the reset.
            info = info[FINAL_INFO_KEY]
        return final_observation, {key: value for key, value in info.items() if key not in FINAL_OBSERVATION_KEYS}


def _are_equal(first: Any, second: Any) -> bool:
    ours, theirs = trees.leaves_by_keys(first), trees.leaves_by_keys(second)
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[keys], theirs[keys]) for keys in ours)
