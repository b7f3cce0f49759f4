"""Makes a recipe's environment as it was in training, and sees that each of the recipe's policies fits it."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rollpack.collectors import registry
from rollpack.collectors.base import Collector
from rollpack.collectors.registry import EnvSettings
from rollpack.collectors.settings import RecordSettings
from rollpack.common.deadline import START_UP_SECONDS, deadline
from rollpack.common.device import CPU, Device
from rollpack.common.settings import changed
from rollpack.dataset.schema.layout import Layout
from rollpack.envs.factories import newer_versions
from rollpack.errors import InputError, UnknownEnvironmentError, blaming_input, require
from rollpack.policies import references
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.base import (
    MayNeedNormaliser,
    NoDistributionError,
    Policy,
    PolicyActor,
    ScoresToReach,
    TrainingEnv,
    Translatable,
)
from rollpack.policies.python.policy import TaskExpert
from rollpack.recipes.plan import FittedPolicy, PolicyPlan, actor_request, served
from rollpack.recipes.policy_files import LoadedSource
from rollpack.recipes.schema import Recipe
from rollpack.recipes.source_keys import PolicyKeys, Source

log = logging.getLogger(__name__)

_TRIAL_EPISODES = 10
# A shortfall counts only if chance cannot explain it, and if it is also this share of the score in training.
_STANDARD_ERRORS = 3
_SHARE_OF_SCORE = 0.25


def fit_to_environment(
    recipe: Recipe, loaded: dict[str, LoadedSource], device: Callable[[], Device] | None
) -> tuple[Collector, Layout, dict[str, LoadedSource]]:
    """The task's collector, its layout with the policies' columns, and the sources with their tiles filled in.

    `device` gives where tiles are to be chosen and checked. It is None for a dataset that has its tiles already.
    """
    training = _shared_training_env(recipe.env, {name: entry.policy for name, entry in loaded.items()})
    recipe = changed(recipe, env=_as_in_training(recipe.env, training))
    scores = {name: _scores_to_reach(entry) for name, entry in loaded.items()}
    collector, layout, fitted = _fit_to_nearest_version(recipe, loaded, training, device)
    for name, to_reach in scores.items():
        if to_reach:
            _require_scores(to_reach, loaded[name].policy, changed(recipe, env=collector.env), training)
    return collector, layout, fitted


def _fit_to_nearest_version(
    recipe: Recipe, loaded: dict[str, LoadedSource], training: TrainingEnv, device: Callable[[], Device] | None
) -> tuple[Collector, Layout, dict[str, LoadedSource]]:
    """Fits the policies to the environment, or to the nearest newer version of one that Gymnasium has retired."""
    try:
        return _fit(recipe, loaded, training, device)
    except UnknownEnvironmentError:
        retired = recipe.env.id or training.id or ""
        is_trained = any(references.has_files(str(entry.source.policy)) for entry in loaded.values())
        for newer in newer_versions(retired) if is_trained else []:
            with suppress(InputError):
                updated = changed(recipe, env=changed(recipe.env, id=newer))
                fitted = _fit(updated, loaded, training, device)
                log.warning("Gymnasium has retired %s, so %s is used. Its spaces fit the policy.", retired, newer)
                return fitted
        raise


def _fit(
    recipe: Recipe, loaded: dict[str, LoadedSource], training: TrainingEnv, device: Callable[[], Device] | None
) -> tuple[Collector, Layout, dict[str, LoadedSource]]:
    with deadline(max(recipe.run.timeout_seconds, START_UP_SECONDS)):
        collector = registry.collector_for(recipe.env, recipe.record, training)
    fitted, layouts = {}, []
    for name, entry in loaded.items():
        with blaming_input(f"The policy {entry.source.policy} does not fit {collector.env.id}"):
            if isinstance(entry.source, Source):
                fitted[name], actor = _fit_policy(entry, recipe, collector, device)
                layouts.append(collector.layout.with_columns(actor.columns))
            else:
                fitted[name] = _fit_teacher(entry, recipe, collector, device)
    if any(other != layouts[0] for other in layouts):
        raise InputError("The sources' recurrent states differ in size, so record.rnn_state must be off.")
    return collector, layouts[0], fitted


def _fit_teacher(
    entry: LoadedSource, recipe: Recipe, collector: Collector, device: Callable[[], Device] | None
) -> LoadedSource:
    """Fits a teacher. It is deterministic, unless the recipe says otherwise or it has no distribution."""
    keys = entry.source
    deterministic = replace(entry, source=changed(keys, deterministic=True))
    try:
        if "deterministic" not in keys.model_fields_set and keys.temperature == 1:
            with suppress(NoDistributionError):
                return _fit_policy(deterministic, recipe, collector, device)[0]
        return _fit_policy(entry, recipe, collector, device)[0]
    except InputError as error:
        raise InputError(f"The teacher {keys.policy}, whose keys go in the table `teacher`: {error}") from error


def _fit_policy(
    entry: LoadedSource, recipe: Recipe, collector: Collector, device: Callable[[], Device] | None
) -> tuple[LoadedSource, PolicyActor]:
    """Makes an actor once, which shows that the policy fits the environment. It also settles its tile."""
    policy = TaskExpert(collector.expert) if isinstance(entry.policy, TaskExpert) else entry.policy
    if isinstance(policy, Translatable):
        policy = policy.translated_for(actor_request(entry.source, recipe.record, collector))
    actor, tile = _actor_and_tile(policy, entry.source, recipe, collector, device)
    settled = changed(_settled_by(actor, entry.source), tile=tile)
    return replace(entry, source=settled, policy=policy, uses_the_device=_uses_the_device(actor)), actor


def _actor_and_tile(
    policy: Policy, source: PolicyKeys, recipe: Recipe, collector: Collector, device: Callable[[], Device] | None
) -> tuple[PolicyActor, int]:
    request = actor_request(source, recipe.record, collector)
    if recipe.run.device == "cpu":
        actor = policy.actor(request)
    else:
        # What a CPU does with a tile says nothing about a GPU. So this first actor takes one row at a time.
        actor = policy.actor(replace(request, tile=1))
        if device is None and source.tile:
            return actor, source.tile
        place = device() if device and _uses_the_device(actor) else CPU
        if place == CPU:
            is_for_a_gpu = recipe.run.device == "cuda" and _uses_the_device(actor)
            actor = policy.actor(replace(request, stands_in_for_a_gpu=is_for_a_gpu))
        else:
            actor = served(policy, recipe, [source]).actor(actor_request(source, recipe.record, collector, place))
    if isinstance(actor, NetworkActor) and actor.network.fell_back:
        log.warning(
            "In batches, this network's result for a row depends on the others. It will run on one row at a time."
        )
    return actor, actor.tile


def _uses_the_device(actor: PolicyActor) -> bool:
    return isinstance(actor, NetworkActor) and actor.uses_the_device


def _settled_by(actor: PolicyActor, source: PolicyKeys) -> PolicyKeys:
    """The source with `outputs` as its actor has found them."""
    network = actor.options if isinstance(actor, NetworkActor) else None
    outputs = network.outputs if network else None
    for key in ("outputs", "output_names"):
        is_usable = outputs or not getattr(source, key)
        require(is_usable, f"`{key}` is for an ONNX model or a Network, and not for {source.policy}")
    return changed(source, outputs=outputs, portable=source.portable or None)


def _shared_training_env(env: EnvSettings, policies: Mapping[str, Policy]) -> TrainingEnv:
    """The environment that the policies were trained on. They will share one, so they must have been trained alike."""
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


def _as_in_training(env: EnvSettings, training: TrainingEnv) -> EnvSettings:
    """The [env] table, with the settings that it takes from training."""
    for key, value in training.settings.items():
        name, _, argument = key.partition(".")
        env = changed(env, **{name: {**(env.kwargs or {}), argument: value} if argument else value})
    return env


def _settings_to_take(training: TrainingEnv, env: EnvSettings, env_id: str) -> dict[str, Any]:
    """The settings of training that the recipe leaves open. Another task need not accept them, so it gets none."""
    if not _is_same_task(training, env_id):
        return {}
    chosen = {*(key for key, value in env if value is not None), *(f"kwargs.{name}" for name in env.kwargs or {})}
    chosen |= set(env.vary.by_name() if env.vary else ())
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


def _scores_to_reach(entry: LoadedSource) -> ScoresToReach | None:
    """The scores of training, for an agent whose files leave open whether it needs a normaliser."""
    source = entry.source
    if isinstance(entry.policy, MayNeedNormaliser):
        return entry.policy.check_normaliser(source.vec_normalize)
    require(source.vec_normalize is None, f"`vec_normalize` is for a Stable-Baselines3 agent, not for {source.policy}")
    return None


def _require_scores(scores: ScoresToReach, policy: Policy, recipe: Recipe, training: TrainingEnv) -> None:
    """Plays a few episodes, and refuses a policy that scores far less than it did in training.

    The recipe's seed, exploration, time limit and variation play no part, since training did not have them.
    """
    env = changed(recipe.env, max_episode_steps=scores.longest_episode, stop_on=None, vary=None)
    with deadline(max(recipe.run.timeout_seconds, START_UP_SECONDS)):
        collector = registry.collector_for(env, RecordSettings.model_construct(), training)
        trial = Recipe.model_construct(env=collector.env, sources={"trial": Source.model_construct()})
        plan = PolicyPlan(trial, "trial", collector.layout, collector, [FittedPolicy(policy)])
        here = np.array([episode.score for episode in plan.make_here(range(_TRIAL_EPISODES))])
    then = np.array(scores.returns)
    standard_error = math.sqrt(here.var() / len(here) + then.var() / len(then))
    if then.mean() - here.mean() > max(_STANDARD_ERRORS * standard_error, _SHARE_OF_SCORE * abs(then.mean())):
        raise InputError(
            f"The policy scores {here.mean():,.0f} here, and scored {then.mean():,.0f} at the end of training. "
            f"Unless you have changed the environment, it lacks something. {scores.advice}"
        )
