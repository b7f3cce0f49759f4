"""MuJoCo's fast path. Each lane costs one call to `mj_step`; the rest of a step is done for all lanes at once."""

import copy
from typing import Any, cast
from xml.etree import ElementTree

import gymnasium
import mujoco
import numpy as np

from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.base import ONLY_LANE, Outcome, Simulator
from rollpack.envs.mujoco.model_factors import ModelFactors
from rollpack.envs.mujoco.stability import StabilityCheck
from rollpack.envs.mujoco.tasks import BATCHED_TASKS
from rollpack.envs.variation import Variation

_COMPARED_STEPS = 60


class _Field:
    """One array of each lane's MjData."""

    def __init__(self, views: list[np.ndarray]) -> None:
        self.views = views
        self._buffers = [view.data for view in views]

    def gather(self, lanes: list[int] | None = None) -> np.ndarray:
        """A row for each of these lanes, or for all. Joining bytes is several times quicker than joining arrays."""
        buffers = self._buffers if lanes is None else [self._buffers[lane] for lane in lanes]
        return np.ndarray((len(buffers), *self.views[0].shape), self.views[0].dtype, bytearray().join(buffers))


class FastPathSimulator:
    """Steps MuJoCo directly. The lanes share one Gymnasium environment for their resets.

    They share its model too, unless `variation` has factors on that. It may have no other keys.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], dtype: np.dtype, lanes: int, variation: Variation) -> None:
        self._env = cast(Any, env.unwrapped)
        model = self._env.model
        skip_impossible_contacts(model)
        self._frame_skip = self._env.frame_skip
        self._task = BATCHED_TASKS[self._env.spec.name](model, self._frame_skip, self._env.spec.version)
        self._variation = variation
        self._factors = ModelFactors(model, variation.names_in("model")) if variation else None
        self._models = _copies_without_textures(self._env.fullpath, lanes) if variation else [model] * lanes
        self._data = [mujoco.MjData(lane_model) for lane_model in self._models]
        self._stability_checks = [StabilityCheck(data) for data in self._data]
        self._warnings = _Field([check.warnings for check in self._stability_checks])
        self._controls = [data.ctrl.data for data in self._data]
        self._fields = {name: _Field([getattr(data, name) for data in self._data]) for name in self._task.fields}
        for name in self._task.model_fields if variation else ():
            self._fields[name] = _Field([getattr(lane_model, name) for lane_model in self._models])
        self._state = {name: field.gather() for name, field in self._fields.items()}
        self._observations = np.zeros((lanes, *self._env.observation_space.shape), dtype)
        self.current_lane = np.zeros(1, np.int64)

    def reset(self, lane: int, seed: int) -> Arrays:
        if self._factors:
            self._factors.scale(self._models[lane], self._data[lane], self._variation.draws(seed).values())
        # Gymnasium's own reset runs on this lane's data, so that a seed gives the start that it gives there.
        self._env.model, self._env.data = self._models[lane], self._data[lane]
        self._observations[lane], _ = self._env.reset(seed=seed)
        for name, field in self._fields.items():
            self._state[name][lane] = field.views[lane]
        return {"observations": self._observations[lane].copy()}

    def observe(self, lanes: np.ndarray) -> Arrays:
        return {"observations": self._observations.take(lanes, axis=0)}

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        self._advance_physics(lanes.tolist(), actions["actions"].astype(np.float64))
        before, after = self._update_state(lanes)
        observations, rewards, terminated = self._task.evaluate(before, after, actions["actions"])
        observations = observations.astype(self._observations.dtype)
        self._observations[lanes] = observations
        return Outcome({"observations": observations, "rewards": rewards}, terminated, np.zeros(len(lanes), bool))

    def backend(self, lane: int) -> mujoco.MjData:
        return self._data[lane]

    def environment(self, lane: int) -> gymnasium.Env[Any, Any]:
        """A twin of the shared environment that has this lane's data. `copy.copy` would build a new simulation."""
        twin = object.__new__(type(self._env))
        vars(twin).update(vars(self._env), model=self._models[lane], data=self._data[lane])
        return twin

    def close(self) -> None:
        self._env.close()

    def _advance_physics(self, lanes: list[int], controls: np.ndarray) -> None:
        # This loop runs once for each lane and step, so it uses local names, and memoryviews of the arrays.
        models, frame_skip, data, lane_controls = self._models, self._frame_skip, self._data, self._controls
        current_lane, mj_step = self.current_lane.data, mujoco.mj_step
        needs_contact_forces = "cfrc_ext" in self._fields
        all_controls, width = controls.ravel().data, controls.shape[1]
        for lane, start in zip(lanes, range(0, controls.size, width), strict=True):
            current_lane[0] = lane
            lane_controls[lane][:] = all_controls[start : start + width]
            mj_step(models[lane], data[lane], frame_skip)
            if needs_contact_forces:
                mujoco.mj_rnePostConstraint(models[lane], data[lane])
        if np.count_nonzero(self._warnings.gather(lanes)):
            for lane in lanes:
                self._stability_checks[lane].raise_if_unstable(lane)

    def _update_state(self, lanes: np.ndarray) -> tuple[Arrays, Arrays]:
        """Returns the task's fields for these lanes, from before the step and after it."""
        if len(lanes) == len(self._data):
            before = self._state
            self._state = {name: field.gather() for name, field in self._fields.items()}
            return before, self._state
        before = {name: values[lanes] for name, values in self._state.items()}
        after = {name: field.gather(lanes.tolist()) for name, field in self._fields.items()}
        for name, values in after.items():
            self._state[name][lanes] = values
        return before, after


def skip_impossible_contacts(model: mujoco.MjModel) -> None:
    """Turns off the search for contacts if no two geoms may touch. It would be a fifth of Reacher's step."""
    if not model.npair and not (model.geom_contype[:, None] & model.geom_conaffinity).any():
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)


def _copies_without_textures(xml_file: str, count: int) -> list[mujoco.MjModel]:
    """Copies of one of Gymnasium's models. Its textures would be most of their size, and a camera has its own."""
    root = ElementTree.parse(xml_file).getroot()
    for assets in root.iter("asset"):
        assets[:] = [asset for asset in assets if asset.tag != "texture"]
    for material in root.iter("material"):
        material.attrib.pop("texture", None)
    model = mujoco.MjModel.from_xml_string(ElementTree.tostring(root, "unicode"))
    skip_impossible_contacts(model)
    return [copy.copy(model) for _ in range(count)]


def first_difference(fast: Simulator, stock: Simulator, action_column: Column) -> str | None:
    """Takes the same random steps on the fast path and through Gymnasium, and says what differs, if anything does."""
    random = np.random.default_rng(0)
    needs_reset = True
    for step in range(_COMPARED_STEPS):
        if needs_reset:
            our_start, their_start = fast.reset(0, seed=step), stock.reset(0, seed=step)
            if not np.array_equal(our_start["observations"], their_start["observations"]):
                return "its first observation differs from Gymnasium's"
        actions = {"actions": random.uniform(-1, 1, (1, *action_column.shape)).astype(action_column.dtype)}
        ours, theirs = fast.step(ONLY_LANE, actions), stock.step(ONLY_LANE, actions)
        if not np.array_equal(ours.columns["observations"], theirs.columns["observations"]):
            return "its observations differ from Gymnasium's"
        if not np.allclose(ours.columns["rewards"], theirs.columns["rewards"], rtol=1e-7, atol=1e-9):
            return "its rewards differ from Gymnasium's"
        if ours.terminated[0] != theirs.terminated[0]:
            return "its endings differ from Gymnasium's"
        needs_reset = bool(theirs.terminated[0] or theirs.truncated[0])
    return None
