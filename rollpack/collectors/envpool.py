"""EnvPool's tasks, by ids such as envpool/Go1JoystickFlatTerrain-v1."""

import sys
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rollpack.collectors.base import Collector, GymnasiumSpec, TaskFamily
from rollpack.collectors.gymnasium import GymnasiumCollector, factory_for, settled_by
from rollpack.collectors.settings import GymnasiumKeys, RecordSettings, variation_of
from rollpack.common.settings import changed
from rollpack.envs.envpool_task import import_envpool, suite_of
from rollpack.envs.factories import GymnasiumFactory
from rollpack.errors import UnknownEnvironmentError, blaming_input, require
from rollpack.policies.base import TrainingEnv

_PREFIX = "envpool/"
_ENTRY_POINT = "rollpack.envs.envpool_task:EnvPoolTask"
_SPEC_ID = "rollpack/EnvPoolTask-v0"
_NO_TIME_LIMIT = 2**31 - 1
# A pool with one of MuJoCo Playground's robots holds about 200 MB.
_LANES = 4
_SETTINGS_OF_THE_POOL = ("num_envs", "batch_size", "num_threads", "seed", "env_seed", "max_episode_steps", "task")


class EnvPoolFamily(TaskFamily[GymnasiumKeys]):
    """The tasks whose ids begin with envpool/. `env.kwargs` has EnvPool's settings for the task."""

    keys = GymnasiumKeys

    def claims(self, env: GymnasiumKeys) -> bool:
        return str(env.id).lower().startswith(_PREFIX)

    def require_known(self, env: GymnasiumKeys) -> None:
        _task_of(env)

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        for name in [*(env.kwargs or {}), *variation_of(env).names_in("kwargs")]:
            require(name not in _SETTINGS_OF_THE_POOL, f"env.kwargs.{name} is rollpack's to set for {env.id}")
        factory = _factory(env)
        settled = changed(settled_by(factory, env), id=_PREFIX + factory.spec.kwargs["task"])
        collector = EnvPoolCollector(factory, settled, record)
        collector.lanes = _LANES
        return collector

    def known_names(self) -> list[str]:
        envpool = sys.modules.get("envpool")
        return [_PREFIX + task for task in envpool.list_all_envs()] if envpool else []

    def makes_task_harder(self, env: GymnasiumKeys) -> bool:
        return bool(env.stop_on)

    def gymnasium_spec(self, env: GymnasiumKeys) -> GymnasiumSpec:
        frame_limit = env.max_episode_steps and env.max_episode_steps * (env.frame_skip or 1)
        arguments = {"task": str(env.id)[len(_PREFIX) :], "frame_limit": frame_limit, **(env.kwargs or {})}
        return GymnasiumSpec(_SPEC_ID, _ENTRY_POINT, arguments)


class EnvPoolCollector(GymnasiumCollector):
    """Runs each episode in a pool of its own, which is made with the episode's seed."""

    mends_endings = False  # A pool resets itself only in the step after an ending.

    def _vet_what_is_carried_over(self) -> None:
        """A new pool carries nothing over, and the search would make dozens of them. Wrappers may, though."""
        if self._wrapping.wrappers:
            super()._vet_what_is_carried_over()

    def _libraries_of(self, example: gymnasium.Env[Any, Any]) -> list[str]:
        return sorted({"envpool", *super()._libraries_of(example)})


def _task_of(env: GymnasiumKeys) -> str:
    """EnvPool's own spelling of the id. Some of its ids differ in letter case alone, so an exact one goes first."""
    tasks = import_envpool().list_all_envs()
    name = str(env.id)[len(_PREFIX) :]
    matches = [name] if name in tasks else [task for task in tasks if task.lower() == name.lower()]
    if not matches:
        raise UnknownEnvironmentError(f"Unknown environment {env.id}.")
    return str(matches[0])


def _factory(env: GymnasiumKeys) -> GymnasiumFactory:
    task = _task_of(env)
    # Some of these crash, and all start game processes that rollpack could not answer for.
    require(suite_of(task) != "vizdoom", f"For ViZDoom, use a task such as doom_basic in the place of {env.id}")
    with blaming_input(f"Cannot make {env.id}"):
        own_limit = import_envpool().make_spec(task, **env.kwargs or {}).config.max_episode_steps
    spec = EnvSpec(_SPEC_ID, _ENTRY_POINT, max_episode_steps=None if own_limit == _NO_TIME_LIMIT else own_limit)
    factory = factory_for(spec, env)
    return replace(factory, spec=replace(spec, kwargs={"task": task, "frame_limit": factory.max_episode_steps}))
