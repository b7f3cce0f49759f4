"""Gathers finished episodes of one source, and seals them into shards. A sealed shard never changes."""

import hashlib
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.storage import files, hdf5
from rollpack.dataset.storage.codec import Codec
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.episode_table import EPISODE, SHARD_FIELDS, write_table
from rollpack.errors import abridged

# Python spends about this much on holding any array, which is most of the memory of a very short episode.
_OVERHEAD_BYTES_PER_ARRAY = 200


class ShardWriter:
    def __init__(self, folder: Path, header: Header, source: str, compression: str, versions: dict[str, str]) -> None:
        self._folder = folder
        self._header = header
        self._source = source
        self._compression = compression
        self._versions = versions
        self._layout = header.layout  # It gains the columns of info keys as they turn up.
        self._episodes: list[EncodedEpisode] = []
        self.pending_bytes = 0

    def add(self, episode: EncodedEpisode) -> None:
        """Raises ValueError where an info key cannot share a column with its earlier values."""
        if episode.info_columns:
            self._layout = self._layout.with_info_columns(episode.info_columns)
        self._episodes.append(episode)
        self.pending_bytes += sum([array.nbytes + _OVERHEAD_BYTES_PER_ARRAY for array in episode.arrays.values()])
        self.pending_bytes += sum(len(chunk) for chunks in episode.images.values() for chunk in chunks)

    def describe_pending(self) -> str:
        ids = [str(episode.id) for episode in self._episodes]
        return f"{'episodes' if len(ids) > 1 else 'episode'} {abridged(ids)}"

    def content(self) -> memoryview:
        """The episodes added so far, as the bytes of a shard."""
        self._episodes.sort(key=lambda episode: episode.id)
        return hdf5.build(self._fill)

    def seal(self) -> None:
        """Writes the episodes added so far as a shard, if there are any."""
        if not self._episodes:
            return
        content = self.content()
        # With its checksum in its name, a shard can be checked even when the manifest is lost.
        name = f"{self._episodes[0].id:09d}-{hashlib.sha256(content).hexdigest()}.h5"
        files.write_atomically(files.inside(self._folder, files.SHARDS, name), content)
        self._episodes = []
        self.pending_bytes = 0

    def _fill(self, file: h5py.File) -> None:
        header = replace(self._header, layout=self._layout).to_json()
        file.attrs["format_version"] = header.pop("format_version")
        file.attrs["identity"] = np.bytes_(header.pop("identity"))
        for name, document in {**header, "versions": self._versions}.items():
            hdf5.write_attribute(file, name, document)

        table = self._table()
        write_table(file, table, self._header.source_names, SHARD_FIELDS)
        for path, column in self._layout.columns.items():
            if column.image_chunk:
                written = self._write_images(file, path, column, table)
            else:
                written = hdf5.write_array(file, path, self._packed(path, column), self._compression)
            if column.stack:
                written.attrs["stack"] = column.stack
                written.attrs["stack_padding"] = np.bytes_(column.stack_padding)

    def _table(self) -> np.ndarray:
        episodes = self._episodes
        table = np.zeros(len(episodes), EPISODE)
        table["source"] = self._header.source_names.index(self._source)
        table["id"] = [episode.id for episode in episodes]
        table["seed"] = [episode.seed for episode in episodes]
        table["length"] = [episode.length for episode in episodes]
        table["return"] = [episode.score for episode in episodes]
        table["digest"] = [episode.digest for episode in episodes]
        table["terminated"] = [episode.arrays["terminations"][-1] for episode in episodes]
        table["truncated"] = [episode.arrays["truncations"][-1] for episode in episodes]
        table["step_offset"], table["obs_offset"] = self._layout.offsets(table["length"])
        return table

    def _packed(self, path: str, column: Column) -> np.ndarray:
        parts = [
            episode.arrays[path] if path in episode.arrays else column.nulls(episode.length)
            for episode in self._episodes
        ]
        values = np.concatenate(parts, dtype=column.dtype)
        if column.is_masked(path):
            # An episode that held this key as integers has 0 for its nulls, where a float column needs NaN.
            present = self._packed(column.mask, self._layout.columns[column.mask])
            values[~present] = column.nulls(1)
        return values

    def _write_images(self, file: h5py.File, path: str, column: Column, table: np.ndarray) -> h5py.Dataset:
        rows = int(self._layout.padded_image_rows(table["length"]).sum())
        chunks = (
            (offset + index * column.image_chunk, chunk)
            for episode, offset in zip(self._episodes, table["obs_offset"].tolist(), strict=True)
            for index, chunk in enumerate(episode.images[path])
        )
        codec = Codec(self._compression, image=True)
        return hdf5.write_chunks(file, path, (rows, *column.shape), column.dtype, codec, column.image_chunk, chunks)
