"""Gymnasium's MuJoCo tasks: their keys, names and reference scores."""

import logging
from contextlib import suppress

import gymnasium
from pydantic import Field

from rollpack.collectors.base import Collector
from rollpack.collectors.families.base import GymnasiumSpec, ReferenceScores, TaskFamily, TaskList, registered_spec
from rollpack.collectors.families.general import GymnasiumKeys, factory_for, settled_by
from rollpack.collectors.record_settings import Pixels, RecordSettings
from rollpack.common.settings import changed
from rollpack.envs.display import choose_mujoco_backend, renders_off_screen
from rollpack.envs.factories import find_spec
from rollpack.errors import InputError, require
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
    fast_path: bool | None = Field(None, description="MuJoCo: step the simulator directly where that is exact.")


class MujocoFamily(TaskFamily[MujocoKeys]):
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
        from rollpack.collectors.families.mujoco.collector import MujocoCollector

        if renders_off_screen(env.kwargs or {}):
            with suppress(InputError):  # A render mode alone draws nothing, so it must work without a renderer.
                choose_mujoco_backend()
        factory = factory_for(find_spec(_runnable(str(self._gymnasium_id(str(env.id))))), env)
        fast_path = env.fast_path is not False
        return MujocoCollector(factory, changed(settled_by(factory, env), fast_path=fast_path), record, fast_path)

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
        """A name without a version, such as "hopper", means the newest version."""
        lacks_version = self.canonical_name(f"{name}-v4") is not None
        return self.canonical_name(find_spec(name).id if lacks_version else name)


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
