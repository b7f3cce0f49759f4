"""The rollout loop, and a collector for each family of tasks that supplies its parts."""

import importlib
from typing import Any

from rollpack.collectors.base import Collector, RecordSettings
from rollpack.envs.factories import is_custom_sample_factory_env
from rollpack.envs.settings import EnvSettings
from rollpack.errors import InputError

# Each module has `collector(env, record, trained_on)`, which gives None for a task of another family.
FAMILIES = ("mujoco", "atari", "gymnasium")


def collector_for(env: EnvSettings, record: RecordSettings, trained_on: dict[str, Any]) -> Collector:
    name = (env.id or str(trained_on.get("id", ""))).strip()
    if not name:
        raise InputError("This policy names no environment. Pass one with --env; `rollpack list` shows the tasks.")
    env = env.model_copy(update={"id": name})
    custom = env.sample_factory_config is not None or is_custom_sample_factory_env(name)
    for family in FAMILIES[-1:] if custom else FAMILIES:
        found: Collector | None = importlib.import_module(f"{__name__}.{family}").collector(env, record, trained_on)
        if found is not None:
            return found
    raise AssertionError("the last family takes every task")
