"""Updates, records and restores where everything in a MuJoCo scene stands, which is all that its pictures depend on.

After a step, MuJoCo's poses are still those from which its last substep began. A single camera shows those, as
Gymnasium's `render` does. For a list of cameras they are brought up to date. A picture cannot be drawn again from qpos
either way, since another machine may round the poses otherwise.
"""

import functools
import weakref
from typing import Any

import mujoco
import numpy as np

from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.base import Outcome, Simulator, SimulatorWrapper
from rollpack.envs.probes import Probe

# The renderer rounds the first group to float32 at once, so nothing is lost by storing that. It computes with the rest.
_FIELDS: dict[str, tuple[np.dtype, tuple[str, ...]]] = {
    "poses/objects": (np.dtype("f4"), ("geom_xpos", "geom_xmat", "site_xpos", "site_xmat", "light_xpos", "light_xdir")),
    "poses/others": (np.dtype("f8"), ("cam_xpos", "cam_xmat", "ten_wrapadr", "ten_wrapnum", "wrap_obj", "wrap_xpos")),
}
POSE_PATHS = tuple(_FIELDS)


class CurrentPoses:
    """Gives a copy of an MjData whose poses follow from its joints. Updating the original would change some rewards."""

    def __init__(self) -> None:
        self._copies: weakref.WeakKeyDictionary[mujoco.MjData, mujoco.MjData] = weakref.WeakKeyDictionary()

    def __call__(self, data: mujoco.MjData) -> mujoco.MjData:
        if data not in self._copies:
            self._copies[data] = mujoco.MjData(data.model)
        current = self._copies[data]
        for field in ("qpos", "qvel", "act", "mocap_pos", "mocap_quat"):
            getattr(current, field)[...] = getattr(data, field)
        for update in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_flex, mujoco.mj_tendon):
            update(data.model, current)
        return current


class WithCurrentPoses(SimulatorWrapper):
    """Shows the probes each scene as it stands at the instant of the observation."""

    def __init__(self, simulator: Simulator) -> None:
        super().__init__(simulator)
        self._current = CurrentPoses()
        self._by_lane: dict[int, mujoco.MjData] = {}

    def reset(self, lane: int, seed: int) -> Arrays:
        self._by_lane.pop(lane, None)
        return self._simulator.reset(lane, seed)

    def observe(self, lanes: np.ndarray) -> Arrays:
        return self._simulator.observe(lanes)

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        self._by_lane.clear()
        return self._simulator.step(lanes, actions)

    def backend(self, lane: int) -> mujoco.MjData:
        # It is updated only once for each step, so that poses which a thin file sets stay.
        if lane not in self._by_lane:
            self._by_lane[lane] = self._current(self._simulator.backend(lane))
        return self._by_lane[lane]


def data_of(backend: Any) -> Any:
    """The MjData behind what `Simulator.backend` gives, or None."""
    physics = getattr(getattr(backend, "unwrapped", None), "physics", None)  # DeepMind Control has this.
    data = backend if physics is None else physics.data.ptr
    return data if hasattr(data, "geom_xpos") else None


def pose_probes(example: Any) -> dict[str, Probe]:
    """Probes that record the poses. `example` is the backend of a simulator that has been reset."""
    return {
        path: Probe(Column(dtype, _read(fields, example).shape, extra_row=True), functools.partial(_read, fields))
        for path, (dtype, fields) in _FIELDS.items()
    }


def _read(fields: tuple[str, ...], backend: Any) -> np.ndarray:
    data = data_of(backend)
    # The zero keeps the row from being empty in a model without cameras or tendons.
    return np.concatenate([*(getattr(data, field).ravel() for field in fields), [0]])


def set_poses(backend: Any, rows: Arrays) -> None:
    """Puts a scene into the poses of one step. `rows` has one row of each pose column."""
    data = data_of(backend)
    for path, (_, fields) in _FIELDS.items():
        start = 0
        for array in (getattr(data, field) for field in fields):
            array[...] = rows[path][start : start + array.size].reshape(array.shape)
            start += array.size
