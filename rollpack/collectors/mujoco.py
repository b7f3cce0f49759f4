"""Gymnasium's MuJoCo tasks, on the fast path wherever that is seen to be exact."""

import logging
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from rollpack.collectors.base import RecordSettings, refuse_other_keys
from rollpack.collectors.gymnasium import GymnasiumCollector, registered
from rollpack.envs import factories, names
from rollpack.envs.base import Simulator
from rollpack.envs.settings import EnvSettings
from rollpack.errors import InputError, one_line

log = logging.getLogger(__name__)

_CHECKED_STEPS = 60
_OLD_GYMNASIUM = gymnasium.__version__.startswith("0.")


def collector(env: EnvSettings, record: RecordSettings, trained_on: dict[str, Any]) -> "MujocoCollector | None":
    name = env.id or ""
    unversioned = names.mujoco_id(f"{name}-v4")
    env_id = names.mujoco_id(factories.find_spec(name).id if unversioned else name)
    if env_id is None:
        return None
    refuse_other_keys(env, ["kwargs", "fast_path"])
    if _OLD_GYMNASIUM and (env_id.endswith("v5") or env_id.startswith("Swimmer")):
        raise InputError(
            f"{env_id} needs Gymnasium 1.0 or later, not the {gymnasium.__version__} that Sample Factory pins. Use an "
            "environment without the extra [sample-factory]."
        )
    if env_id == "Pusher-v4" and not _OLD_GYMNASIUM:
        log.warning("Gymnasium refuses Pusher-v4 on this MuJoCo, so Pusher-v5 is used. Its object and rewards differ.")
        env_id = "Pusher-v5"
    env = env.model_copy(update={"fast_path": env.fast_path is not False})
    return MujocoCollector(*registered(factories.find_spec(env_id), env), record)


class MujocoCollector(GymnasiumCollector):
    def __init__(self, factory: factories.GymnasiumFactory, env: EnvSettings, record: RecordSettings) -> None:
        from rollpack.envs.mujoco_tasks import TASKS

        super().__init__(factory, env, record)
        self._factory = factory
        self.direct = bool(env.fast_path) and factory.spec.name in TASKS
        if self.direct and (obstacle := self._obstacle()):
            log.warning("%s runs through Gymnasium, not on the fast path: %s.", env.id, obstacle)
            self.direct = False
        if self.direct:
            self.lanes = 128  # a step's array maths costs much the same however many there are

    def simulator(self, lanes: int) -> Simulator:
        from rollpack.envs.mujoco_direct import DirectSimulator

        if not self.direct:
            return super().simulator(lanes)
        dtype = self.layout.columns["observations"].dtype
        return DirectSimulator(self._factory, dtype, lanes)

    def _obstacle(self) -> str | None:
        if self.env.kwargs or self.record.infos:
            return f"{'env.kwargs' if self.env.kwargs else 'record.infos'} is set"
        try:
            with closing(self.simulator(1)) as fast, closing(super().simulator(1)) as stock:
                return self._first_difference(fast, stock)
        except Exception as error:
            return f"its check failed with {one_line(error)}"

    def _first_difference(self, fast: Simulator, stock: Simulator) -> str | None:
        lane, column = np.zeros(1, np.intp), self.layout.columns["actions"]
        random = np.random.default_rng(0)
        ended = True
        for step in range(_CHECKED_STEPS):
            if ended and not np.array_equal(fast.reset(0, step)["observations"], stock.reset(0, step)["observations"]):
                return "its first observation differs from Gymnasium's"
            actions = {"actions": random.uniform(-1, 1, (1, *column.shape)).astype(column.dtype)}
            ours, theirs = fast.step(lane, actions), stock.step(lane, actions)
            if not np.array_equal(ours.columns["observations"], theirs.columns["observations"]):
                return "its observations differ from Gymnasium's"
            if not np.allclose(ours.columns["rewards"], theirs.columns["rewards"], rtol=1e-7, atol=1e-9):
                return "its rewards differ from Gymnasium's"
            if ours.terminated != theirs.terminated:
                return "its endings differ from Gymnasium's"
            ended = bool(theirs.terminated[0] or theirs.truncated[0])
        return None
