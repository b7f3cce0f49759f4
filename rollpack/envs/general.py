"""Any Gymnasium environment, a copy for each lane."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.spaces import Arrays, Space, Spec
from rollpack.envs.base import Outcome
from rollpack.errors import LaneError


def mujoco_data(env: gymnasium.Env[Any, Any]) -> Any:
    """The environment's MjData, if it has one."""
    mujoco, data = sys.modules.get("mujoco"), getattr(env.unwrapped, "data", None)
    return data if mujoco and isinstance(data, mujoco.MjData) else None


class GymnasiumSimulator:
    def __init__(
        self,
        factory: Callable[[], gymnasium.Env[Any, Any]],
        observation_space: Space,
        action_space: Space,
        lanes: int,
        *,
        infos: bool = False,
    ) -> None:
        self._factory, self._infos = factory, infos
        self._observation_space, self._action_space = observation_space, action_space
        self._envs: dict[int, gymnasium.Env[Any, Any]] = {}
        self._physics: dict[int, Any] = {}
        self._current = {
            path: np.zeros((lanes, *spec.shape), spec.dtype)
            for path, spec in spaces.leaves(observation_space, "observations").items()
        }
        self.cursor = np.zeros(1, np.int64)

    def reset(self, lane: int, seed: int) -> Arrays:
        if lane not in self._envs:
            self._envs[lane] = self._factory()
        self._take(lane, self._envs[lane].reset(seed=seed)[0])
        first = {path: np.array(values[lane]) for path, values in self._current.items()}
        if (data := mujoco_data(self._envs[lane])) is not None:
            from rollpack.envs.mujoco_health import Physics

            self._physics[lane] = Physics(data)
        return first

    def observe(self, lanes: np.ndarray) -> Arrays:
        return {path: values[lanes] for path, values in self._current.items()}

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        rewards, terminated, truncated = np.empty(len(lanes)), np.empty(len(lanes), bool), np.empty(len(lanes), bool)
        infos = []
        for row, lane in enumerate(lanes.tolist()):
            self.cursor[0] = lane
            observation, reward, terminated[row], truncated[row], info = self._envs[lane].step(
                self._action(actions, row)
            )
            rewards[row] = reward.item() if isinstance(reward, np.ndarray) else reward
            if self._physics:
                self._physics[lane].check(lane)
            self._take(lane, observation)
            if self._infos:
                infos.append(_snapshot(info))
        columns = {**self.observe(lanes), "rewards": rewards}
        return Outcome(columns, terminated, truncated, infos if self._infos else None)

    def _action(self, actions: Arrays, row: int) -> Any:
        def own_copy(path: str, spec: Spec) -> Any:  # an environment may change what it is given
            return int(actions[path][row]) if spec.kind == "Discrete" else np.array(actions[path][row])

        return spaces.map_leaves(self._action_space, "actions", own_copy)

    def _take(self, lane: int, observation: Any) -> None:
        """Copies at once, since an environment may reuse its buffers."""
        for path, value in spaces.flatten(self._observation_space, "observations", observation).items():
            array, current = np.asarray(value), self._current[path]
            if array.shape != current.shape[1:]:
                raise LaneError(lane, f"{path} has shape {array.shape}, but its space says {current.shape[1:]}")
            try:
                with np.errstate(over="raise"):
                    current[lane] = array
            except FloatingPointError:
                raise LaneError(lane, f"{path} has values too large for {current.dtype}. Set record.float64") from None
            if current.dtype.kind != "f" and array.dtype != current.dtype and (current[lane] != array).any():
                raise LaneError(lane, f"{path} has values that its space's dtype, {current.dtype}, cannot hold")

    def subject(self, lane: int) -> Any:
        return self._physics[lane].data if lane in self._physics else self._envs[lane]

    def close(self) -> None:
        for env in self._envs.values():
            env.close()
        self._envs.clear()


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _snapshot(child) for key, child in value.items()}
    return copy.deepcopy(value) if isinstance(value, np.ndarray | list | tuple) else value
