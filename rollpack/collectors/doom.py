"""Sample Factory's single-agent ViZDoom tasks."""

import json
import logging
from typing import Annotated, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from pydantic import Field

from rollpack.collectors.base import Collector, GymnasiumSpec, TaskFamily, TaskList, in_agent_steps
from rollpack.collectors.gymnasium import GymnasiumCollector
from rollpack.collectors.settings import GymnasiumKeys, RecordSettings, Side, wrapping_of
from rollpack.common.settings import Settings, changed, validate
from rollpack.dataset.storage.files import sha256_of
from rollpack.envs.doom.tasks import FRAMES_PER_SECOND, MULTI_AGENT_TASKS, TASKS, map_path
from rollpack.envs.factories import GymnasiumFactory
from rollpack.envs.wrapping import Wrapping
from rollpack.errors import import_extra, require
from rollpack.policies.base import TrainingEnv

log = logging.getLogger(__name__)

_ENTRY_POINT = "rollpack.envs.doom.env:DoomEnv"
_FRAME_SKIP = 4
# Each lane is a process, which is slow to start.
_LANES = 4


class Arguments(Settings):
    """The `env.kwargs` of every task. They are flags of Sample Factory's, with its defaults."""

    res_w: Side = 128
    res_h: Side = 72
    wide_aspect_ratio: bool = False
    channels_last: bool = False  # This is `pixel_format`, but not as text, which a reader would have to trust.


class DeathmatchArguments(Arguments):
    """The `env.kwargs` of a task with bots. Sample Factory applies the further flags to no other task."""

    num_bots: Annotated[int, Field(ge=0, le=15)] | None = None
    timelimit: Annotated[float, Field(ge=0.01, le=10_000)] | None = None  # It counts minutes.


class DoomFamily(TaskFamily[GymnasiumKeys]):
    """The tasks by Sample Factory's names, such as doom_basic."""

    keys = GymnasiumKeys
    spec_covers_frames = True
    training_keys = ("frame_skip", *(f"kwargs.{name}" for name in DeathmatchArguments.model_fields))

    def claims(self, env: GymnasiumKeys) -> bool:
        # An environment that a user has registered with Gymnasium under the same name stays theirs.
        return self.canonical_name(str(env.id)) is not None and env.id not in gymnasium.registry

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        name = str(self.canonical_name(str(env.id)))
        _require_single_agent(name, training)
        import_extra("vizdoom", "doom", "ViZDoom")
        env = _as_trained(changed(env, id=name), training)
        own_limit = _step_limit(env)
        limit = env.max_episode_steps or own_limit
        require(
            own_limit is None or (limit or 0) <= own_limit,
            f"{name} ends by itself after {own_limit} steps, so env.max_episode_steps cannot be {limit}",
        )
        return DoomCollector(changed(env, max_episode_steps=limit, reuse=env.reuse is not False), record)

    def canonical_name(self, name: str) -> str | None:
        spelling = name.lower().replace("-", "_")
        return spelling if spelling in TASKS or spelling in MULTI_AGENT_TASKS else None

    def task_list(self) -> TaskList:
        return TaskList("ViZDoom tasks (with the extra [doom])", {name: task.map_file for name, task in TASKS.items()})

    def makes_task_harder(self, env: GymnasiumKeys) -> bool:
        return bool(env.stop_on) or env.max_episode_steps != _step_limit(env)

    def frame_rate(self, env: GymnasiumKeys) -> float:
        return FRAMES_PER_SECOND / (env.frame_skip or _FRAME_SKIP)

    def gymnasium_spec(self, env: GymnasiumKeys) -> GymnasiumSpec | None:
        if env.frame_stack or wrapping_of(changed(env, frame_skip=None)) != Wrapping():
            return None
        spec = _spec_of(env)
        return GymnasiumSpec(spec.id, _ENTRY_POINT, spec.kwargs | (env.kwargs or {}))


class DoomCollector(GymnasiumCollector):
    """Runs a task. The game skips frames by itself and draws only the last, so no wrapper repeats the actions."""

    def __init__(self, env: GymnasiumKeys, record: RecordSettings) -> None:
        factory = GymnasiumFactory(_spec_of(env), kwargs=env.kwargs or {})
        super().__init__(factory, changed(env, frame_skip=None), record)
        self.env = changed(self.env, frame_skip=env.frame_skip)
        self.lanes = _LANES
        self.may_report_success = bool(env.wrappers)
        self.libraries = sorted({*self.libraries, "vizdoom", "opencv-python-headless", "opencv-python"})
        self.assets["map_sha256"] = sha256_of(map_path(str(env.id)))


def _require_single_agent(name: str, training: TrainingEnv) -> None:
    require(
        name in TASKS,
        f"{name} has several agents, and rollpack needs a single one. doom_duel_bots and doom_deathmatch_bots have "
        "one agent against bots",
    )
    config = json.loads(training.keys.get("sample_factory_config", "{}"))
    if TASKS[name].bots and config.get("env") == name:
        require(
            config.get("num_agents", -1) in (-1, 0, 1) and not config.get("num_humans"),
            f"The policy was trained on {name} with other players than bots (num_agents or num_humans in its config), "
            "and rollpack needs a single agent",
        )


def _as_trained(env: GymnasiumKeys, training: TrainingEnv) -> GymnasiumKeys:
    """Fills in the frame skip and each argument that the recipe leaves open, as in training or else by default."""
    model = DeathmatchArguments if TASKS[str(env.id)].bots else Arguments
    arguments = validate(model, env.kwargs or {}, f"env.kwargs of {env.id}").model_dump(exclude_unset=True)
    varied = env.vary.kwargs or {} if env.vary else {}
    trained = {
        name: _chosen(f"kwargs.{name}", arguments.get(name), training)
        for name in model.model_fields
        if name not in varied and f"kwargs.{name}" in training.keys
    }
    arguments = validate(model, arguments | trained, "the policy's config").model_dump(exclude={*varied})
    frame_skip = _chosen("frame_skip", env.frame_skip, training)
    checked = validate(GymnasiumKeys, {"frame_skip": frame_skip}, "the policy's config")
    kwargs = {name: value for name, value in arguments.items() if value is not None}
    return changed(env, frame_skip=checked.frame_skip or _FRAME_SKIP, kwargs=kwargs)


def _chosen(key: str, in_recipe: Any, training: TrainingEnv) -> Any:
    """The recipe's value if it has one, and otherwise that of training."""
    in_training = training.keys.get(key)
    if None not in (in_recipe, in_training) and in_recipe != in_training:
        log.warning("env.%s is %s, but the policy was trained with %s.", key, in_recipe, in_training)
    return in_training if in_recipe is None else in_recipe


def _step_limit(env: GymnasiumKeys) -> int | None:
    """After how many steps the task itself truncates an episode."""
    return in_agent_steps(TASKS[str(env.id)].frame_limit, env)


def _spec_of(env: GymnasiumKeys) -> EnvSpec:
    kwargs = {"task": env.id, "frame_skip": env.frame_skip or _FRAME_SKIP}
    return EnvSpec(f"rollpack/{env.id}-v0", _ENTRY_POINT, kwargs=kwargs)
