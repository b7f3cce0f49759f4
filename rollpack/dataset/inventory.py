"""Works out what a folder holds from its shards, which are the truth."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

import numpy as np

from rollpack.dataset import files, rules, table
from rollpack.dataset.header import Header
from rollpack.dataset.layout import Layout
from rollpack.dataset.manifest import Catalog, Manifest, read_manifest
from rollpack.dataset.shard import Contents, DamagedShardError, Shard
from rollpack.documents import read_toml
from rollpack.errors import DatasetError, InputError, RefusedError

log = logging.getLogger(__name__)


class Depth(IntEnum):
    """How closely shards are examined."""

    TABLES = 1
    CHECKSUMS = 2
    CONTENT = 3


class Inventory:
    """The sound shards of one dataset, and what is wrong with the others."""

    def __init__(self, folder: Path, header: Header, manifest: Manifest | None) -> None:
        self.folder, self.header = folder, header
        self.damaged: dict[str, DamagedShardError] = {}
        self.out_of_bounds: set[str] = set()
        self._listed = manifest.shards if manifest else {}
        self._clashing: set[str] = set()
        self._sound: dict[str, tuple[Shard, dict[str, str], np.ndarray]] = {}

    def scan(self, depth: Depth) -> bool:
        """Examines the shards that it has not met yet, and says whether there were any."""
        fresh = {*files.shard_names(self.folder), *self._listed} - self._sound.keys() - self.damaged.keys()
        for name in sorted(fresh):
            shard = Shard(self.folder, name, *self._listed.get(name, ()))
            try:
                contents = self._examine(shard, depth)
            except DamagedShardError as error:
                self.damaged[name] = error
            else:
                self._sound[name] = shard, contents.versions, contents.table
        return bool(fresh)

    def _examine(self, shard: Shard, depth: Depth) -> Contents:
        shard.check_size()
        if shard.sha256 is None:  # someone renamed it, so only its digests can vouch for it
            depth = Depth.CONTENT
        if depth >= Depth.CHECKSUMS:
            shard.check_checksum()
        contents = shard.contents()
        ours, theirs = self.header, contents.header
        if (theirs.identity, theirs.sources) != (ours.identity, ours.sources):
            raise DamagedShardError(shard.path, "belongs to another dataset")
        if depth >= Depth.CONTENT:
            self.out_of_bounds |= rules.check_content(shard, contents)
        self._add_info_columns(theirs.layout)
        return contents

    def _add_info_columns(self, theirs: Layout) -> None:
        """A key whose form differs between shards cannot be one column. It is left out, so the rest can be read."""
        layout = self.header.layout
        for path, column in theirs.columns.items():
            if column.mask and _info_key(path) not in self._clashing:
                try:
                    layout = layout.with_columns([(path, column)])
                except ValueError as error:
                    log.warning("In %s, %s. That key stays in the shards, but is not read.", self.folder, error)
                    self._clashing.add(key := _info_key(path))
                    kept = {p: each for p, each in layout.columns.items() if not each.mask or _info_key(p) != key}
                    layout = replace(layout, columns=kept)
        self.header = replace(self.header, layout=layout)

    def recheck(self) -> None:
        """Compares the checksums that a scan of the tables left out."""
        for name, (shard, _, _) in list(self._sound.items()):
            try:
                shard.check_checksum()
            except DamagedShardError as error:
                self.damaged[name] = error
                del self._sound[name]

    def set_aside_damaged(self) -> None:
        """Moves damaged shards out of the way, so that their episodes count as missing. Nothing is deleted."""
        for name, error in self.damaged.items():
            log.warning("%s %s. Its episodes will be made again.", error.path, error.reason)
            if error.path.exists():
                files.inside(self.folder, files.DAMAGED).mkdir(exist_ok=True)
                with suppress(FileNotFoundError):  # another run was quicker
                    error.path.replace(files.inside(self.folder, files.DAMAGED, name))
        self._listed = {name: entry for name, entry in self._listed.items() if name not in self.damaged}
        self.damaged = {}

    def all_episodes(self) -> np.ndarray:
        """Every stored copy, past the budget or not."""
        tables = [self._sound[name][2] for name in sorted(self._sound)]
        for index, rows in enumerate(tables):
            rows["shard"] = index
        return np.concatenate(tables) if tables else np.zeros(0, table.EPISODE)

    def catalog(self) -> Catalog:
        entries = [self._sound[name] for name in sorted(self._sound)]
        versions = list({str(sorted(made_with.items())): made_with for _, made_with, _ in entries}.values())
        episodes, complete = table.select(table.distinct(self.all_episodes()), self.header.budgets)
        return Catalog(self.header, [shard for shard, _, _ in entries], versions, episodes, complete)


def _info_key(path: str) -> str:
    """The top-level key that an info column, or its mask, belongs to."""
    return path.split("/")[1].removeprefix("_")


def recorded_header(folder: Path, manifest: Manifest | None) -> Header | None:
    """The manifest's, or else a shard's, with the budgets of the latest run where recipe.toml still has them."""
    if manifest:
        return manifest.header
    for name in files.shard_names(folder):
        shard = Shard(folder, name)
        try:
            shard.check_checksum()
            header = shard.contents().header
        except DamagedShardError:
            continue
        return _with_latest_budgets(folder, header)
    return None


def _with_latest_budgets(folder: Path, header: Header) -> Header:
    try:
        latest = read_toml(files.inside(folder, files.RECIPE))["sources"]
        sources = {
            name: {key: value for key, value in source.items() if key not in table.Budget._fields}
            | {key: latest[name][key] for key in table.Budget._fields if key in latest[name]}
            for name, source in header.recipe["sources"].items()
        }
        changed = Header.from_json({**header.to_json(), "recipe": {**header.recipe, "sources": sources}})
        return header if changed.budgets == header.budgets else changed
    except RefusedError:
        raise
    except (ValueError, KeyError, TypeError):
        return header


def take_inventory(folder: Path) -> tuple[Inventory, Manifest | None]:
    """An inventory that is yet to be scanned."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder." if folder.exists() else f"{folder} does not exist.")
    manifest = read_manifest(folder)
    header = recorded_header(folder, manifest)
    if header is not None:
        return Inventory(folder, header, manifest), manifest
    if files.shard_names(folder) or (folder / files.INDEX).exists():
        raise DatasetError(f"{folder} has no readable manifest and no readable shard. Collect it again.")
    if not any(folder.iterdir()):
        raise InputError(f"{folder} is empty: nothing has been collected there yet.")
    raise InputError(f"{folder} is not a rollpack dataset: it has neither {files.MANIFEST} nor shards.")


def caches_lost(folder: Path, manifest: Manifest | None) -> bool:
    return manifest is None or not (folder / files.INDEX).is_file()


def open_catalog(folder: Path) -> Catalog:
    """What the folder holds now. Writes nothing, and raises if a shard is plainly damaged."""
    inventory, manifest = take_inventory(folder)
    catalog = manifest.catalog(folder) if manifest else None
    if manifest and catalog and (catalog.complete or set(files.shard_names(folder)) <= manifest.shards.keys()):
        for shard in catalog.shards:
            shard.check_size()
        return catalog
    lost = caches_lost(folder, manifest)
    if lost:
        log.warning("%s has lost its manifest or index, so all shards are read. `rollpack verify` mends that.", folder)
    inventory.scan(Depth.CONTENT if lost else Depth.TABLES)
    for error in inventory.damaged.values():
        raise error
    return inventory.catalog()


def open_single(folder: Path) -> Catalog:
    if members := suite_members(folder):
        raise InputError(f"{folder} holds several datasets. Give one of them, such as {members[0]}.")
    return open_catalog(folder.absolute())


def suite_members(folder: Path) -> list[Path]:
    """The datasets directly under a folder that is not one itself, and the empty folders of tasks yet to begin."""

    def is_dataset(path: Path) -> bool:
        return (path / files.MANIFEST).is_file() or (path / files.SHARDS).is_dir()

    if not folder.is_dir() or is_dataset(folder):
        return []
    children = [path for path in sorted(folder.iterdir()) if path.is_dir() and os.access(path, os.R_OK | os.X_OK)]
    children = [path for path in children if not path.name.startswith(".") and path.name != "lost+found"]
    members = [path for path in children if is_dataset(path) or not any(path.iterdir())]
    return [files.inside(folder, path.name) for path in members] if any(map(is_dataset, members)) else []
