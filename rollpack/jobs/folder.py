"""Keeps an output folder to one recipe alone. It uses no locks, which network file systems may lack."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from rollpack.common.documents import read_toml
from rollpack.common.settings import validate
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage import files
from rollpack.dataset.storage.manifest import Manifest, read_manifest
from rollpack.dataset.storage.opening import find_header, suite_members
from rollpack.errors import InputError, abridged
from rollpack.policies.locations.references import scheme_of
from rollpack.recipes.policy_files import write_kept_files
from rollpack.recipes.resolve import ResolvedRecipe
from rollpack.recipes.schema import Recipe

# This first line tells a dataset that has only just begun from a folder where someone keeps a recipe.toml of their own.
_FIRST_LINE = "# Written by rollpack. `rollpack collect recipe.toml -o NEW` makes this dataset again."
_IGNORED_NAMES = ("lost+found", ".DS_Store", "Thumbs.db", ".gitkeep")
_EMPTY_RECIPE_CHECKS, _EMPTY_RECIPE_PAUSE_SECONDS = 20, 0.05


@dataclass(frozen=True)
class EarlierRun:
    """What an earlier run has left in the folder."""

    recipe: Recipe
    header: Header | None  # It is None if that run had written only its recipe.toml.
    manifest: Manifest | None


def find_earlier_run(folder: Path) -> EarlierRun | None:
    """None for a new or empty folder. Raises InputError for one that holds something other than a dataset."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give -o a folder.")
    entries = _entries(folder)
    if not entries:
        return None
    manifest = read_manifest(folder)
    header = find_header(folder, manifest)
    if header:
        return EarlierRun(Recipe.recorded(header.provenance, str(folder)), header, manifest)
    recipe_file = files.inside(folder, files.RECIPE)
    if _was_written_by_rollpack(recipe_file):
        return EarlierRun(validate(Recipe, read_toml(recipe_file), str(recipe_file)), None, None)
    raise InputError(
        f"{folder} is not a dataset, and is not empty (it has {abridged(entries, 3)}). Choose another folder."
    )


def require_same_identity(resolved: ResolvedRecipe, earlier: EarlierRun, folder: Path) -> None:
    """Raises InputError if the recipe would make other episodes than the folder holds."""
    there, here = earlier.recipe.identity(), resolved.recipe.identity()
    differences = [
        f"{key} ({there[key]!s:.40} there, {value!s:.40} here)"
        for key, value in here.items()
        if key in there and there[key] != value
    ]
    if not differences and earlier.header and not earlier.header.layout.has_spaces_of(resolved.header.layout):
        differences.append("the environment's spaces")
    if not differences:
        return
    message = (
        f"{folder} holds another dataset. These differ: {abridged(differences, 6)}. "
        "Use its settings, or another folder."
    )
    if any(scheme_of(str(source.policy)) == "object" for source in resolved.recipe.sources.values()):
        message += " A policy object is known by its pickle, unless it has a `version`."
    raise InputError(message)


def claim(resolved: ResolvedRecipe, folder: Path) -> None:
    """Writes recipe.toml and the copy of the weights. Of two recipes that start at once, the first to write wins."""
    content = f"{_FIRST_LINE}\n{tomli_w.dumps(resolved.recipe.document())}".encode()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            files.write_atomically(files.inside(folder, files.RECIPE), content, exclusive=True)
        except FileExistsError:
            earlier = find_earlier_run(folder)
            if earlier:
                require_same_identity(resolved, earlier, folder)
            files.write_if_changed(folder / files.RECIPE, content)
        files.inside(folder, files.SHARDS).mkdir(exist_ok=True)
        write_kept_files(folder, resolved.policy_files)
        files.remove_abandoned(folder)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Fix that, or choose another folder.") from error


def require_fit_for_suite(folder: Path, tasks: Collection[str]) -> None:
    if any((folder / name).exists() for name in (files.MANIFEST, files.SHARDS)):
        raise InputError(
            f"{folder} is a dataset, and a suite needs a folder to hold one for each task. Choose another."
        )
    entries = _entries(folder) if folder.is_dir() else []
    if entries and not suite_members(folder) and not set(entries) & set(tasks):
        raise InputError(
            f"{folder} is not a suite, and is not empty (it has {abridged(entries, 3)}). Choose another folder."
        )


def _entries(folder: Path) -> list[str]:
    names = [path.name for path in folder.iterdir()]
    return sorted(name for name in names if name not in _IGNORED_NAMES and not files.is_temporary(name))


def _was_written_by_rollpack(recipe_file: Path) -> bool:
    if not recipe_file.is_file():
        return False
    # On a file system without hard links, another run's recipe.toml is empty for a moment.
    for _ in range(_EMPTY_RECIPE_CHECKS):
        if recipe_file.stat().st_size:
            break
        time.sleep(_EMPTY_RECIPE_PAUSE_SECONDS)
    with recipe_file.open("rb") as file:
        return file.read(len(_FIRST_LINE)) == _FIRST_LINE.encode()
