"""Opens a folder as a dataset or as a suite of datasets. Nothing here writes."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.common.documents import read_toml
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage import files
from rollpack.dataset.storage.attempts import apart_from_stored
from rollpack.dataset.storage.episode_table import places_of, rows_of_source, without_duplicates
from rollpack.dataset.storage.manifest import Manifest, read_manifest
from rollpack.dataset.storage.scanner import Scrutiny, ShardScanner
from rollpack.dataset.storage.shard import DamagedShardError, Shard, ShardMetadata
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import DatasetError, InputError, RefusedError

log = logging.getLogger(__name__)


def open_dataset(folder: Path) -> StoredDataset:
    """What the folder holds now. Raises DatasetError if a shard is missing or has the wrong size."""
    header, manifest = require_header(folder)
    listed = manifest.dataset(folder) if manifest else None
    if manifest and listed:
        # While a dataset is being collected or recorded, it has shards that its manifest does not list yet.
        up_to_date = (listed.complete and not header.is_recording) or manifest.lists_every_shard_in(folder)
        if up_to_date:
            for shard in listed.shards:
                shard.check_size()
            return listed
    scanner = ShardScanner(folder, header, manifest)
    if has_lost_manifest_or_index(folder, manifest):
        log.warning("%s has lost its manifest or index, so all shards are read. `rollpack verify` mends that.", folder)
        scanner.scan(Scrutiny.CONTENT)
    else:
        scanner.scan(Scrutiny.TABLES)
    scanner.raise_if_damaged()
    return scanner.dataset()


def open_single_dataset(folder: Path) -> StoredDataset:
    """Like `open_dataset`, with a clear error for a suite."""
    members = suite_members(folder)
    if members:
        raise InputError(f"{folder} holds several datasets. Give one of them, such as {members[0]}.")
    return open_dataset(folder.absolute())


def before_first_gaps(dataset: StoredDataset) -> StoredDataset:
    """The dataset with only the episodes before each source's first missing id.

    The missing ones were still running, and so tend to be long. Those that overtook them would bias a sample.
    """
    if dataset.complete or dataset.provenance.in_written_order:
        return dataset
    episodes, rejects = dataset.episodes, dataset.rejects
    is_before_gap = np.zeros(len(episodes), bool)
    for source in range(len(dataset.header.source_names)):
        own = rows_of_source(episodes, source)
        places = places_of(episodes["id"][own], rejects["id"][rows_of_source(rejects, source)])
        is_before_gap[own] = places == np.arange(len(places))
    return replace(dataset, episodes=episodes[is_before_gap])


def suite_members(folder: Path) -> list[Path]:
    """The folders of a suite's tasks, including the empty ones of tasks that have not begun. Else an empty list."""
    if not folder.is_dir() or is_dataset(folder):
        return []
    members = [folder / name for name in files.visible_names(folder) if _may_be_a_task(folder / name)]
    return members if any(is_dataset(path) for path in members) else []


def _may_be_a_task(path: Path) -> bool:
    """A task's folder may be a link to another disk. It is opened as a dataset, so it can lead to nothing else."""
    if path.is_symlink() and not path.exists():  # Its disk is not mounted, which must not pass unnoticed.
        return True
    is_readable_folder = path.is_dir() and os.access(path, os.R_OK | os.X_OK)
    return is_readable_folder and (is_dataset(path) or not files.visible_names(path))


def is_dataset(folder: Path) -> bool:
    return (folder / files.MANIFEST).is_file() or (folder / files.SHARDS).is_dir()


def has_lost_manifest_or_index(folder: Path, manifest: Manifest | None) -> bool:
    return manifest is None or not (folder / files.INDEX).is_file()


def require_header(folder: Path) -> tuple[Header, Manifest | None]:
    """The dataset's header, and its manifest unless that is lost. Raises where the folder holds no dataset."""
    if not folder.is_dir():
        hint = "If it is a thin file, or of another format, `rollpack import` makes a dataset of it."
        raise InputError(f"{folder} is not a folder. {hint}" if folder.exists() else f"{folder} does not exist.")
    manifest = read_manifest(folder)
    header = find_header(folder, manifest)
    if header is not None:
        return header, manifest
    if files.shard_names(folder) or (folder / files.INDEX).exists():
        raise DatasetError(f"{folder} has no readable manifest and no readable shard. Collect it again.")
    if not files.visible_names(folder):
        raise InputError(f"{folder} is empty: nothing has been collected there yet.")
    raise InputError(
        f"{folder} is not a rollpack dataset: it has neither {files.MANIFEST} nor shards. "
        "If it is of another format, `rollpack import` makes a dataset of it."
    )


def find_header(folder: Path, manifest: Manifest | None) -> Header | None:
    """The manifest's header, or else that of the shards, with the sources and budgets that the dataset has by now."""
    if manifest:
        return manifest.header
    shards = list(metadata_of_sound_shards(folder))
    if not shards:
        return None
    first = shards[0].header
    if first.is_recording:
        return first
    header = max(
        (shard.header for shard in shards if shard.header.has_grown_from(first)), key=lambda each: len(each.budgets)
    )
    # A shard has the budgets of the run that wrote it. If the dataset has grown since, recipe.toml has newer ones.
    try:
        return _with_budgets_of(header, read_toml(files.inside(folder, files.RECIPE)))
    except RefusedError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        return _with_widest_budgets(header, [shard for shard in shards if header.has_grown_from(shard.header)])


def metadata_of_sound_shards(folder: Path) -> Iterator[ShardMetadata]:
    for name in files.shard_names(folder):
        shard = Shard(folder, name)
        with suppress(DamagedShardError):
            shard.check_checksum()
            yield shard.read_metadata()


def _with_budgets_of(header: Header, recipe: dict[str, Any]) -> Header:
    return replace(header, provenance=header.provenance.with_budgets_of(recipe))


def _with_widest_budgets(header: Header, shards: list[ShardMetadata]) -> Header:
    """Of the budgets that the shards record for a source, it takes the one that leaves out the fewest episodes."""
    shards = [shard.among_sources(header.source_names) for shard in shards]
    table = without_duplicates(np.concatenate([shard.table for shard in shards]))
    tried = apart_from_stored(np.concatenate([shard.attempts for shard in shards]), table)
    rejects = tried[~tried["passed"]]
    sources = {}
    for position, name in enumerate(header.source_names):
        own = table[rows_of_source(table, position)]
        places = places_of(own["id"], rejects["id"][rows_of_source(rejects, position)])
        recorded = [shard.header.provenance.sources.get(name) for shard in shards]
        budgets = dict.fromkeys(source.budget for source in recorded if source)
        counts = {budget: budget.episodes_within(places, own["length"]) for budget in budgets}
        sources[name] = max(counts, key=counts.__getitem__)._asdict()
    return _with_budgets_of(header, {"sources": sources})
