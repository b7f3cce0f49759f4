"""The sources of a dataset share one environment, so their policies must have been trained alike."""

import logging
from collections.abc import Mapping
from typing import Any

from rollpack.collectors.families import registry
from rollpack.errors import InputError
from rollpack.policies.base import Policy, TrainingEnv

log = logging.getLogger(__name__)


def shared_training_env(chosen_id: str | None, policies: Mapping[str, Policy]) -> TrainingEnv:
    """What the first trained policy says, once the others are seen to agree. `chosen_id` is the recipe's `env.id`."""
    trained = {name: policy.training_env for name, policy in policies.items() if policy.training_env is not None}
    if not trained:
        return TrainingEnv()
    first_name, first = next(iter(trained.items()))
    env_id = chosen_id or first.id or ""
    if first.notice and not chosen_id:
        log.warning("%s", first.notice)

    def require_same(key: str, name: str, ours: Any, theirs: Any) -> None:
        if registry.canonical_name(str(ours)) != registry.canonical_name(str(theirs)):
            raise InputError(
                f"Sources {first_name} and {name} were trained with different env.{key} ({ours} and {theirs}), so "
                "they cannot share a dataset. Collect them separately."
            )

    for name, other in trained.items():
        if not chosen_id:
            require_same("id", name, first.id, other.id)
        for key in registry.training_keys(env_id):
            require_same(key, name, first.keys.get(key), other.keys.get(key))
        if other.id is not None and _task_in_any_version(other.id) != _task_in_any_version(env_id):
            log.warning("The policy was trained on %s, and will run on %s.", other.id, env_id)
    return first


def _task_in_any_version(name: str) -> str:
    return registry.canonical_name(name).partition("-v")[0]
