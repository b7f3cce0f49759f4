"""MuJoCo's fast path: one model, an MjData for each lane, and no Python per lane but the call to `mj_step`."""

from typing import Any, cast

import mujoco
import numpy as np

from rollpack.dataset.spaces import Arrays
from rollpack.envs.base import Outcome
from rollpack.envs.factories import GymnasiumFactory
from rollpack.envs.mujoco_health import Physics
from rollpack.envs.mujoco_tasks import TASKS


class DirectSimulator:
    def __init__(self, factory: GymnasiumFactory, dtype: np.dtype, lanes: int) -> None:
        self._env = cast(Any, factory().unwrapped)
        self._model, self._frame_skip = self._env.model, self._env.frame_skip
        self._task = TASKS[factory.spec.name](self._model, self._frame_skip, factory.spec.version or 0)
        self._data = [mujoco.MjData(self._model) for _ in range(lanes)]
        self._physics = [Physics(data) for data in self._data]
        self._fault_counts = [physics.fault_counts for physics in self._physics]
        self._controls = [data.ctrl for data in self._data]
        # Views into each MjData, so that one concatenation gathers a field of all lanes.
        self._views = {field: [getattr(data, field)[None] for data in self._data] for field in self._task.fields}
        self._state = {field: np.concatenate(views) for field, views in self._views.items()}
        self._observations = np.zeros((lanes, *self._env.observation_space.shape), dtype)
        self.cursor = np.zeros(1, np.int64)

    def reset(self, lane: int, seed: int) -> Arrays:
        # Gymnasium's own reset, lent this lane's data.
        self._env.data = self._data[lane]
        self._observations[lane] = self._env.reset(seed=seed)[0]
        for field, views in self._views.items():
            self._state[field][lane] = views[lane]
        return {"observations": self._observations[lane].copy()}

    def observe(self, lanes: np.ndarray) -> Arrays:
        return {"observations": self._observations.take(lanes, axis=0)}

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        model, frame_skip, datas, controls = self._model, self._frame_skip, self._data, self._controls
        cursor, advance, contact_forces = self.cursor.data, mujoco.mj_step, "cfrc_ext" in self._views
        active = lanes.tolist()
        for lane, control in zip(active, actions["actions"].astype(np.float64), strict=True):
            cursor[0] = lane
            controls[lane][...] = control
            advance(model, datas[lane], frame_skip)
            if contact_forces:
                mujoco.mj_rnePostConstraint(model, datas[lane])
        if np.count_nonzero(np.concatenate(self._fault_counts)):
            for lane in active:
                self._physics[lane].check(lane)

        if len(active) == len(datas):
            before = self._state
            after = self._state = {field: np.concatenate(views) for field, views in self._views.items()}
        else:
            before = {field: values[lanes] for field, values in self._state.items()}
            after = {field: np.concatenate([views[lane] for lane in active]) for field, views in self._views.items()}
            for field, values in after.items():
                self._state[field][lanes] = values
        observations, rewards, terminated = self._task.evaluate(before, after, actions["actions"])
        self._observations[lanes] = observations = observations.astype(self._observations.dtype)
        columns = {"observations": observations, "rewards": rewards}
        return Outcome(columns, terminated, np.zeros(len(active), bool))

    def subject(self, lane: int) -> mujoco.MjData:
        return self._data[lane]

    def close(self) -> None:
        self._env.close()
