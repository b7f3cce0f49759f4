"""Makes a recipe's environment, and sees that each of its policies fits it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from rollpack.collectors.base import Collector
from rollpack.collectors.families.registry import collector_for
from rollpack.common.deadline import START_UP_SECONDS, deadline
from rollpack.common.device import CPU, Device
from rollpack.common.settings import changed
from rollpack.dataset.schema.layout import Layout
from rollpack.envs.factories import newer_versions
from rollpack.errors import InputError, UnknownEnvironmentError, blaming_input, require
from rollpack.policies import references
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.base import MayNeedNormaliser, Policy, PolicyActor, ScoresToReach, TrainingEnv, Translatable
from rollpack.policies.python.policy import TaskExpert
from rollpack.recipes.episode_maker import actor_request, served
from rollpack.recipes.loaded_source import LoadedSource
from rollpack.recipes.schema import Recipe, Source
from rollpack.recipes.training_env import as_in_training, shared_training_env
from rollpack.recipes.training_scores import require_scores

log = logging.getLogger(__name__)


class Fitted(NamedTuple):
    collector: Collector
    layout: Layout  # It has the columns that the policies add.
    sources: dict[str, LoadedSource]  # What their actors have settled, such as the tile, is filled in.


def fit_to_environment(recipe: Recipe, loaded: dict[str, LoadedSource], device: Callable[[], Device] | None) -> Fitted:
    """`device` gives where tiles are to be chosen and checked. It is None for a dataset that has its tiles already."""
    training = shared_training_env(recipe.env, {name: entry.policy for name, entry in loaded.items()})
    recipe = changed(recipe, env=as_in_training(recipe.env, training))
    scores = {name: _scores_to_reach(entry) for name, entry in loaded.items()}
    fitted = _fit_to_nearest_version(recipe, loaded, training, device)
    for name, to_reach in scores.items():
        if to_reach:
            require_scores(to_reach, loaded[name].policy, changed(recipe, env=fitted.collector.env), training)
    return fitted


def _scores_to_reach(entry: LoadedSource) -> ScoresToReach | None:
    source = entry.source
    if isinstance(entry.policy, MayNeedNormaliser):
        return entry.policy.check_normaliser(source.vec_normalize)
    require(source.vec_normalize is None, f"`vec_normalize` is for a Stable-Baselines3 agent, not for {source.policy}")
    return None


def _fit_to_nearest_version(
    recipe: Recipe, loaded: dict[str, LoadedSource], training: TrainingEnv, device: Callable[[], Device] | None
) -> Fitted:
    """If Gymnasium has retired the environment, a trained policy gets the nearest newer version that it fits."""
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
) -> Fitted:
    with deadline(max(recipe.run.timeout_seconds, START_UP_SECONDS)):
        collector = collector_for(recipe.env, recipe.record, training)
    # Making each actor once shows that its policy fits the environment. It also settles its tile and its columns.
    sources, layouts = {}, []
    for name, entry in loaded.items():
        source = entry.source
        policy = TaskExpert(collector.expert) if isinstance(entry.policy, TaskExpert) else entry.policy
        with blaming_input(f"The policy {source.policy} does not fit {collector.env.id}"):
            if isinstance(policy, Translatable):
                policy = policy.translated_for(actor_request(source, recipe.record, collector))
            actor, tile = _actor_and_tile(policy, source, recipe, collector, device)
        settled = changed(_settled_by(actor, source), tile=tile)
        sources[name] = replace(entry, source=settled, policy=policy, uses_the_device=_uses_the_device(actor))
        layouts.append(collector.layout.with_columns(actor.columns))
    if any(other != layouts[0] for other in layouts):
        raise InputError("The sources' recurrent states differ in size, so record.rnn_state must be off.")
    return Fitted(collector, layouts[0], sources)


def _actor_and_tile(
    policy: Policy, source: Source, recipe: Recipe, collector: Collector, device: Callable[[], Device] | None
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
        placed = policy if place == CPU else served(policy, recipe, source)
        actor = placed.actor(actor_request(source, recipe.record, collector, place))
    if isinstance(actor, NetworkActor) and actor.network.fell_back:
        log.warning(
            "In batches, this network's result for a row depends on the others. It will run on one row at a time."
        )
    return actor, actor.tile


def _uses_the_device(actor: PolicyActor) -> bool:
    return isinstance(actor, NetworkActor) and actor.uses_the_device


def _settled_by(actor: PolicyActor, source: Source) -> Source:
    network = actor.options if isinstance(actor, NetworkActor) else None
    outputs = network.outputs if network else None
    for key in ("outputs", "output_names"):
        is_usable = outputs or not getattr(source, key)
        require(is_usable, f"`{key}` is for an ONNX model or a Network, and not for {source.policy}")
    return changed(source, outputs=outputs, portable=source.portable or None)
