"""Gymnasium's MuJoCo tasks. They run on the fast path of envs/mujoco/ wherever that gives what Gymnasium gives."""

import logging
from contextlib import closing, suppress
from typing import Any

import gymnasium
from pydantic import Field

from rollpack.collectors.base import Collector, GymnasiumSpec, ReferenceScores, TaskFamily, TaskList, registered_spec
from rollpack.collectors.gymnasium import LANES_FOR_CHEAP_STEPS, GymnasiumCollector, factory_for, settled_by
from rollpack.collectors.settings import GymnasiumKeys, Pixels, RecordSettings
from rollpack.common import versions
from rollpack.common.settings import changed
from rollpack.envs.base import Simulator
from rollpack.envs.factories import GymnasiumFactory, choose_mujoco_backend, find_spec, renders_off_screen
from rollpack.envs.wrapping import Wrapping
from rollpack.errors import InputError, one_line, require
from rollpack.policies.base import TrainingEnv

log = logging.getLogger(__name__)

# These are Sample Factory's names for the tasks.
TASKS = {
    "mujoco_ant": "Ant-v4",
    "mujoco_doublependulum": "InvertedDoublePendulum-v4",
    "mujoco_halfcheetah": "HalfCheetah-v4",
    "mujoco_hopper": "Hopper-v4",
    "mujoco_humanoid": "Humanoid-v4",
    "mujoco_pendulum": "InvertedPendulum-v4",
    "mujoco_pusher": "Pusher-v4",
    "mujoco_reacher": "Reacher-v4",
    "mujoco_standup": "HumanoidStandup-v4",
    "mujoco_swimmer": "Swimmer-v4",
    "mujoco_walker": "Walker2d-v4",
}
_V4_AND_V5_IDS = [*TASKS.values(), *(env_id.replace("-v4", "-v5") for env_id in TASKS.values())]
_ID_BY_LOWERCASE_NAME = TASKS | {env_id.lower(): env_id for env_id in _V4_AND_V5_IDS}

# These are D4RL's random and expert returns, from infos.py in Farama-Foundation/D4RL.
_RANDOM_AND_EXPERT_SCORES = {
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "Ant": (-325.6, 3879.7),
}
_OLD_GYMNASIUM = gymnasium.__version__.startswith("0.")


class MujocoKeys(GymnasiumKeys):
    """The [env] keys of a MuJoCo task."""

    fast_path: bool | None = Field(
        None,
        description="MuJoCo: step the simulator directly, which is faster and gives the same episodes. Default: true.",
    )


class MujocoFamily(TaskFamily[MujocoKeys]):
    """Versions 4 and 5 of Gymnasium's MuJoCo tasks, by their ids or by Sample Factory's names."""

    keys = MujocoKeys
    known_to_repeat = True

    def claims(self, env: MujocoKeys) -> bool:
        return self._gymnasium_id(str(env.id)) is not None

    def require_as_named(self, env: MujocoKeys, training: TrainingEnv) -> None:
        require(
            _OLD_GYMNASIUM or str(env.id).lower() != "pusher-v4",
            "Gymnasium refuses Pusher-v4 on this MuJoCo. Pass --env Pusher-v5, whose object and rewards differ",
        )

    def collector(self, env: MujocoKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        if renders_off_screen(env.kwargs or {}):
            with suppress(InputError):  # A render mode alone draws nothing, so it must work without a renderer.
                choose_mujoco_backend()
        factory = factory_for(find_spec(_runnable(str(self._gymnasium_id(str(env.id))))), env)
        env = changed(settled_by(factory, env), fast_path=env.fast_path is not False)
        return MujocoCollector(factory, env, record)

    def canonical_name(self, name: str) -> str | None:
        return _ID_BY_LOWERCASE_NAME.get(name.lower().replace("mujoco-", "mujoco_"))

    def task_list(self) -> TaskList:
        return TaskList("MuJoCo tasks (the v5 ids work too)", TASKS)

    def reference_scores(self, env_id: str) -> ReferenceScores | None:
        scores = _RANDOM_AND_EXPERT_SCORES.get(_without_version(env_id))
        if scores is None:
            return None
        return ReferenceScores(
            *scores, "D4RL-normalised", "0 is random and 100 expert. D4RL measured both on the v2 tasks."
        )

    def film_pixels(self, side: int) -> Pixels:
        return Pixels.model_construct(size=[side, side])

    def jat_name(self, env_id: str) -> str | None:
        for name, task_id in TASKS.items():
            if _without_version(task_id) == _without_version(env_id):
                return name.replace("_", "-")
        return None

    def gymnasium_spec(self, env: MujocoKeys) -> GymnasiumSpec | None:
        return registered_spec(env.id, env.kwargs or {})

    def _gymnasium_id(self, name: str) -> str | None:
        """The id that a name means. A name without a version, such as "hopper", means the newest."""
        lacks_version = self.canonical_name(f"{name}-v4") is not None
        return self.canonical_name(find_spec(name).id if lacks_version else name)


class MujocoCollector(GymnasiumCollector):
    """Runs a task on the fast path where a short trial shows it to be exact, and through Gymnasium otherwise."""

    known_to_repeat = True
    may_report_success = False
    factory: GymnasiumFactory

    def __init__(self, factory: GymnasiumFactory, env: MujocoKeys, record: RecordSettings) -> None:
        from rollpack.envs.mujoco.camera import find_driver
        from rollpack.envs.mujoco.tasks import BATCHED_TASKS

        super().__init__(factory, env, record)
        if record.pixels and not find_driver().is_software:  # A GPU's driver need not draw the same picture twice.
            self.known_to_repeat = False
        self.on_fast_path = False
        if env.fast_path and factory.spec.name in BATCHED_TASKS:
            obstacle = self._obstacle_to_fast_path()
            if obstacle:
                log.warning("%s runs through Gymnasium, not on the fast path: %s.", env.id, obstacle)
            else:
                self.on_fast_path = True
                self.lanes = LANES_FOR_CHEAP_STEPS
        # Gymnasium's own rewards may call BLAS, and pictures need OpenGL. Both pick their code by the hardware.
        if self.on_fast_path and not record.pixels:
            self.indifferent_to = versions.HARDWARE

    def _unstacked_simulator(self, lanes: int) -> Simulator:
        return self._fast_simulator(lanes) if self.on_fast_path else super()._unstacked_simulator(lanes)

    def _libraries_of(self, example: gymnasium.Env[Any, Any]) -> list[str]:
        return super()._libraries_of(example) if self._wrapping.wrappers else ["gymnasium", "mujoco"]

    def _fast_simulator(self, lanes: int) -> Simulator:
        from rollpack.envs.mujoco.fast_path import FastPathSimulator

        return FastPathSimulator(self.factory(), self.layout.columns["observations"].dtype, lanes, self._variation)

    def _obstacle_to_fast_path(self) -> str | None:
        from rollpack.envs.mujoco.fast_path import first_difference

        if self.factory.kwargs:
            return "env.kwargs is set"
        for table in ("kwargs", "reset_options"):
            if self._variation.names_in(table):
                return f"env.vary.{table} is set"
        for key, value in vars(self._wrapping).items():
            if value != getattr(Wrapping(), key):
                return f"env.{key} is set"
        if not self._reuse:
            return "env.reuse is false"
        if self.record.infos:
            return "record.infos is set"
        try:
            with closing(self._fast_simulator(1)) as fast, closing(super()._unstacked_simulator(1)) as stock:
                return first_difference(fast, stock, self.layout.columns["actions"])
        except Exception as error:
            return f"its check failed with {one_line(error)}"


def _without_version(env_id: str) -> str:
    return env_id.partition("-")[0]


def _runnable(env_id: str) -> str:
    """The id to run under the Gymnasium that is installed."""
    if _OLD_GYMNASIUM and (env_id.endswith("v5") or env_id.startswith("Swimmer")):
        raise InputError(
            f"{env_id} needs Gymnasium 1.0 or later, not the {gymnasium.__version__} that Sample Factory pins. Use an "
            "environment without the extra [sample-factory]."
        )
    if env_id == "Pusher-v4" and not _OLD_GYMNASIUM:
        log.warning("Gymnasium refuses Pusher-v4 on this MuJoCo, so Pusher-v5 is used. Its object and rewards differ.")
        return "Pusher-v5"
    return env_id
