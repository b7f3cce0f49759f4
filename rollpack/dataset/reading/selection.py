"""Describes a view as a dataset of its own, and saves it as one."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset.reading.column_reader import FRUGAL_MEMORY, ColumnReader
from rollpack.dataset.schema import digests, spaces
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import Ancestor, Provenance
from rollpack.dataset.schema.spaces import Space
from rollpack.dataset.storage import episode_table, files, publishing
from rollpack.dataset.storage.codec import Codec
from rollpack.dataset.storage.encoding import EncodedEpisode, ImageEncoder
from rollpack.dataset.storage.opening import before_first_gaps
from rollpack.dataset.storage.ordered_writer import OrderedWriter
from rollpack.dataset.storage.spool import Spool, SpooledBytes, SpooledRows
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import require

_ALWAYS_KEPT = ("rewards", "terminations", "truncations")
_LARGEST_HELD_COLUMN_BYTES = 2**24


class ParentSource(NamedTuple):
    """Where one of a view's sources lies."""

    folder: Path
    name: str
    dataset: StoredDataset

    @property
    def place(self) -> tuple[Path, str]:
        return self.folder, self.name


def as_selection(
    reader: ColumnReader, rows: np.ndarray, paths: set[str], parents: Sequence[ParentSource]
) -> StoredDataset:
    """A view as a stored dataset, whose shards are still its parents'. `parents` has one entry for each source."""
    require(len(rows), "The selection has no episodes")
    table = reader.table[rows]
    positions, table["source"], counts = np.unique(table["source"], return_inverse=True, return_counts=True)
    used = {reader.source_names[position]: parents[position] for position in positions}
    datasets = {parent.folder: parent.dataset for parent in used.values()}
    layout = _with_only(reader.layout, paths)
    if any(dataset.layout.columns != layout.columns for dataset in datasets.values()):
        table["digest"] = episode_digests(ColumnReader(layout, reader.shards, table, list(used), FRUGAL_MEMORY))

    notes = [_note_on_unfinished(folder.name, dataset) for folder, dataset in datasets.items() if not dataset.complete]
    for dataset in datasets.values():
        # An import's notes stay with it as an ancestor. Those of a selection would be lost.
        notes += dataset.provenance.origins[0].notes if dataset.provenance.ancestors else []
    origin = Origin(
        notes=list(dict.fromkeys(notes)),
        taken_from=[{"name": folder.name, "digest": dataset.digest} for folder, dataset in datasets.items()],
    )
    provenance = Provenance.of_selection(dict(zip(used, counts.tolist(), strict=True)), origin, _ancestors(used))
    header = Header(episode_table.digest_of(table, list(used)), provenance, layout)
    cause = next(filter(None, (dataset.not_reproducible for dataset in datasets.values())), None)
    return StoredDataset(header, reader.shards, provenance.versions_of_ancestors, table, True, cause)


def _note_on_unfinished(name: str, dataset: StoredDataset) -> str:
    if len(before_first_gaps(dataset).episodes) < len(dataset.episodes):
        return f"{name} was unfinished, and was loaded with its gaps, so short episodes may be overrepresented."
    return f"{name} was unfinished. Only the episodes before its first missing ones were used."


def _ancestors(parents: dict[str, ParentSource]) -> list[Ancestor]:
    """The datasets that the episodes were first stored in. A selection from a selection names the same ones."""
    found: dict[tuple[Path, int], Ancestor] = {}
    for name, parent in parents.items():
        for number, ancestor in enumerate(parent.dataset.ancestors):
            if parent.name in ancestor.sources:
                own = found.setdefault((parent.folder, number), ancestor._replace(sources={}))
                own.sources[name] = ancestor.sources[parent.name]
    return list(found.values())


def _with_only(layout: Layout, paths: set[str]) -> Layout:
    """The layout with only these columns, their masks, and those that a selection always keeps."""
    observation_space = _pruned(layout.observation_space, "observations", paths) or layout.observation_space
    kept = {*_ALWAYS_KEPT, *layout.action_specs, *spaces.specs_by_path(observation_space, "observations")}
    for path, column in layout.columns.items():
        if path in paths and column.mask != path:
            kept |= {path, column.mask}
    return replace(layout.without(layout.columns.keys() - kept), observation_space=observation_space)


def _pruned(space: Space, path: str, wanted: set[str]) -> Any:
    """The keys of a Dict space that lead to wanted columns. It is None or empty if there are none."""
    if not isinstance(space, dict):
        return space if wanted.intersection(spaces.specs_by_path(space, path)) else None
    children = {key: _pruned(child, f"{path}/{spaces.path_part(key)}", wanted) for key, child in space.items()}
    return {key: child for key, child in children.items() if child}


def episode_digests(reader: ColumnReader) -> list[str]:
    """Each episode's digest over the reader's columns, which may be fewer or wider than its shards have."""
    columns, found = reader.layout.columns, []
    for row, length in enumerate(reader.lengths.tolist()):
        infos = {path: _whole(reader, path, row) for path, column in columns.items() if column.mask}
        lines = digests.column_lines(infos, columns)
        for path in columns.keys() - infos.keys():
            hasher = hashlib.sha256()
            for block in reader.blocks_for_copying(path, row):
                hasher.update(block.data)
            lines[path] = digests.column_line(path, columns[path], columns[path].row_count(length), hasher.hexdigest())
        found.append(digests.episode_digest(lines))
    return found


def save(selection: StoredDataset, target: Path) -> None:
    """Writes a selection as a dataset of its own. The folder appears whole or not at all."""
    publishing.require_vacant(target)
    reader = ColumnReader.of(selection)
    compression = _codec_of(reader, "terminations", 0).compression
    with publishing.appearing_whole(target) as folder:
        writer = OrderedWriter(folder, selection.header, compression)
        for row, source in enumerate(reader.table["source"].tolist()):
            spool = Spool(folder=folder / files.SHARDS)
            writer.add(reader.source_names[source], _copy_of(reader, row, compression, spool))
        writer.finish(selection.header, selection.not_reproducible)


def _copy_of(reader: ColumnReader, row: int, compression: str, spool: Spool) -> EncodedEpisode:
    entry = reader.table[row]
    episode_id, seed, length, score, digest = entry[["id", "seed", "length", "return", "digest"]].tolist()
    episode = EncodedEpisode(episode_id, seed, length, score, digest.decode(), {}, {}, {}, {})
    episode.success, episode.metadata = int(entry["success"]), reader.metadata(row)
    episode.lacks_final_observation = bool(entry["lacks_final_observation"])
    for path, column in reader.layout.columns.items():
        is_large = episode.length * column.row_bytes > _LARGEST_HELD_COLUMN_BYTES
        if column.image_chunk:
            episode.images[path] = _image_chunks(reader, path, column, row, compression, spool)
        elif is_large and not column.mask and path not in _ALWAYS_KEPT:
            episode.spooled[path] = SpooledRows(column, spool)
            for block in reader.blocks_as_stored(path, row):
                episode.spooled[path].append(block)
        else:
            episode.arrays[path] = _whole(reader, path, row)
    return episode


def _image_chunks(
    reader: ColumnReader, path: str, column: Column, row: int, compression: str, spool: Spool
) -> SpooledBytes:
    """An episode's compressed images. They are encoded again only if their shard has another compression."""
    entry = reader.table[row]
    if _codec_of(reader, path, row) == Codec(compression):
        chunks = SpooledBytes(spool)
        for chunk in reader.shards[entry["shard"]].read_episode_chunks(path, column, entry):
            chunks.append(chunk)
        return chunks
    encoder = ImageEncoder(column, compression, spool)
    for block in reader.blocks_as_stored(path, row):
        for frame in block:
            encoder.append(frame)
    return encoder.finish()[0]


def _codec_of(reader: ColumnReader, path: str, row: int) -> Codec:
    array = reader.shards[reader.table["shard"][row]].locate(path, reader.layout.columns[path])
    assert array is not None, "only an info key can be absent"
    return array.codec


def _whole(reader: ColumnReader, path: str, row: int) -> np.ndarray:
    return np.concatenate(list(reader.blocks_for_copying(path, row)))
