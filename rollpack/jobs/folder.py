"""Makes an output folder one recipe's own, without locks."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import tomli_w

from rollpack.dataset import files
from rollpack.dataset.header import Header
from rollpack.dataset.inventory import recorded_header, suite_members
from rollpack.dataset.manifest import Manifest, read_manifest
from rollpack.documents import read_toml
from rollpack.errors import InputError, abridged
from rollpack.jobs.job import Job
from rollpack.jobs.recipe import Recipe
from rollpack.settings import validate

# Tells a dataset that has only just begun from a folder where someone keeps a recipe of their own.
_MARK = "# Written by rollpack. `rollpack collect recipe.toml -o NEW` makes this dataset again.\n"
_LITTER = ("lost+found", ".DS_Store", "Thumbs.db", ".gitkeep")


@dataclass(frozen=True)
class Existing:
    recipe: Recipe
    header: Header | None  # None until the first manifest is written
    manifest: Manifest | None


def inspect(folder: Path) -> Existing | None:
    """None for a new or empty folder. Raises InputError for one that holds something else."""
    if not folder.exists():
        return None
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give -o a folder.")
    if not (entries := _entries(folder)):
        return None
    manifest = read_manifest(folder)
    if header := recorded_header(folder, manifest):
        return Existing(validate(Recipe, header.recipe, f"the recipe recorded in {folder}"), header, manifest)
    path = files.inside(folder, files.RECIPE)
    for _ in range(20):  # see files.write_atomically
        if not path.is_file() or path.stat().st_size:
            break
        time.sleep(0.05)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_MARK) - 1) == _MARK.rstrip().encode():
                return Existing(validate(Recipe, read_toml(path), str(path)), None, None)
    raise InputError(
        f"{folder} is not a dataset, and is not empty (it has {abridged(entries, 3)}). Choose another folder."
    )


def _entries(folder: Path) -> list[str]:
    return sorted(
        path.name for path in folder.iterdir() if path.name not in _LITTER and not files.is_temporary(path.name)
    )


def check_for_suite(folder: Path, tasks: Collection[str]) -> None:
    if any((folder / name).exists() for name in (files.MANIFEST, files.SHARDS)):
        raise InputError(
            f"{folder} is a dataset, and a suite needs a folder to hold one for each task. Choose another."
        )
    entries = _entries(folder) if folder.is_dir() else []
    if entries and not suite_members(folder) and not set(entries) & set(tasks):
        raise InputError(
            f"{folder} is not a suite, and is not empty (it has {abridged(entries, 3)}). Choose another folder."
        )


def adopt(job: Job, existing: Existing | None, folder: Path) -> Job:
    """The job as part of the dataset that is there. Raises InputError if it would make other episodes."""
    if existing is None:
        return job
    there, here = existing.recipe.identity(), job.recipe.identity()
    differences = [
        f"{key} ({there[key]!s:.40} there, {here[key]!s:.40} here)"
        for key in here
        if there.get(key, here[key]) != here[key]
    ]
    if existing.header and not differences and existing.header.layout.spaces_json() != job.header.layout.spaces_json():
        differences.append("the environment's spaces")
    if differences:
        objects = any(str(source.policy).startswith("object:") for source in job.recipe.sources.values())
        raise InputError(
            f"{folder} holds another dataset. These differ: {abridged(differences, 6)}. "
            "Use its settings, or another folder."
            + " A policy object is known by its pickle, unless it has a `version`."
            * objects
        )
    # The recorded hash stays, as a later release may have keys that this one's hash did not cover.
    return replace(job, header=replace(job.header, identity=existing.header.identity)) if existing.header else job


def claim(job: Job, folder: Path) -> None:
    content = (_MARK + tomli_w.dumps(job.header.recipe)).encode()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            files.write_atomically(files.inside(folder, files.RECIPE), content, exclusive=True)
        except FileExistsError:
            adopt(job, inspect(folder), folder)  # another run may have come first
            files.update(folder / files.RECIPE, content)
        files.inside(folder, files.SHARDS).mkdir(exist_ok=True)
        job.keep_policies(folder)
        files.remove_abandoned(folder)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Fix that, or choose another folder.") from error
