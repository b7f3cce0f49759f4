"""Turns a `Recipe` into a `ResolvedRecipe`: the dataset's header, and a way to make each source's episodes.

sources.py loads and pins the policies, and fitting.py makes the environment and fits them to it. Bad input is found
here, before anything is written.
"""

import logging
from dataclasses import dataclass, field

import numpy as np

from rollpack.collectors.base import Collector, goes_in_rounds
from rollpack.collectors.teaching import teacher_columns
from rollpack.common.settings import changed, validate
from rollpack.common.user_modules import import_modules, module_name, split_env_id, split_reference
from rollpack.dataset.schema import local_paths
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import GAVE_UP
from rollpack.dataset.storage.attempts import no_attempts
from rollpack.dataset.storage.stored_dataset import CheckedIds
from rollpack.errors import require
from rollpack.policies import references
from rollpack.recipes.fitting import fit_to_environment
from rollpack.recipes.plan import FittedPolicy, Plan, PolicyPlan
from rollpack.recipes.policy_files import KeptFiles, PolicyAccess
from rollpack.recipes.schema import Recipe
from rollpack.recipes.source_keys import Limits, Source, teacher_of
from rollpack.recipes.sources import DEFAULT_EPISODES, load_sources
from rollpack.recipes.user_code import pin_code, with_code_as_pinned

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedRecipe:
    """A recipe with its policies and its environment loaded, which is all that it takes to fill a folder."""

    recipe: Recipe  # Every default is filled in, and every checkpoint is pinned.
    header: Header
    collector: Collector
    plans: dict[str, Plan]  # There is one for each source, in order of name.
    policy_files: KeptFiles
    not_reproducible: str | None = None  # The cause may be known from the start, or from the original of a copy.
    checks_every_episode: bool = False  # If its plans hold each episode to a known digest, no other check is needed.
    checked: CheckedIds = field(default_factory=dict)  # A copy has those of the original.
    attempts: np.ndarray = field(default_factory=no_attempts)  # A copy has the original's, as it replays no rejects.


def resolve(recipe: Recipe, recorded: Recipe | None = None, access: PolicyAccess | None = None) -> ResolvedRecipe:
    """Loads what the recipe names, and fills in its defaults. `recorded` is that of a dataset being resumed."""
    access = access or PolicyAccess()
    recipe = with_code_as_pinned(_with_env_module_in_imports(recipe), access.datasets)
    import_modules(recipe.imports)
    recipe = recipe.with_detail_of(recorded)
    recorded_sources = _with_paths_of(recipe, recorded).sources if recorded else {}
    loaded = load_sources(recipe.sources, recorded_sources, access)
    has_new_policies = any(name not in recorded_sources for name in loaded if isinstance(loaded[name].source, Source))
    collector, layout, loaded = fit_to_environment(recipe, loaded, access.device if has_new_policies else None)
    if not recorded and not all(source.has_budget for source in recipe.sources.values()):
        log.warning("Neither --episodes nor --steps was given, so %d episodes are collected.", DEFAULT_EPISODES)

    sources = {}
    for name, entry in sorted(loaded.items()):
        if isinstance(entry.source, Source):
            earlier = recorded_sources.get(name) or _if_recorded(recipe.sources.get(name))
            source = _with_default_keep(entry.source, collector, earlier)
            sources[name] = changed(source, teacher=loaded[teacher_of(name)].source) if source.teacher else source
    recipe, kept_code = pin_code(changed(recipe, env=collector.env, sources=sources), access.policy_object)
    taught_layout = layout.with_columns(teacher_columns(layout))
    plans: dict[str, Plan] = {}
    for name, source in recipe.sources.items():
        entries = [loaded[each] for each in (name, teacher_of(name)) if each in loaded]
        policies = [FittedPolicy(entry.policy, entry.uses_the_device) for entry in entries]
        # A plan is pickled several times, which must not cost more the more sources there are.
        own_recipe = changed(recipe, sources={name: source})
        plans[name] = PolicyPlan(own_recipe, name, taught_layout if source.teacher else layout, collector, policies)
    header = recipe.header(taught_layout if any(source.teacher for source in sources.values()) else layout)
    policy_files = {parts: content for entry in loaded.values() for parts, content in entry.files_to_keep.items()}
    cause = f"{recipe.env.id} is a vector environment that cannot seed each episode."
    not_reproducible = cause if goes_in_rounds(collector) else None
    return ResolvedRecipe(recipe, header, collector, plans, policy_files | kept_code, not_reproducible)


def _if_recorded(source: Source | None) -> Source | None:
    """The source, if it was read from a dataset's recipe.toml. That shows in `tile`, which rollpack has filled in."""
    return source if source and source.tile else None


def _with_default_keep(source: Source, collector: Collector, recorded: Source | None) -> Source:
    """The source with the `keep` that applies. Raises InputError for one that the task can never meet."""
    limits = source.limits or Limits.model_construct()
    require(
        limits.successful is None or collector.may_report_success,
        f"{collector.env.id} does not say whether an episode has succeeded. Keep episodes by their return instead, "
        "as with keep.min_return=100",
    )
    may_give_up = source.policy == references.EXPERT and GAVE_UP in collector.layout.columns
    if not may_give_up or source.keep == "all" or limits.gave_up is not None:
        return source
    if recorded and recorded.limits is None and source.keep is None:  # Its dataset was made with every episode.
        return changed(source, keep="all")
    return changed(source, keep=changed(limits, gave_up=False))


def _with_env_module_in_imports(recipe: Recipe) -> Recipe:
    """Adds the module of MODULE:ID or py:FILE.py:NAME to `imports`, which is where a dataset records its place."""
    module, name = split_env_id(recipe.env.id or "")
    is_listed = module in [module_name(split_reference(each)[0]) for each in recipe.imports]
    if not module or (is_listed and name == recipe.env.id):
        return recipe
    imports = list(dict.fromkeys([*recipe.imports, module]))
    return changed(recipe, imports=imports, env=changed(recipe.env, id=name))


def _with_paths_of(recipe: Recipe, recorded: Recipe) -> Recipe:
    """The recorded recipe, with its short paths made absolute again wherever `recipe` has the originals."""
    return validate(Recipe, local_paths.restored(recorded.document(), recipe.document()), "the recorded recipe")
