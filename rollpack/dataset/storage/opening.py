"""Opens a folder as a dataset or as a suite of datasets. Nothing here writes."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from rollpack.common.documents import read_toml
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage import files
from rollpack.dataset.storage.manifest import Manifest, read_manifest
from rollpack.dataset.storage.scanner import Scrutiny, ShardScanner
from rollpack.dataset.storage.shard import DamagedShardError, Shard
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import DatasetError, InputError, RefusedError

log = logging.getLogger(__name__)


def open_dataset(folder: Path) -> StoredDataset:
    """What the folder holds now. Raises DatasetError if a shard is missing or has the wrong size."""
    header, manifest = require_header(folder)
    listed = manifest.dataset(folder) if manifest else None
    if manifest and listed:
        # While a dataset is being collected, it has shards that its manifest does not list yet.
        up_to_date = listed.complete or set(files.shard_names(folder)) <= manifest.shards.keys()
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


def suite_members(folder: Path) -> list[Path]:
    """The folders of a suite's tasks, including the empty ones of tasks that have not begun. Else an empty list."""
    if not folder.is_dir() or is_dataset(folder):
        return []
    members = []
    for path in sorted(folder.iterdir()):
        ignored = path.name.startswith(".") or path.name == "lost+found"
        if ignored or not path.is_dir() or not os.access(path, os.R_OK | os.X_OK):
            continue
        if is_dataset(path) or not any(path.iterdir()):
            members.append(path)
    if not any(is_dataset(path) for path in members):
        return []
    return [files.inside(folder, path.name) for path in members]


def is_dataset(folder: Path) -> bool:
    return (folder / files.MANIFEST).is_file() or (folder / files.SHARDS).is_dir()


def has_lost_manifest_or_index(folder: Path, manifest: Manifest | None) -> bool:
    return manifest is None or not (folder / files.INDEX).is_file()


def require_header(folder: Path) -> tuple[Header, Manifest | None]:
    """The dataset's header, and its manifest unless that is lost. Raises where the folder holds no dataset."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder." if folder.exists() else f"{folder} does not exist.")
    manifest = read_manifest(folder)
    header = find_header(folder, manifest)
    if header is not None:
        return header, manifest
    if files.shard_names(folder) or (folder / files.INDEX).exists():
        raise DatasetError(f"{folder} has no readable manifest and no readable shard. Collect it again.")
    if not any(folder.iterdir()):
        raise InputError(f"{folder} is empty: nothing has been collected there yet.")
    raise InputError(f"{folder} is not a rollpack dataset: it has neither {files.MANIFEST} nor shards.")


def find_header(folder: Path, manifest: Manifest | None) -> Header | None:
    """The manifest's header, or else that of the first sound shard."""
    if manifest:
        return manifest.header
    for name in files.shard_names(folder):
        shard = Shard(folder, name)
        try:
            shard.check_checksum()
            header = shard.read_metadata().header
        except DamagedShardError:
            continue
        return _with_latest_budgets(folder, header)
    return None


def _with_latest_budgets(folder: Path, header: Header) -> Header:
    """A shard has the budgets of the run that wrote it. If the dataset has grown since, recipe.toml has newer ones."""
    try:
        latest = read_toml(files.inside(folder, files.RECIPE))
        return replace(header, provenance=header.provenance.with_budgets_of(latest))
    except RefusedError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        return header
