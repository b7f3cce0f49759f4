"""Records a VecEnv of Stable-Baselines3.

Its methods are replaced on the object. One more wrapper would break `EvalCallback`, which needs the environments for
training and for evaluation to have the same wrappers wherever one is a `VecNormalize`.
"""

from typing import Any

import numpy as np

from rollpack.errors import InputError, require
from rollpack.formats.recording import description
from rollpack.formats.recording.final_observations import Lookout
from rollpack.formats.recording.lanes import Ending
from rollpack.formats.recording.recording import Destination, Recording

_METHODS = ("reset", "step_async", "step_wait", "close")


def attach(env: Any, destination: Destination) -> None:
    """Makes the environment record. It does so under any `VecNormalize`, whose scales drift as training goes on."""
    from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

    layers = [env]
    while isinstance(layers[-1], VecEnvWrapper):
        layers.append(layers[-1].venv)
    while any(isinstance(layer, VecNormalize) for layer in layers):
        layers.pop(0)
    require(
        type(layers[0]).step is VecEnv.step,
        f"{type(layers[0]).__name__} has a step of its own. Only a VecEnv that leaves its work to step_async and "
        "step_wait can be recorded",
    )
    watcher = _Watcher(layers, destination)
    vars(layers[0]).update({name: getattr(watcher, name) for name in _METHODS})


class _Watcher:
    """Has the methods that stand in for those of the outermost of these layers."""

    def __init__(self, layers: list[Any], destination: Destination) -> None:
        self._env, bare = layers[0], layers[-1]
        self._own = {name: getattr(self._env, name) for name in _METHODS}
        active = description.active_names(type(layer).__name__ for layer in layers[:-1])
        spaces = self._env.observation_space, self._env.action_space
        described = description.describe(*spaces, _members_of(bare), active)
        self._recording = Recording(described, self._env.num_envs, destination)
        self._lookout = Lookout(getattr(bare, "envs", []), active)

    def reset(self) -> Any:
        self._recording.before_reset()
        observations = self._own["reset"]()
        self._recording.after_reset(observations)
        return observations

    def step_async(self, actions: Any) -> None:
        self._recording.before_step(actions)
        self._own["step_async"](actions)

    def step_wait(self) -> Any:
        result = self._own["step_wait"]()
        observations, rewards, dones, infos = result
        endings = [self._ending(lane, infos[lane]) for lane in np.asarray(dones).nonzero()[0].tolist()]
        self._recording.after_step(observations, rewards, endings)
        return result

    def close(self) -> None:
        try:
            self._recording.close()
        finally:
            vars(self._env).update(self._own)
            self._own["close"]()

    def _ending(self, lane: int, info: dict[str, Any]) -> Ending:
        if info.get("terminal_observation") is None:
            raise InputError('The VecEnv does not give info["terminal_observation"], so the final observation is lost.')
        truncated = info.get("TimeLimit.truncated", False)
        final_observation = self._lookout.mended(lane, info["terminal_observation"])
        return self._recording.ending(lane, not truncated, truncated, final_observation)


def _members_of(env: Any) -> list[description.Member | None]:
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    if isinstance(env, DummyVecEnv):
        return [description.member_of(member) for member in env.envs]
    if isinstance(env, SubprocVecEnv):
        return description.members_in_other_processes(env.env_method("__str__"), lambda: env.get_attr("spec"))
    return [None]
