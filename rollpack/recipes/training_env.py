"""Makes a dataset's environment that of training. Its sources share it, so they must have been trained alike."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rollpack.collectors import registry
from rollpack.collectors.registry import EnvSettings
from rollpack.common.settings import changed
from rollpack.errors import InputError, require
from rollpack.policies.base import Policy, TrainingEnv

log = logging.getLogger(__name__)


def shared_training_env(env: EnvSettings, policies: Mapping[str, Policy]) -> TrainingEnv:
    """What the first trained policy says, once the others are seen to agree."""
    trained = {name: policy.training_env for name, policy in policies.items() if policy.training_env is not None}
    if not trained:
        return TrainingEnv()
    first_name, first = next(iter(trained.items()))
    env_id = env.id or first.id or ""
    if first.notice and not env.id:
        log.warning("%s", first.notice)

    def require_same(key: str, name: str, ours: Any, theirs: Any) -> None:
        if registry.canonical_name(str(ours)) != registry.canonical_name(str(theirs)):
            raise InputError(
                f"Sources {first_name} and {name} were trained with different env.{key} ({ours} and {theirs}), so "
                "they cannot share a dataset. Collect them separately."
            )

    settings = {name: _settings_to_take(training, env, env_id) for name, training in trained.items()}
    for name, other in trained.items():
        if not env.id:
            require_same("id", name, first.id, other.id)
        for key in registry.training_keys(env_id):
            require_same(key, name, first.keys.get(key), other.keys.get(key))
        for key in sorted({*settings[first_name], *settings[name]}):
            require_same(key, name, settings[first_name].get(key), settings[name].get(key))
        if not _is_same_task(other, env_id):
            log.warning("The policy was trained on %s, and will run on %s.", other.id, env_id)
    return replace(first, settings=settings[first_name])


def as_in_training(env: EnvSettings, training: TrainingEnv) -> EnvSettings:
    """`training` is what `shared_training_env` has given."""
    for key, value in training.settings.items():
        name, _, argument = key.partition(".")
        env = changed(env, **{name: {**(env.kwargs or {}), argument: value} if argument else value})
    return env


def _settings_to_take(training: TrainingEnv, env: EnvSettings, env_id: str) -> dict[str, Any]:
    """The recipe's own values win, and another task need not take the same arguments."""
    if not _is_same_task(training, env_id):
        return {}
    chosen = {*(key for key, value in env if value is not None), *(f"kwargs.{name}" for name in env.kwargs or {})}
    settings = {key: value for key, value in training.settings.items() if key not in chosen}
    for key, value in settings.items():
        require(
            value is not None, f"The policy was trained with an env.{key} that rollpack cannot repeat. Set that key"
        )
    return settings


def _is_same_task(training: TrainingEnv, env_id: str) -> bool:
    return training.id is None or _task_in_any_version(training.id) == _task_in_any_version(env_id)


def _task_in_any_version(name: str) -> str:
    without_module = name.rpartition(":")[2]
    return re.sub(r"-v\d+$", "", registry.canonical_name(without_module).lower())
