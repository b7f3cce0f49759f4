"""Loads a recipe's policies and environment, and fills in its defaults. Bad input is found here, before any write."""

import logging
from dataclasses import dataclass, field, replace

from rollpack.collectors.base import Collector
from rollpack.common.settings import changed, validate
from rollpack.common.user_modules import import_modules
from rollpack.dataset.schema import local_paths
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage.stored_dataset import CheckedIds
from rollpack.errors import InputError
from rollpack.recipes.fitting import fit_to_environment
from rollpack.recipes.loaded_source import LoadedSource, PolicyAccess
from rollpack.recipes.milestones import expand_milestones
from rollpack.recipes.plan import Plan, PolicyPlan
from rollpack.recipes.policy_files import KeptFiles
from rollpack.recipes.schema import Recipe, Source
from rollpack.recipes.sources import load_source
from rollpack.recipes.user_code import pin_code, with_code_as_pinned

log = logging.getLogger(__name__)

DEFAULT_EPISODES = 10


@dataclass(frozen=True)
class ResolvedRecipe:
    """All that it takes to fill a folder with a dataset."""

    recipe: Recipe  # Every default is filled in, and every checkpoint is pinned.
    header: Header
    collector: Collector
    plans: dict[str, Plan]  # There is one for each source, in order of name.
    policy_files: KeptFiles
    not_reproducible: str | None = None  # A copy of a dataset that is marked so has the original's cause here.
    checks_every_episode: bool = False  # If its plans hold each episode to a known digest, no other check is needed.
    checked: CheckedIds = field(default_factory=dict)  # A copy has those of the original.


def resolve(recipe: Recipe, recorded: Recipe | None = None, access: PolicyAccess | None = None) -> ResolvedRecipe:
    """`recorded` is the recipe of the dataset that is being resumed, if there is one."""
    access = access or PolicyAccess()
    recipe = with_code_as_pinned(_with_env_module_in_imports(recipe), access.datasets)
    import_modules(recipe.imports)
    recorded_sources = _with_paths_of(recipe, recorded).sources if recorded else {}
    loaded = _load_sources(recipe, recorded_sources, access)
    loaded = {
        name: replace(entry, source=_as_recorded(entry.source, recorded_sources.get(name)))
        for name, entry in loaded.items()
    }
    device = None if recorded else access.device
    collector, layout, loaded = fit_to_environment(recipe, loaded, device)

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
    """Gymnasium's MODULE:ID is recorded as the ID alone, so the module moves to `imports` to stay in the recipe."""
    module, _, name = (recipe.env.id or "").rpartition(":")
    if not module:
        return recipe
    imports = list(dict.fromkeys([*recipe.imports, module]))
    return changed(recipe, imports=imports, env=changed(recipe.env, id=name))


def _with_paths_of(recipe: Recipe, recorded: Recipe) -> Recipe:
    return validate(Recipe, local_paths.restored(recorded.document(), recipe.document()), "the recorded recipe")


def _load_sources(recipe: Recipe, recorded: dict[str, Source], access: PolicyAccess) -> dict[str, LoadedSource]:
    loaded: dict[str, LoadedSource] = {}
    for written_name, written in recipe.sources.items():
        for name, source in expand_milestones(written_name, written, recorded).items():
            if name in loaded:
                raise InputError(f"Two sources are called {name}. Rename one.")
            loaded[name] = load_source(_with_budget(source, recorded.get(name)), recorded.get(name), access)
    return loaded


def _with_budget(source: Source, recorded: Source | None) -> Source:
    if source.has_budget:
        return source
    if recorded:
        return changed(source, episodes=recorded.episodes, steps=recorded.steps)
    return changed(source, episodes=DEFAULT_EPISODES)


def _as_recorded(source: Source, recorded: Source | None) -> Source:
    """A resumed source keeps its tile, even if the default has changed."""
    if recorded is None or recorded.checkpoint_sha256 != source.checkpoint_sha256:
        return source
    return changed(source, tile=source.tile or recorded.tile)
