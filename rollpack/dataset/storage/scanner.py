"""Works out what a folder holds by reading its shards. Where they disagree with the manifest, the shards are right."""

import logging
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.storage import attempts, episode_table, files
from rollpack.dataset.storage.content_checks import check_content
from rollpack.dataset.storage.manifest import Manifest
from rollpack.dataset.storage.shard import DamagedShardError, Shard, ShardMetadata
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import RefusedError

log = logging.getLogger(__name__)


class Scrutiny(IntEnum):
    """How closely shards are examined. Each level includes those before it."""

    TABLES = 1  # Read each shard's header and its table of episodes.
    CHECKSUMS = 2  # Also hash the whole file.
    CONTENT = 3  # Also read every episode, and check it against its digest and the rules of the format.


class _SoundShard(NamedTuple):
    """A shard that has passed a scan, with what the scan read from it."""

    shard: Shard
    versions: dict[str, str]
    table: np.ndarray
    attempts: np.ndarray
    not_reproducible: str | None


class ShardScanner:
    """Knows the sound shards of one dataset, and what is wrong with the others."""

    def __init__(self, folder: Path, header: Header, manifest: Manifest | None) -> None:
        self._folder = folder
        self._header = header  # It gains the columns of info keys as shards show them.
        self._listed = manifest.shards if manifest else {}
        self._cause_in_manifest = manifest.not_reproducible if manifest else None
        self._checked = manifest.checked if manifest else {}
        self._sound: dict[str, _SoundShard] = {}
        self._dropped_info_keys: set[str] = set()
        self.damaged: dict[str, DamagedShardError] = {}
        self.out_of_bounds: set[str] = set()

    def scan(self, scrutiny: Scrutiny) -> bool:
        """Examines the shards that it has not met yet, and says whether there were any."""
        new_names = {*files.shard_names(self._folder), *self._listed} - self._sound.keys() - self.damaged.keys()
        for name in sorted(new_names):
            size, sha256 = self._listed.get(name, (None, None))
            shard = Shard(self._folder, name, size, sha256)
            try:
                metadata = self._examine(shard, scrutiny)
            except DamagedShardError as error:
                self.damaged[name] = error
            else:
                self._sound[name] = _SoundShard(
                    shard, metadata.versions, metadata.table, metadata.attempts, metadata.not_reproducible
                )
        if self._forget_replaced_shards():
            self.scan(scrutiny)
        return bool(new_names)

    def _forget_replaced_shards(self) -> bool:
        """Forgets the small shards that a running recording has replaced meanwhile, and says if there were any."""
        paths = {name: error.path for name, error in self.damaged.items()}
        paths |= {name: sound.shard.path for name, sound in self._sound.items()}
        unlisted = filter(files.is_recent, paths.keys() - self._listed.keys())
        replaced = [name for name in unlisted if not os.path.lexists(paths[name])]
        for name in replaced:
            self.damaged.pop(name, None)
            self._sound.pop(name, None)
        return bool(replaced)

    def _examine(self, shard: Shard, scrutiny: Scrutiny) -> ShardMetadata:
        shard.check_size()
        if shard.sha256 is None:  # Someone has renamed it, so only its episodes' digests can show that it is sound.
            scrutiny = Scrutiny.CONTENT
        if scrutiny >= Scrutiny.CHECKSUMS:
            shard.check_checksum()
        metadata = shard.read_metadata()
        ours, theirs = self._header, metadata.header
        if not ours.has_grown_from(theirs):
            if (self._folder / files.SHARDS).is_symlink():  # Setting it aside would take it from that other dataset.
                raise RefusedError(
                    f"{self._folder / files.SHARDS} is a link to a folder that holds another dataset's shards."
                )
            raise DamagedShardError(shard.path, "belongs to another dataset")
        if scrutiny >= Scrutiny.CONTENT:
            self.out_of_bounds |= check_content(shard, metadata)
        self._add_info_columns(theirs.layout)
        return metadata.among_sources(ours.source_names)

    def _add_info_columns(self, shard_layout: Layout) -> None:
        """Adds a shard's info keys to the layout. A key whose form differs between shards is left out."""
        layout = self._header.layout
        for path, column in shard_layout.columns.items():
            if not column.mask or _info_key(path) in self._dropped_info_keys:
                continue
            try:
                layout = layout.with_info_columns({path: column})
            except ValueError as error:
                log.warning("In %s, %s. That key stays in the shards, but is not read.", self._folder, error)
                self._dropped_info_keys.add(_info_key(path))
                layout = _without_info_key(layout, _info_key(path))
        self._header = replace(self._header, layout=layout)

    def check_checksums(self) -> None:
        """Compares the checksums that a scan of the tables left out."""
        for name, sound in list(self._sound.items()):
            try:
                sound.shard.check_checksum()
            except DamagedShardError as error:
                self.damaged[name] = error
                del self._sound[name]

    def raise_if_damaged(self) -> None:
        if self.damaged:
            raise next(iter(self.damaged.values()))

    def set_aside_damaged(self) -> None:
        """Moves damaged shards out of the way, so that their episodes count as missing. Nothing is deleted."""
        for name, error in self.damaged.items():
            log.warning("%s %s. Its episodes will be made again.", error.path, error.reason)
            if error.path.exists():
                files.inside(self._folder, files.DAMAGED).mkdir(exist_ok=True)
                with suppress(FileNotFoundError):  # Another run on this folder may have moved it first.
                    shutil.move(error.path, files.inside(self._folder, files.DAMAGED, name))
        self._listed = {name: entry for name, entry in self._listed.items() if name not in self.damaged}
        self.damaged = {}

    def forget_deleted_attempts(self) -> None:
        """Stops counting the shards of attempts alone that are no longer in the folder."""
        gone = {name for name in (*self._listed, *self._sound, *self.damaged) if files.has_only_attempts(name)}
        gone -= set(files.shard_names(self._folder))
        self._listed = {name: entry for name, entry in self._listed.items() if name not in gone}
        self._sound = {name: sound for name, sound in self._sound.items() if name not in gone}
        self.damaged = {name: error for name, error in self.damaged.items() if name not in gone}

    def shards_with_attempts_of(self, source: int) -> list[str]:
        return [name for name, sound in self._sound.items() if source in sound.attempts["source"]]

    def all_copies(self) -> np.ndarray:
        """A table of every stored episode, even if it is stored twice or lies past the budget."""
        tables = [sound.table for sound in self._sound_by_name()]
        for position, table in enumerate(tables):
            table["shard"] = position
        return np.concatenate(tables) if tables else np.zeros(0, episode_table.EPISODE)

    def distinct_episodes(self) -> np.ndarray:
        """A table with one copy of every stored episode, even if it lies past the budget."""
        return episode_table.without_duplicates(self.all_copies())

    def attempts_apart_from(self, episodes: np.ndarray) -> np.ndarray:
        """A table of the attempts whose outcomes alone are stored. `episodes` is what `distinct_episodes` gives."""
        tables = [attempts.no_attempts(), *(sound.attempts for sound in self._sound.values())]
        return attempts.apart_from_stored(np.concatenate(tables), episodes)

    def dataset(self) -> StoredDataset:
        """The dataset that the sound shards make up."""
        versions: list[dict[str, str]] = []
        for sound in self._sound_by_name():
            if len(sound.table) and sound.versions not in versions:
                versions.append(sound.versions)
        provenance, budgets = self._header.provenance, self._header.budgets
        if provenance.ancestors:  # What matters is what made the episodes, and not what copied them.
            versions = provenance.versions_of_ancestors
        if provenance.in_written_order:
            episodes, rejects = self.all_copies(), attempts.no_attempts()
            counts = np.bincount(episodes["source"], minlength=len(budgets))
            complete = counts.tolist() == [budget.episodes for budget in budgets]
        elif self._header.is_recording:  # It has no budget to fall short of, so only a lost shard leaves it unfinished.
            episodes, rejects = self.distinct_episodes(), attempts.no_attempts()
            complete = np.array_equal(episodes["id"], np.arange(len(episodes)))
        else:
            stored = self.distinct_episodes()
            tried = self.attempts_apart_from(stored)
            episodes, rejects, complete = episode_table.within_budgets(stored, tried[~tried["passed"]], budgets)
        shards = [sound.shard for sound in self._sound_by_name()]
        cause = self.marked_cause() or self._cause_in_manifest
        return StoredDataset(self._header, shards, versions, episodes, complete, cause, self._checked, rejects)

    def marked_cause(self) -> str | None:
        """Why the dataset is not reproducible, if a sound shard marks it so."""
        return next(filter(None, (sound.not_reproducible for sound in self._sound_by_name())), None)

    def versions_by_shard(self) -> list[dict[str, str]]:
        """What each shard was made with, in the order of the dataset's shards."""
        return [sound.versions for sound in self._sound_by_name()]

    def _sound_by_name(self) -> list[_SoundShard]:
        return [self._sound[name] for name in sorted(self._sound)]


def _info_key(path: str) -> str:
    """The top-level key that an info column, or its mask, belongs to."""
    return path.split("/")[1].removeprefix("_")


def _without_info_key(layout: Layout, key: str) -> Layout:
    kept = {path: column for path, column in layout.columns.items() if not column.mask or _info_key(path) != key}
    return replace(layout, columns=kept)
