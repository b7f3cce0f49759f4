"""Keeps an output folder to one recipe alone. It uses no locks, which network file systems may lack.

A folder belongs to a recipe once it holds an episode. Before that, it does so only while a run is at work in it. The
recipe may gain sources, and the same then goes for those.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rollpack.common import announcements
from rollpack.dataset.schema import local_paths
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage import files, publishing
from rollpack.dataset.storage.manifest import Manifest, read_manifest
from rollpack.dataset.storage.opening import find_header, suite_members
from rollpack.dataset.storage.shard import DamagedShardError, Shard
from rollpack.errors import InputError, abridged, require
from rollpack.policies.references import scheme_of
from rollpack.recipes import recipe_file
from rollpack.recipes.policy_files import write_kept_files
from rollpack.recipes.resolve import ResolvedRecipe
from rollpack.recipes.schema import Recipe
from rollpack.recipes.user_code import require_same_code


@dataclass(frozen=True)
class EarlierRun:
    """What an earlier run has left in the folder."""

    recipe: Recipe
    header: Header | None  # It is None if that run is still at work, and has no readable shard yet.
    manifest: Manifest | None


def find_earlier_run(folder: Path) -> EarlierRun | None:
    """The run that a folder belongs to, if any. Raises InputError if it holds something other than a dataset."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give -o a folder.")
    entries = files.visible_names(folder)
    # Someone may have made shards/ in advance, as a link to a larger disk.
    if not entries or (entries == [files.SHARDS] and _is_empty_folder(files.inside(folder, files.SHARDS))):
        return None
    manifest = read_manifest(folder)
    has_episodes = _has_episodes(folder, manifest)
    header = find_header(folder, manifest) if has_episodes else None
    if header:
        require(
            header.provenance.recipe is not None,
            f"{folder} holds episodes that were imported or selected, so it cannot grow. Choose another folder",
        )
        recipe = Recipe.recorded(_as_shards_have_it(header.provenance, folder), str(folder))
        return EarlierRun(recipe, header, manifest)
    if recipe_file.was_written_by_rollpack(folder):
        recipe = recipe_file.read(folder)
        is_taken = has_episodes or recipe.identity_hash() in announcements.identities_at_work(folder)
        return EarlierRun(recipe, None, None) if is_taken else None
    if manifest:
        return None
    raise InputError(
        f"{folder} is not a dataset, and is not empty (it has {abridged(entries, 3)}). Choose another folder."
    )


def _as_shards_have_it(provenance: Provenance, folder: Path) -> Provenance:
    """The provenance without the sources that were added last, if the runs since then have stored no episode."""
    if len(provenance.sources) == 1:
        return provenance
    earlier = []
    for name in filter(files.has_episodes, files.shard_names(folder)):
        try:
            in_shard = Shard(folder, name).read_metadata().header.provenance
        except DamagedShardError:
            return provenance
        if not in_shard.sources.keys() < provenance.sources.keys():
            return provenance
        earlier.append(in_shard)
    latest = max(earlier, key=lambda each: len(each.sources), default=provenance)
    return latest.with_budgets_of(provenance.recipe or {})


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not files.visible_names(path)


def _has_episodes(folder: Path, manifest: Manifest | None) -> bool:
    """Whether the folder has held an episode. One counts even if its shard is lost or damaged."""
    names = [*files.shard_names(folder), *(manifest.shards if manifest else ())]
    return any(map(files.has_episodes, names))


def require_same_identity(resolved: ResolvedRecipe, earlier: EarlierRun, folder: Path) -> None:
    """Raises InputError if the recipe would make other episodes than the folder holds. It may add sources."""
    recipe = resolved.recipe.without_additions_to(earlier.recipe) if earlier.header else resolved.recipe
    if earlier.recipe.env.id == recipe.env.id and earlier.recipe.sources.keys() == recipe.sources.keys():
        require_same_code(earlier.recipe, recipe, folder)
    differences = earlier.recipe.identity_differences(recipe, "there", "here")
    if not differences and earlier.header and not earlier.header.layout.has_spaces_of(resolved.header.layout):
        differences.append("the environment's spaces")
    if not differences:
        return
    message = (
        f"{folder} holds another dataset. These differ: {abridged(differences, 6)}. "
        "Use its settings, or another folder."
    )
    if any(scheme_of(str(source.policy)) == "object" for source in resolved.recipe.sources.values()):
        message += " A policy object is known by its name and source, and by its `version` or else its pickle."
    raise InputError(message)


@contextmanager
def claimed(resolved: ResolvedRecipe, folder: Path) -> Iterator[None]:
    """Writes recipe.toml and the copy of the weights. Of two recipes that start at once, the first to write wins."""
    content = recipe_file.content_for(local_paths.shareable(resolved.recipe.document()))
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # This comes first, so that whoever reads our recipe.toml can also see that we are at work.
            own_announcement = stack.enter_context(announcements.announced(folder, resolved.recipe.identity_hash()))
            try:
                publishing.write_file(files.inside(folder, files.RECIPE), content, replace=False)
            except FileExistsError:
                _take_over(resolved, folder, announcements.identities_at_work(folder, apart_from=own_announcement))
                publishing.write_if_changed(folder / files.RECIPE, content)
            files.inside(folder, files.SHARDS).mkdir(exist_ok=True)
            _remove_attempts_of_other_recipes(resolved.recipe, folder)
            write_kept_files(folder, resolved.policy_files)
            local_paths.remember(resolved.recipe.document())
            publishing.remove_abandoned(folder)
            announcements.remove_those_of_killed_runs(folder)
        except OSError as error:
            message = f"Cannot write in {folder}: {error.strerror}. Fix that, or choose another folder."
            raise InputError(message) from error
        yield


def _take_over(resolved: ResolvedRecipe, folder: Path, identities_at_work: set[str]) -> None:
    """Takes a folder that already has a recipe.toml. Raises InputError if it belongs to another recipe."""
    earlier = find_earlier_run(folder)
    if earlier:
        require_same_identity(resolved, earlier, folder)
    if identities_at_work - {resolved.recipe.identity_hash()}:
        raise InputError(f"Another recipe is being collected in {folder}. Wait for it, or choose another folder.")
    if not identities_at_work and not (earlier and earlier.header):
        # A failed run may have marked the folder. Its code may have been mended since, so this run judges afresh.
        for name in filter(files.is_mark, files.shard_names(folder)):
            files.inside(folder, files.SHARDS, name).unlink(missing_ok=True)


def _remove_attempts_of_other_recipes(recipe: Recipe, folder: Path) -> None:
    """A recipe that has stored no episode may have left shards of attempts, as when its `keep` let none pass."""
    names = files.shard_names(folder)
    can_gain_sources = any(map(files.has_episodes, names))
    for shard in (Shard(folder, name) for name in names if files.has_only_attempts(name)):
        with suppress(DamagedShardError):
            then = Recipe.recorded(shard.read_metadata().header.provenance)
            now = recipe.without_additions_to(then) if can_gain_sources else recipe
            if then.identity_differences(now, "there", "here"):
                shard.path.unlink(missing_ok=True)


def require_fit_for_suite(folder: Path, tasks: Collection[str]) -> None:
    if any((folder / name).exists() for name in (files.MANIFEST, files.SHARDS)):
        raise InputError(
            f"{folder} is a dataset, and a suite needs a folder to hold one for each task. Choose another."
        )
    entries = files.visible_names(folder) if folder.is_dir() else []
    if entries and not suite_members(folder) and not set(entries) & set(tasks):
        raise InputError(
            f"{folder} is not a suite, and is not empty (it has {abridged(entries, 3)}). Choose another folder."
        )
