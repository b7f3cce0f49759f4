"""Turns a `Recipe` into a `ResolvedRecipe`: the dataset's header, and a way to make each source's episodes.

sources.py loads and pins the policies, and fitting.py makes the environment and fits them to it. Bad input is found
here, before anything is written.
"""

import logging
from dataclasses import dataclass, field

from rollpack.collectors.base import Collector
from rollpack.common.settings import changed, validate
from rollpack.common.user_modules import import_modules
from rollpack.dataset.schema import local_paths
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage.stored_dataset import CheckedIds
from rollpack.recipes.fitting import fit_to_environment
from rollpack.recipes.plan import Plan, PolicyPlan
from rollpack.recipes.policy_files import KeptFiles, PolicyAccess
from rollpack.recipes.schema import Recipe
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
    not_reproducible: str | None = None  # A copy of a dataset that is marked so has the original's cause here.
    checks_every_episode: bool = False  # If its plans hold each episode to a known digest, no other check is needed.
    checked: CheckedIds = field(default_factory=dict)  # A copy has those of the original.


def resolve(recipe: Recipe, recorded: Recipe | None = None, access: PolicyAccess | None = None) -> ResolvedRecipe:
    """Loads what the recipe names, and fills in its defaults. `recorded` is that of a dataset being resumed."""
    access = access or PolicyAccess()
    recipe = with_code_as_pinned(_with_env_module_in_imports(recipe), access.datasets)
    import_modules(recipe.imports)
    recorded_sources = _with_paths_of(recipe, recorded).sources if recorded else {}
    loaded = load_sources(recipe.sources, recorded_sources, access)
    collector, layout, loaded = fit_to_environment(recipe, loaded, None if recorded else access.device)
    if not recorded and not all(source.has_budget for source in recipe.sources.values()):
        log.warning("Neither --episodes nor --steps was given, so %d episodes are collected.", DEFAULT_EPISODES)

    recipe = changed(recipe, env=collector.env, sources={name: loaded[name].source for name in sorted(loaded)})
    recipe, kept_code = pin_code(recipe, access.policy_object)
    plans: dict[str, Plan] = {}
    for name, source in recipe.sources.items():
        # A plan is pickled several times, which must not cost more the more sources there are.
        own_recipe, entry = changed(recipe, sources={name: source}), loaded[name]
        plans[name] = PolicyPlan(own_recipe, name, layout, collector, entry.policy, entry.uses_the_device)
    policy_files = {parts: content for entry in loaded.values() for parts, content in entry.files_to_keep.items()}
    return ResolvedRecipe(recipe, recipe.header(layout), collector, plans, policy_files | kept_code)


def _with_env_module_in_imports(recipe: Recipe) -> Recipe:
    """Moves the module of Gymnasium's MODULE:ID to `imports`, since a dataset records the ID alone."""
    module, _, name = (recipe.env.id or "").rpartition(":")
    if not module:
        return recipe
    imports = list(dict.fromkeys([*recipe.imports, module]))
    return changed(recipe, imports=imports, env=changed(recipe.env, id=name))


def _with_paths_of(recipe: Recipe, recorded: Recipe) -> Recipe:
    """The recorded recipe, with its short paths made absolute again wherever `recipe` has the originals."""
    return validate(Recipe, local_paths.restored(recorded.document(), recipe.document()), "the recorded recipe")
