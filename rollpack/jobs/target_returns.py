"""`target_return`: finds the noise or the epsilon at which a source has that mean return.

The search halves a range of values. It plays each only until it is clear on which side of the target its mean lies. Its
episodes are its own, and how many there are depends on their returns alone, so any number of workers finds the same.
"""

import hashlib
import json
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from rollpack.common.settings import changed
from rollpack.dataset.schema.budget import Budget
from rollpack.errors import InputError, require
from rollpack.jobs.checks.trial import trial
from rollpack.policies import references
from rollpack.recipes import recipe_file
from rollpack.recipes.plan import Plan, PolicyPlan
from rollpack.recipes.policy_files import PolicyAccess
from rollpack.recipes.resolve import ResolvedRecipe
from rollpack.recipes.schema import Recipe
from rollpack.recipes.source_keys import Source
from rollpack.run.ids import MissingIds
from rollpack.run.progress import ShowProgress
from rollpack.run.runner import Runner
from rollpack.run.sinks import ReturnSink
from rollpack.run.work import Work

# No source can have this name, so no dataset has the search's seeds.
_OWN_SOURCE = "the search"
_FEWEST_EPISODES, _MOST_EPISODES = 40, 1280
# A mean is known well enough once its standard error is this share of the target.
_PRECISION = 0.02
# A mean clearly misses the target if it is this many standard errors from it.
_CLEARLY = 2.5
_MOST_HALVINGS = 20
# The most noise to try is this many times the width of the actions' range. The policy then hardly shows.
_MOST_NOISE_IN_WIDTHS = 2
_WIDTH_OF_UNBOUNDED_ACTIONS = 2.0


class _Point(NamedTuple):
    """The mean return at one value of the noise or of epsilon."""

    value: float
    mean: float
    is_near: bool  # It cannot be told from the target.


def with_targets_met(
    resolved: ResolvedRecipe, recorded: Recipe | None, access: PolicyAccess, show: ShowProgress
) -> ResolvedRecipe:
    """Fills in the noise or epsilon of each source that has a target. `recorded` is that of a dataset being resumed."""
    if all(source.target_return is None for source in resolved.recipe.sources.values()):
        return resolved
    plans, sources = dict(resolved.plans), dict(resolved.recipe.sources)
    for name, source in resolved.recipe.sources.items():
        if source.target_return is None:
            continue
        plan = cast(PolicyPlan, plans[name])
        key = "noise" if any(spec.continuous for spec in plan.layout.action_specs.values()) else "epsilon"
        require(source.policy != references.RANDOM, "`target_return` is for a trained policy, and not for `random`")
        earlier = recorded.sources.get(name) if recorded else None
        value = getattr(source, key)
        if value:
            require(
                (earlier and source.target_sha256) or source.target_sha256 == _hash_of_search(plan),
                f"Source {name} has a {key} of {value:g}, which was not found for this target_return and these "
                f"settings. To search, set {key} to 0. To use that value, remove target_return",
            )
        elif earlier:  # If anything else has changed since, the folder will refuse.
            value = getattr(earlier, key)
        else:
            found = _found_before(plan, key, access.datasets)
            value = _search(plan.on(access.device()), key, source.target_return, show) if found is None else found
        plan = _with_source(plan, name, changed(source, **{key: value}))
        sources[name] = changed(plan.source, target_sha256=_hash_of_search(plan))
        plans[name] = _with_source(plan, name, sources[name])
    recipe = changed(resolved.recipe, sources=sources)
    return replace(resolved, recipe=recipe, header=recipe.header(resolved.header.layout), plans=plans)


def _with_source(plan: PolicyPlan, name: str, source: Source) -> PolicyPlan:
    return replace(plan, recipe=changed(plan.recipe, sources={name: source}), source_name=name)


def _found_before(plan: PolicyPlan, key: str, folders: Iterable[Path]) -> float | None:
    """The value that the same search has left in a folder's recipe. That folder need not have an episode yet."""
    for folder in filter(recipe_file.was_written_by_rollpack, folders):
        with suppress(InputError, KeyError):
            then = recipe_file.read(folder).sources[plan.source_name]
            value: float = getattr(then, key)
            with_value = _with_source(plan, plan.source_name, changed(plan.source, **{key: value}))
            if then.target_sha256 == _hash_of_search(with_value):
                return value
    return None


def _hash_of_search(plan: PolicyPlan) -> str:
    """Covers the value that was found, and all that could make a search find another."""
    identity = _with_source(plan, _OWN_SOURCE, changed(plan.source, keep=None)).recipe.identity()
    keys = {key: value for key, value in identity.items() if value and not key.startswith(("seed", "record."))}
    return hashlib.sha256(json.dumps(keys, sort_keys=True, default=str).encode()).hexdigest()


def _search(plan: PolicyPlan, key: str, target: float, show: ShowProgress) -> float:
    name = plan.source_name
    plan = _with_source(
        replace(plan, recipe=changed(plan.recipe, seed=0)), _OWN_SOURCE, changed(plan.source, keep=None)
    )
    if plan.source.runs_users_code:
        with Runner(workers=1) as runner:
            plan = replace(plan, copy_policy=trial(runner, plan).copy_policy)
    with Runner(plan.recipe.run.workers, show) as runner:

        def measure(value: float) -> _Point:
            exploring = _with_source(plan, _OWN_SOURCE, changed(plan.source, **{key: value}))
            label = f"{plan.recipe.env.id}, trying {key} {value:g}"
            return _Point(value, *_mean_return(runner, exploring.without_pictures(), target, label))

        least = measure(0.0)
        if least.is_near and least.mean <= target:
            return 0.0
        most = measure(_most_noise(plan) if key == "noise" else 1.0)
        if not min(least.mean, most.mean) <= target <= max(least.mean, most.mean):
            reached = [point.value for point in (least, most) if point.is_near]
            require(
                reached,
                f"Source {name} cannot reach a target_return of {target:,g}. Its mean return goes from "
                f"{least.mean:,.4g} without {key} to {most.mean:,.4g} with {key} {most.value:g}",
            )
            return reached[0]
        for _ in range(_MOST_HALVINGS):
            middle = measure((least.value + most.value) / 2)
            if (middle.mean > target) == (least.mean > most.mean):
                least = middle
            else:
                most = middle
            if middle.is_near:
                return _between(least, most, target)
    raise InputError(
        f"Source {name} cannot reach a target_return of {target:,g}. Its mean return jumps from {least.mean:,.4g} to "
        f"{most.mean:,.4g} at {key} {most.value:.3g}."
    )


def _mean_return(runner: Runner, plan: Plan, target: float, label: str) -> tuple[float, bool]:
    """The mean return, and whether it is near the target.

    The episodes are doubled until their mean clearly misses the target, or is known well enough.
    """
    returns: list[float] = []
    lengths: dict[int, int] = {}
    while True:
        budget = Budget(episodes=max(2 * len(returns), _FEWEST_EPISODES))
        ids = MissingIds(budget, dict(lengths), plan.recipe.env.max_episode_steps)
        [results] = runner.run_all([Work(plan, ids, ReturnSink(), label)])
        for episode_id, score, length in sorted(results):
            returns.append(score)
            lengths[episode_id] = length
        mean, error = float(np.mean(returns)), float(np.std(returns, ddof=1)) / math.sqrt(len(returns))
        is_near = abs(mean - target) <= max(_CLEARLY * error, _PRECISION * abs(target))
        if not is_near or error <= _PRECISION * abs(target) or len(returns) >= _MOST_EPISODES:
            return mean, is_near


def _between(first: _Point, second: _Point, target: float) -> float:
    """Where the line through two points meets the target, to three digits."""
    share = (target - first.mean) / (second.mean - first.mean) if first.mean != second.mean else 0.0
    return float(f"{first.value + share * (second.value - first.value):.3g}")


def _most_noise(plan: Plan) -> float:
    bounds = [spec.bounds() for spec in plan.layout.action_specs.values() if spec.continuous]
    widths = np.concatenate([(high.astype(np.float64) - low).ravel() for low, high in bounds])
    return _MOST_NOISE_IN_WIDTHS * float(np.where(widths < 1e30, widths, _WIDTH_OF_UNBOUNDED_ACTIONS).max())
