"""The manifest and the index. They let a dataset open without reading its shards, and can be rebuilt from those."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py

from rollpack.common.documents import MAX_MANIFEST_BYTES, read_json
from rollpack.dataset.schema.compatibility import check_format_version
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage import attempts, files, hdf5, publishing
from rollpack.dataset.storage.card import write_card
from rollpack.dataset.storage.episode_table import INDEX_FIELDS, read_table, write_table
from rollpack.dataset.storage.shard import Shard
from rollpack.dataset.storage.stored_dataset import CheckedIds, StoredDataset, read_checked
from rollpack.errors import RefusedError


class ListedShard(NamedTuple):
    """What a manifest expects of one shard's file."""

    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """The content of manifest.json."""

    header: Header
    shards: dict[str, ListedShard]  # They are listed by file name.
    versions: list[dict[str, str]]
    index_sha256: str
    digest: str
    complete: bool
    not_reproducible: str | None
    checked: CheckedIds

    def lists_every_shard_in(self, folder: Path) -> bool:
        return set(files.shard_names(folder)) <= self.shards.keys()

    def dataset(self, folder: Path) -> StoredDataset | None:
        """Reads the index. Returns None where that is lost, or is not the one written with this manifest."""
        path = files.inside(folder, files.INDEX)
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != self.index_sha256:
            return None
        stream = io.BytesIO(content)
        try:
            with hdf5.opened(stream) as file:
                episodes = read_table(file, stream, self.header.source_names, INDEX_FIELDS)
                rejects = attempts.read(file, stream, self.header.source_names)
        except ValueError:
            return None
        if ((episodes["shard"] < 0) | (episodes["shard"] >= len(self.shards))).any():
            return None
        shards = [Shard(folder, name, listed.size, listed.sha256) for name, listed in self.shards.items()]
        dataset = StoredDataset(
            self.header, shards, self.versions, episodes, self.complete, self.not_reproducible, self.checked, rejects
        )
        dataset.digest = self.digest
        return dataset


def read_manifest(folder: Path) -> Manifest | None:
    """Reads a folder's manifest. Returns None where it is lost or damaged, since the shards can make up for that."""
    path = files.inside(folder, files.MANIFEST)
    try:
        document = read_json(path, MAX_MANIFEST_BYTES)
        check_format_version(document["format_version"], folder)
        shards = {entry["name"]: ListedShard(int(entry["bytes"]), str(entry["sha256"])) for entry in document["shards"]}
        for name in shards:
            files.check_plain_name(name, folder)
        if document["checksum"] != checksum(document):
            return None
        if not all(isinstance(versions, dict) for versions in document["versions"]):
            return None
        return Manifest(
            Header.from_json(document),
            shards,
            versions=document["versions"],
            index_sha256=document["index_sha256"],
            digest=document["digest"],
            complete=document["complete"],
            not_reproducible=str(document["not_reproducible"]) if "not_reproducible" in document else None,
            checked=read_checked(document),
        )
    except RefusedError:
        raise
    except (ValueError, KeyError, TypeError, OverflowError):
        return None


def checksum(document: dict[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_manifest(folder: Path, dataset: StoredDataset) -> None:
    """Writes the index, the card and then the manifest. A file that would not change is left alone."""
    source_names = dataset.header.source_names

    def write_index(file: h5py.File) -> None:
        write_table(file, dataset.episodes, source_names, INDEX_FIELDS)
        attempts.write(file, dataset.rejects, source_names)

    index = hdf5.build(write_index)
    document = {
        **dataset.header.to_json(),
        "versions": dataset.versions,
        "shards": [{"name": shard.name, "bytes": shard.size, "sha256": shard.sha256} for shard in dataset.shards],
        "index_sha256": hashlib.sha256(index).hexdigest(),
        "totals": dataset.totals()._asdict(),
        "digest": dataset.digest,
        "complete": dataset.complete,
    }
    if dataset.not_reproducible:
        document["not_reproducible"] = dataset.not_reproducible
    if dataset.checked:
        document["checked"] = dataset.checked
    document["checksum"] = checksum(document)
    publishing.write_if_changed(files.inside(folder, files.INDEX), index)
    write_card(folder, dataset)
    publishing.write_if_changed(files.inside(folder, files.MANIFEST), json.dumps(document, indent=1).encode() + b"\n")
