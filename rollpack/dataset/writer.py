"""Gathers finished episodes and seals them into immutable shards."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np

from rollpack.dataset import files, hdf5
from rollpack.dataset.chunks import Codec
from rollpack.dataset.header import JSON_FIELDS, Header
from rollpack.dataset.layout import Column, Layout
from rollpack.dataset.spaces import Arrays
from rollpack.dataset.table import EPISODE, SHARD_FIELDS, write_table
from rollpack.errors import abridged

_BYTES_PER_ARRAY = 200  # what Python spends on holding one; it is most of a very short episode


@dataclass(slots=True)
class Recording:
    """A finished episode, ready to store."""

    id: int
    seed: int
    length: int
    score: float
    digest: str
    arrays: Arrays  # the packed columns
    images: dict[str, list[bytes]]  # the image columns, as encoded chunks
    info_columns: dict[str, Column]  # describes those of `arrays` that are the environment's info keys


class ShardWriter:
    def __init__(self, folder: Path, header: Header, source: str, compression: str, versions: dict[str, str]) -> None:
        self._folder, self._header, self._source = folder, header, source
        self._compression, self._versions = compression, versions
        self._layout = header.layout
        self._episodes: list[Recording] = []
        self.pending_bytes = 0

    def add(self, episode: Recording) -> None:
        """Raises ValueError where an info key cannot share a column with its earlier values."""
        if episode.info_columns:
            self._layout = self._layout.with_columns(episode.info_columns.items())
        self._episodes.append(episode)
        self.pending_bytes += sum([array.nbytes + _BYTES_PER_ARRAY for array in episode.arrays.values()])
        self.pending_bytes += sum(len(chunk) for chunks in episode.images.values() for chunk in chunks)

    def describe_pending(self) -> str:
        ids = [str(episode.id) for episode in self._episodes]
        return f"episode{'s' * (len(ids) > 1)} {abridged(ids)}"

    def content(self) -> memoryview:
        """The episodes added so far, as the bytes of a shard."""
        self._episodes.sort(key=lambda episode: episode.id)
        return hdf5.build(self._fill)

    def seal(self) -> None:
        if not self._episodes:
            return
        content = self.content()
        # With its checksum as its name, a shard can be checked even when the manifest is lost.
        name = f"{self._episodes[0].id:09d}-{hashlib.sha256(content).hexdigest()}.h5"
        files.write_atomically(files.inside(self._folder, files.SHARDS, name), content)
        self._episodes, self.pending_bytes = [], 0

    def _fill(self, file: h5py.File) -> None:
        description = replace(self._header, layout=self._layout).to_json()
        file.attrs["format_version"] = description["format_version"]
        file.attrs["identity"] = np.bytes_(description["identity"])
        for field in JSON_FIELDS:
            hdf5.write_attribute(file, field, description[field])
        hdf5.write_attribute(file, "versions", self._versions)

        table = self._table()
        write_table(file, table, self._header.sources, SHARD_FIELDS)
        for path, column in self._layout.columns.items():
            if column.image_chunk:
                dataset = self._write_images(file, path, column, table)
            else:
                dataset = hdf5.write_array(file, path, self._packed(path, column), self._compression)
            if column.stack:
                dataset.attrs["stack"] = column.stack
                dataset.attrs["stack_padding"] = np.bytes_(column.stack_padding)

    def _table(self) -> np.ndarray:
        table = np.zeros(len(self._episodes), EPISODE)
        table["source"] = self._header.sources.index(self._source)
        for field, attribute in [("id",) * 2, ("seed",) * 2, ("length",) * 2, ("digest",) * 2, ("return", "score")]:
            table[field] = [getattr(episode, attribute) for episode in self._episodes]
        for field, path in [("terminated", "terminations"), ("truncated", "truncations")]:
            table[field] = [episode.arrays[path][-1] for episode in self._episodes]
        table["step_offset"], table["obs_offset"] = offsets(table["length"], self._layout)
        return table

    def _packed(self, path: str, column: Column) -> np.ndarray:
        parts = [each.arrays[path] if path in each.arrays else column.nulls(each.length) for each in self._episodes]
        values = np.concatenate(parts, dtype=column.dtype)
        if column.mask and column.mask != path:
            # An episode's own nulls may be those of a narrower type.
            values[~self._packed(column.mask, self._layout.columns[column.mask])] = column.nulls(1)
        return values

    def _write_images(self, file: h5py.File, path: str, column: Column, table: np.ndarray) -> h5py.Dataset:
        rows = int(table["obs_offset"][-1] + padded_rows(table["length"][-1:], self._layout)[0])
        chunks = (
            (offset + index * column.image_chunk, chunk)
            for episode, offset in zip(self._episodes, table["obs_offset"].tolist(), strict=True)
            for index, chunk in enumerate(episode.images[path])
        )
        codec = Codec(self._compression, image=True)
        return hdf5.write_chunks(file, path, (rows, *column.shape), column.dtype, codec, column.image_chunk, chunks)


def padded_rows(lengths: np.ndarray, layout: Layout) -> np.ndarray:
    return -(-(lengths + 1) // layout.alignment) * layout.alignment


def offsets(lengths: np.ndarray, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """`step_offset` and `obs_offset` for a shard's episodes."""
    rows = padded_rows(lengths, layout)
    return np.cumsum(lengths) - lengths, np.cumsum(rows) - rows
