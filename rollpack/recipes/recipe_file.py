"""Reads and writes the recipe.toml in a dataset's folder."""

import time
from pathlib import Path
from typing import Any

import tomli_w

from rollpack.common.documents import read_toml
from rollpack.common.settings import validate
from rollpack.dataset.schema.compatibility import with_detail_of_pictures
from rollpack.dataset.storage import files, publishing
from rollpack.dataset.storage.manifest import read_manifest
from rollpack.recipes.schema import Recipe

# These words tell a dataset that has only just begun from a folder where someone keeps a recipe.toml of their own.
_FIRST_WORDS = "# Written by rollpack. `rollpack collect recipe.toml -o NEW`"
_EMPTY_FILE_CHECKS, _EMPTY_FILE_PAUSE_SECONDS = 20, 0.05


def content_for(document: dict[str, Any]) -> bytes:
    return f"{_FIRST_WORDS} collects it again.\n{tomli_w.dumps(document)}".encode()


def read(folder: Path) -> Recipe:
    path = files.inside(folder, files.RECIPE)
    return validate(Recipe, with_detail_of_pictures(read_toml(path)), str(path))


def was_written_by_rollpack(folder: Path) -> bool:
    path = files.inside(folder, files.RECIPE)
    if not path.is_file():
        return False
    # On a file system without hard links, another run's recipe.toml is empty for a moment.
    for _ in range(_EMPTY_FILE_CHECKS):
        if path.stat().st_size:
            break
        time.sleep(_EMPTY_FILE_PAUSE_SECONDS)
    return has_first_words(path)


def has_first_words(path: Path) -> bool:
    """Whether a file is a dataset's recipe.toml, or a copy of one."""
    with path.open("rb") as file:
        return file.read(len(_FIRST_WORDS)) == _FIRST_WORDS.encode()


def follow_manifest(folder: Path) -> None:
    """Writes the manifest's recipe to recipe.toml, and again if another run has replaced the manifest meanwhile."""
    written = None
    while True:
        manifest = read_manifest(folder)
        recipe = manifest.header.provenance.recipe if manifest else None
        if recipe is None or recipe == written:
            return
        publishing.write_if_changed(files.inside(folder, files.RECIPE), content_for(recipe))
        written = recipe
