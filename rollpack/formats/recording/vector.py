"""Records a Gymnasium vector environment, in any of its modes of autoreset."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from rollpack.common import trees
from rollpack.errors import InputError
from rollpack.formats.recording import description, final_observations
from rollpack.formats.recording.lanes import Ending
from rollpack.formats.recording.recording import Destination, Recording

_IS_GYMNASIUM_0 = not hasattr(gymnasium.vector, "VectorWrapper")
_Wrapper: Any = getattr(gymnasium.vector, "VectorEnvWrapper" if _IS_GYMNASIUM_0 else "VectorWrapper")
# EnvPool and ALE can also be stepped by these, a few lanes at a time.
_UNRECORDED_METHODS = ("send", "recv", "xla", "async_reset")


def is_vector_env(env: Any) -> bool:
    """In Gymnasium 0.29 it may be inside the wrappers of a single Env, and `make_vec` gives one of another class."""
    bases = type(getattr(env, "unwrapped", None)).__mro__
    return any(base.__name__ == "VectorEnv" and base.__module__.startswith("gymnasium.") for base in bases)


class RecordedVectorEnv(_Wrapper):
    """Passes everything through, and stores the episodes."""

    def __init__(self, env: Any, destination: Destination) -> None:
        if _IS_GYMNASIUM_0:  # Its constructor refuses a vector environment in one of Gymnasium's own wrappers.
            self.env = env
            for name in ("metadata", "render_mode", "spec"):
                setattr(self, name, getattr(env, name, None))
        else:
            super().__init__(env)
        wrappers = _wrappers_of(env)
        self._resets_in_same_step = _resets_in_same_step(env)
        if self._resets_in_same_step:
            final_observations.require_same_form(wrappers)
        self._reset_mask: np.ndarray | None = None
        active = description.active_names(type(wrapper).__name__ for wrapper in wrappers)
        spaces = env.single_observation_space, env.single_action_space
        described = description.describe(*spaces, _members_of(env.unwrapped), active)
        self._recording = Recording(described, env.num_envs, destination)
        members = getattr(env.unwrapped, "envs", []) if self._resets_in_same_step else []
        self._lookout = final_observations.Lookout(members, active)

    def __getattr__(self, name: str) -> Any:
        """Gives what Gymnasium's wrapper would hide, such as `call` and `envs`."""
        if name in _UNRECORDED_METHODS:
            raise AttributeError(f"{name} would go past the recording. Use reset and step.")
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def __del__(self) -> None:
        """Leaves the environment open, which Gymnasium 0.29 would close even if `record` had refused it."""

    def reset(self, **kwargs: Any) -> Any:
        self._before_reset(kwargs)
        return self._after_reset(self.env.reset(**kwargs))

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        self._before_reset({"options": options})
        self.env.reset_async(seed=seed, options=options)

    def reset_wait(self, *args: Any, **kwargs: Any) -> Any:
        return self._after_reset(self.env.reset_wait(*args, **kwargs))

    def step(self, actions: Any) -> Any:
        self._recording.before_step(actions)
        return self._after_step(self.env.step(actions))

    def step_async(self, actions: Any) -> None:
        self._recording.before_step(actions)
        self.env.step_async(actions)

    def step_wait(self, *args: Any, **kwargs: Any) -> Any:
        return self._after_step(self.env.step_wait(*args, **kwargs))

    def close(self, **kwargs: Any) -> None:
        try:
            self._recording.close()
        finally:
            self.env.close(**kwargs)

    def _before_reset(self, arguments: dict[str, Any]) -> None:
        self._recording.before_reset()
        # The mask is read now, since Gymnasium takes it out of the options.
        self._reset_mask = (arguments.get("options") or {}).get("reset_mask")

    def _after_reset(self, result: Any) -> Any:
        self._recording.after_reset(result[0], mask=self._reset_mask)
        return result

    def _after_step(self, result: Any) -> Any:
        observations, rewards, terminations, truncations, infos = result
        ended = (np.asarray(terminations) | np.asarray(truncations)).nonzero()[0].tolist()
        endings = [self._ending(lane, terminations[lane], truncations[lane], infos) for lane in ended]
        self._recording.after_step(observations, rewards, endings)
        return result

    def _ending(self, lane: int, terminated: Any, truncated: Any, infos: Any) -> Ending:
        is_batched = isinstance(infos, Mapping)  # A wrapper may have made a list of them.
        info = infos if is_batched else infos[lane]
        key = final_observations.key_in(info)
        final = None if key is None else info[key]
        if key and is_batched:  # It is an array of observations, or else a dict of such arrays.
            final = trees.map_leaves(lambda batch: batch[lane], final, branches=(dict,))
        if final is not None:
            return self._recording.ending(lane, terminated, truncated, self._lookout.mended(lane, final))
        if self._resets_in_same_step:
            raise InputError(
                "The vector environment resets in the step that ends an episode, but does not give the final "
                'observation as info["final_obs"], so that is lost.'
            )
        return self._recording.ending(lane, terminated, truncated)


def _wrappers_of(env: Any) -> list[Any]:
    return [] if env is env.unwrapped else [env, *_wrappers_of(env.env)]


def _resets_in_same_step(env: Any) -> bool:
    # The attribute comes first, because some environments share one dict of metadata whatever their modes are.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or getattr(env, "metadata", {}).get("autoreset_mode")
    if mode is None:  # EnvPool resets in the next step under any version of Gymnasium.
        return _IS_GYMNASIUM_0 and "EnvPool" not in type(env.unwrapped).__name__
    return bool(getattr(mode, "value", mode) == "SameStep")


def _members_of(env: Any) -> list[description.Member | None]:
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        return [description.member_of(member) for member in env.envs]
    if isinstance(env, gymnasium.vector.AsyncVectorEnv):
        return description.members_in_other_processes(env.call("__str__"), lambda: env.get_attr("spec"))
    return [None if _IS_GYMNASIUM_0 else description.member_of_batched(getattr(env, "spec", None))]
