"""A Meta-World task as a Gymnasium environment whose goal follows from the seed, and its scripted policy.

Minari exports name `rollpack.envs.metaworld_task:make_task`, so that must keep working.
"""

import sys
import warnings
from typing import Any

import gymnasium
import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP

_WHOLE_STATE = mujoco.mjtState.mjSTATE_INTEGRATION


def make_task(task: str, **kwargs: Any) -> "SeededTask":
    """Makes the task that Meta-World calls by this name, such as pick-place-v3."""
    return SeededTask(ALL_V3_ENVIRONMENTS[task](**kwargs))


class SeededTask(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A task whose goal follows from the seed of `reset`, and shows in the observation.

    Left alone, Meta-World ignores that seed, and keeps one goal that it hides.
    """

    env: Any

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        env._set_task_called = True
        env._partially_observable = False
        del env.sawyer_observation_space  # It was cached while the goal was hidden.
        env.observation_space = env.sawyer_observation_space
        env.seeded_rand_vec = True
        env.max_path_length = sys.maxsize  # The time limit is left to a wrapper, so that a recipe can change it.
        self.latest_observation = np.zeros(0)
        self._state_as_built = np.empty(mujoco.mj_stateSize(env.model, _WHOLE_STATE))
        mujoco.mj_getState(env.model, env.data, self._state_as_built, _WHOLE_STATE)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.env.seed(seed)
        # Some tasks place their goal's marker by where an object lies, which must not depend on the episode before.
        mujoco.mj_setState(self.env.model, self.env.data, self._state_as_built, _WHOLE_STATE)
        # A reset places the objects twice, and some tasks need the same goal both times. So the goal is drawn first,
        # and then held, as in Meta-World's own benchmarks.
        self.env._freeze_rand_vec = False
        self.env.reset_model()
        self.env._freeze_rand_vec = True
        self.latest_observation, info = self.env.reset()
        return self.latest_observation.copy(), info

    def step(self, action: Any) -> Any:
        self.latest_observation, *rest = self.env.step(action)
        return self.latest_observation.copy(), *rest


class ScriptedExpert:
    """Meta-World's scripted policy. It reads the task's own observation, whatever wrappers and stacks do to that."""

    def __init__(self, task: str) -> None:
        self._script = ENV_POLICY_MAP[task]()

    def begin_episode(self, env: Any) -> SeededTask:
        while not isinstance(env, SeededTask):
            env = env.env
        return env

    def __call__(self, _observation: Any, task: SeededTask, _rng: Any) -> tuple[np.ndarray, SeededTask, float]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A script warns whenever its action needs the clipping below.
            action = self._script.get_action(task.latest_observation.copy())
        return np.clip(action, -1, 1), task, 0.0
