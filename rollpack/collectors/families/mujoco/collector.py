"""Runs a MuJoCo task on the fast path, wherever that is seen to give what Gymnasium gives."""

import logging
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from rollpack.collectors.base import EnvKeys
from rollpack.collectors.gymnasium_collector import GymnasiumCollector
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common import versions
from rollpack.envs.base import ONLY_LANE, Simulator
from rollpack.envs.factories import GymnasiumFactory
from rollpack.envs.mujoco.camera import find_driver
from rollpack.envs.mujoco.direct import DirectSimulator
from rollpack.envs.mujoco.tasks import TASKS
from rollpack.envs.shaping import Shaping
from rollpack.errors import one_line

log = logging.getLogger(__name__)

_COMPARED_STEPS = 60
# The array maths of a step costs much the same for any number of lanes, so many lanes pay off.
_FAST_PATH_LANES = 256


class MujocoCollector(GymnasiumCollector):
    known_to_repeat = True
    factory: GymnasiumFactory

    def __init__(self, factory: GymnasiumFactory, env: EnvKeys, record: RecordSettings, wants_fast_path: bool) -> None:
        super().__init__(factory, env, record)
        if record.pixels and not find_driver().is_software:  # A GPU's driver need not draw the same picture twice.
            self.known_to_repeat = False
        self.on_fast_path = False
        if wants_fast_path and factory.spec.name in TASKS:
            obstacle = self._obstacle_to_fast_path()
            if obstacle:
                log.warning("%s runs through Gymnasium, not on the fast path: %s.", env.id, obstacle)
            else:
                self.on_fast_path = True
                self.lanes = _FAST_PATH_LANES
        # Gymnasium's own rewards may call BLAS, and pictures need OpenGL. Both pick their code by the hardware.
        if self.on_fast_path and not record.pixels:
            self.indifferent_to = versions.HARDWARE

    def _simulator_of_frames(self, lanes: int) -> Simulator:
        return self._direct_simulator(lanes) if self.on_fast_path else super()._simulator_of_frames(lanes)

    def _libraries_of(self, example: gymnasium.Env[Any, Any]) -> list[str]:
        return super()._libraries_of(example) if self._shaping.wrappers else ["gymnasium", "mujoco"]

    def _direct_simulator(self, lanes: int) -> DirectSimulator:
        return DirectSimulator(self.factory(), self.layout.columns["observations"].dtype, lanes)

    def _obstacle_to_fast_path(self) -> str | None:
        if self.factory.kwargs:
            return "env.kwargs is set"
        for key, value in vars(self._shaping).items():
            if value != getattr(Shaping(), key):
                return f"env.{key} is set"
        if not self._reuse:
            return "env.reuse is false"
        if self.record.infos:
            return "record.infos is set"
        try:
            with closing(self._direct_simulator(1)) as fast, closing(super()._simulator_of_frames(1)) as stock:
                return self._first_difference(fast, stock)
        except Exception as error:
            return f"its check failed with {one_line(error)}"

    def _first_difference(self, fast: Simulator, stock: Simulator) -> str | None:
        action_column = self.layout.columns["actions"]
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
