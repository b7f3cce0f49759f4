"""The manifest and the index: caches of what the shards hold."""

import hashlib
import io
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.dataset import files, hdf5, table
from rollpack.dataset.card import render_card
from rollpack.dataset.header import Header, check_version
from rollpack.dataset.shard import Shard
from rollpack.documents import MAX_MANIFEST_BYTES, read_json
from rollpack.errors import RefusedError


@dataclass
class Catalog:
    """A dataset's shards, and those of their episodes that count."""

    header: Header
    shards: list[Shard]
    versions: list[dict[str, str]]  # each distinct set of libraries and hardware that made a shard
    episodes: np.ndarray
    complete: bool

    @cached_property
    def digest(self) -> str:
        return table.digest_of(self.episodes, self.header.sources)

    def totals(self) -> dict[str, Any]:
        returns = self.episodes["return"]
        return {
            "episodes": len(returns),
            "steps": int(self.episodes["length"].sum()),
            "return_mean": float(returns.mean()) if len(returns) else None,
            "return_std": float(returns.std()) if len(returns) else None,
            "bytes": sum(shard.size or 0 for shard in self.shards),
        }


@dataclass(frozen=True)
class Manifest:
    header: Header
    shards: dict[str, tuple[int, str]]  # size and SHA-256, by name
    document: dict[str, Any]

    def catalog(self, folder: Path) -> Catalog | None:
        """None where the index is lost, or is not the one written with this manifest."""
        path = files.inside(folder, files.INDEX)
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != self.document["index_sha256"]:
            return None
        try:
            with hdf5.opened(stream := io.BytesIO(content)) as file:
                episodes = table.read_table(file, stream, self.header.sources, table.INDEX_FIELDS)
        except ValueError:
            return None
        if ((episodes["shard"] < 0) | (episodes["shard"] >= len(self.shards))).any():
            return None
        shards = [Shard(folder, name, size, sha256) for name, (size, sha256) in self.shards.items()]
        catalog = Catalog(self.header, shards, self.document["versions"], episodes, self.document["complete"])
        catalog.digest = self.document["digest"]
        return catalog


def read_manifest(folder: Path) -> Manifest | None:
    """None where it is lost or damaged, which the shards can make up for."""
    path = files.inside(folder, files.MANIFEST)
    try:
        document = read_json(path, MAX_MANIFEST_BYTES)
        check_version(document["format_version"], folder)
        shards = {entry["name"]: (int(entry["bytes"]), str(entry["sha256"])) for entry in document["shards"]}
        for name in shards:
            files.check_plain(name, folder)
        if document["checksum"] != checksum(document) or not {"index_sha256", "complete", "digest"} <= set(document):
            return None
        if not all(isinstance(versions, dict) for versions in document["versions"]):
            return None
        return Manifest(Header.from_json(document), shards, document)
    except RefusedError:
        raise
    except (ValueError, KeyError, TypeError, OverflowError):
        return None


def checksum(document: dict[str, Any]) -> str:
    content = {key: value for key, value in document.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def publish(folder: Path, catalog: Catalog) -> None:
    """Writes the index, the card and the manifest, leaving alone any that would not change."""
    sources = catalog.header.sources
    index = hdf5.build(lambda file: table.write_table(file, catalog.episodes, sources, table.INDEX_FIELDS))
    document = {
        **catalog.header.to_json(),
        "versions": catalog.versions,
        "shards": [{"name": shard.name, "bytes": shard.size, "sha256": shard.sha256} for shard in catalog.shards],
        "index_sha256": hashlib.sha256(index).hexdigest(),
        "totals": catalog.totals(),
        "digest": catalog.digest,
        "complete": catalog.complete,
    }
    document["checksum"] = checksum(document)
    files.update(files.inside(folder, files.INDEX), index)
    files.update(files.inside(folder, files.CARD), render_card(document).encode())
    files.update(files.inside(folder, files.MANIFEST), json.dumps(document, indent=1).encode() + b"\n")
