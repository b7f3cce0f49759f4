"""`rollpack.load_policy`: resolves a policy as a collection does, and hands it to loaded_policy.py."""

import copy
import pickle
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cloudpickle

from rollpack.common import global_generators
from rollpack.common.settings import changed
from rollpack.errors import CollectionError, abridged, require, suggestion
from rollpack.policies.python.actor import ExploringActor, PythonActor
from rollpack.policies.python.network import Network
from rollpack.policies.python.policy import PythonPolicy
from rollpack.recipes.loaded_policy import LoadedPolicy
from rollpack.recipes.plan import PolicyPlan, actor_request
from rollpack.recipes.request import read_request
from rollpack.recipes.resolve import resolve
from rollpack.recipes.schema import Recipe

_ANY_BUDGET = 2**20  # It is enough for any number of milestones, which share it.
_TRIAL_IDS = range(3)
_TRIAL_STEPS = 50


def load_policy(
    reference: Any, overrides: dict[str, Any], source: str | None, task: str | None, trust: bool
) -> LoadedPolicy:
    device = overrides.get("run.device", "cpu")
    require(device == "cpu", f"A loaded policy runs on the CPU, so run.device cannot be {device}")
    if isinstance(reference, Network):
        reference = copy.deepcopy(reference)  # Its owner may go on training it.
    request = read_request(reference, overrides | {"run.device": "cpu"}, [task] if task else [], trust)
    recipe = request.recipes[_chosen("task", None, list(request.recipes))]
    # Trial episodes reseed the global generators, which the caller's own training may rely on.
    with global_generators.seeded(0):
        plans = resolve(_narrowed(recipe, source), None, request.access).plans
        plan = plans[_chosen("source", source, list(plans))]
        assert isinstance(plan, PolicyPlan)
        keys = plan.source
        require(not keys.teacher_share, "With teacher_share, two policies take turns. Set it to 0 for the student")
        require(
            keys.target_return is None or keys.noise or keys.epsilon,
            "Only collecting finds the noise for a target_return. Load the dataset's recipe.toml, which has it",
        )
        return LoadedPolicy(replace(plan, copy_policy=_needs_copies(plan)))


def _chosen(kind: str, wanted: str | None, names: list[str]) -> str:
    if wanted is None:
        require(len(names) == 1, f"There are several {kind}s. Pass {kind}= with one of: {abridged(names, 8)}")
        return names[0]
    require(wanted in names, f"There is no {kind} {wanted}.{suggestion(wanted, names)} There are: {abridged(names, 8)}")
    return wanted


def _narrowed(recipe: Recipe, source: str | None) -> Recipe:
    """The recipe without other sources, which need not be loaded, and with a budget, so that none is asked for.

    Milestones become sources only when the recipe is resolved, so `source` may not be among them yet.
    """
    sources = {source: recipe.sources[source]} if source in recipe.sources else recipe.sources
    budgeted = {
        name: keys if keys.has_budget else changed(keys, episodes=_ANY_BUDGET) for name, keys in sources.items()
    }
    return changed(recipe, sources=budgeted)


def _needs_copies(plan: PolicyPlan) -> bool:
    """Whether each episode gets a copy of a function. As in a collection, a large one must be seen to need that."""
    policy = plan.policies[0].policy
    if not isinstance(policy, PythonPolicy):
        return False
    actor = policy.actor(actor_request(plan.source, plan.recipe.record, plan.collector))
    if not isinstance(actor, PythonActor | ExploringActor):
        return False
    if policy.is_cheap_to_copy():
        return True

    def digests(copy_policy: bool) -> list[Any]:
        trial = replace(plan, copy_policy=copy_policy, cut_after=dict.fromkeys(_TRIAL_IDS, _TRIAL_STEPS))
        # A worker would get such a pickle too. It keeps the trial from leaving anything in the caller's object.
        return [episode.digest for episode in pickle.loads(cloudpickle.dumps(trial)).make_here(_TRIAL_IDS)]

    with suppress(CollectionError):  # If a copy does not work, all episodes share the original.
        return digests(copy_policy=False) != digests(copy_policy=True)
    return False
