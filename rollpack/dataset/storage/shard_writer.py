"""Gathers finished episodes, and seals them into shards. A sealed shard never changes."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import numpy as np

from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.storage import attempts, episode_metadata, files, hdf5, publishing
from rollpack.dataset.storage.codec import Codec
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.episode_table import EPISODE, SHARD_FIELDS, write_table
from rollpack.errors import abridged

# Python spends about this much on holding any array, which is most of the memory of a very short episode.
_OVERHEAD_BYTES_PER_ARRAY = 200
# A shard is quickest to build in memory. One with more data than this is built on disk.
_LARGEST_IN_MEMORY = 2**26 + 2**24

# Every loop over a shard's data goes through such a function, which may raise to stop it.
_Watch: TypeAlias = Callable[[Iterable[Any]], Iterator[Any]]


class ShardWriter:
    """Holds finished episodes until `seal` writes them as one shard."""

    def __init__(self, folder: Path, header: Header, source: str, compression: str, versions: dict[str, str]) -> None:
        self._folder = folder
        self.header = header  # It gains the columns of info keys as they turn up.
        self._source = source
        self._compression = compression
        self._versions = versions
        self._episodes: list[EncodedEpisode] = []
        self._sources: list[str] = []  # There is one for each episode.
        self._attempts: list[tuple[Any, ...]] = []  # Each is a row of a table of attempts.
        self._sealed_count = 0
        self.pending_bytes = 0

    @property
    def _layout(self) -> Layout:
        return self.header.layout

    def add(self, episode: EncodedEpisode, source: str | None = None) -> None:
        """Adds an episode. Raises ValueError where an info key cannot share a column with its earlier values.

        Only in a dataset that keeps the order of writing may `source` differ from the writer's own.
        """
        if episode.info_columns:
            self.header = replace(self.header, layout=self._layout.with_info_columns(episode.info_columns))
        self._episodes.append(episode)
        self._sources.append(source or self._source)
        self.pending_bytes += len(episode.metadata)
        self.pending_bytes += sum([array.nbytes + _OVERHEAD_BYTES_PER_ARRAY for array in episode.arrays.values()])
        self.pending_bytes += sum(chunks.nbytes for chunks in episode.images.values())
        self.pending_bytes += sum(rows.nbytes for rows in episode.spooled.values())

    def add_attempt(self, episode_id: int, length: int, score: float, success: int, passed: bool) -> None:
        """Notes the outcome of an episode of the writer's source that is not stored."""
        self._attempts.append((0, episode_id, length, score, success, passed))
        self.pending_bytes += _OVERHEAD_BYTES_PER_ARRAY

    def describe_pending(self) -> str:
        ids = [str(episode.id) for episode in self._episodes] or [str(row[1]) for row in self._attempts]
        return f"{'episodes' if len(ids) > 1 else 'episode'} {abridged(ids)}"

    def content(self) -> memoryview:
        """The episodes added so far, as the bytes of a shard."""
        return hdf5.build(lambda file: self._fill(file, iter))

    def seal(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """Writes the episodes added so far as a shard, if there are any. A long write calls `on_progress` often."""
        if not self._episodes and not self._attempts:
            return
        self.write(self._name_prefix(), on_progress)
        self._sealed_count += len(self._episodes)
        self._episodes, self._sources, self._attempts = [], [], []
        self.pending_bytes = 0

    def write(self, prefix: str, on_progress: Callable[[], None] = lambda: None) -> Path:
        """Writes the episodes added so far as a shard whose name begins with `prefix`, and goes on holding them."""
        if self.pending_bytes > _LARGEST_IN_MEMORY:
            return self._write_on_disk(prefix, on_progress)
        content = self.content()
        path = self._path_for(prefix, hashlib.sha256(content).hexdigest())
        publishing.write_file(path, content)
        return path

    def seal_mark(self, cause: str) -> None:
        """Records for good that the dataset is not reproducible. No episodes may have been added.

        The mark is a shard without episodes, so that it goes wherever the shards go, and outlives a lost manifest.
        """

        def fill(file: h5py.File) -> None:
            self._fill(file, iter)
            hdf5.write_attribute(file, "not_reproducible", {"cause": cause})

        content = hdf5.build(fill)
        publishing.write_file(self._path_for(files.MARK_PREFIX, hashlib.sha256(content).hexdigest()), content)

    def _write_on_disk(self, prefix: str, on_progress: Callable[[], None]) -> Path:
        with publishing.temporary_file_in(files.inside(self._folder, files.SHARDS)) as temporary:
            with hdf5.writing_on_disk(temporary, libver=hdf5.LIBRARY_VERSIONS) as growing:

                def watch(items: Iterable[Any]) -> Iterator[Any]:
                    for item in growing.watching(items):
                        on_progress()
                        yield item

                self._fill(growing.root, watch)
            path = self._path_for(prefix, files.sha256_of(temporary))
            publishing.publish(temporary, path)
        return path

    def _name_prefix(self) -> str:
        if not self._episodes:
            return files.ATTEMPTS_PREFIX
        if self.header.provenance.in_written_order:
            return f"{self._sealed_count:09d}"
        return f"{min(episode.id for episode in self._episodes):09d}"

    def _path_for(self, prefix: str, sha256: str) -> Path:
        """The shard's path. With its checksum in its name, it can be checked even when the manifest is lost."""
        return files.inside(self._folder, files.SHARDS, f"{prefix}-{sha256}.h5")

    def _fill(self, file: h5py.File, watch: _Watch) -> None:
        if not self.header.provenance.in_written_order:
            self._episodes.sort(key=lambda episode: episode.id)
        write_description(file, self.header)
        hdf5.write_attribute(file, "columns", self._layout.columns_json())
        hdf5.write_attribute(file, "versions", self._versions)

        source_names = sorted({self._source, *self._sources})
        table = self._table(source_names)
        write_table(file, table, source_names, SHARD_FIELDS)
        attempts.write(file, np.array(sorted(self._attempts), attempts.ATTEMPT), [self._source])
        episode_metadata.write(file, [episode.metadata for episode in self._episodes], self._compression)
        for path, column in self._layout.columns.items():
            if column.image_chunk and self._episodes:
                written = self._write_images(file, path, column, table, watch)
            else:
                shape = (sum(_row_count(episode, path) for episode in self._episodes), *column.shape)
                blocks = watch(self._packed_blocks(path, column))
                written = hdf5.write_blocks(file, path, shape, column.dtype, blocks, self._compression)
            if column.stack:
                written.attrs["stack"] = column.stack
                written.attrs["stack_padding"] = np.bytes_(column.stack_padding)

    def _table(self, source_names: list[str]) -> np.ndarray:
        episodes = self._episodes
        table = np.zeros(len(episodes), EPISODE)
        table["source"] = np.searchsorted(source_names, self._sources)
        table["id"] = [episode.id for episode in episodes]
        table["seed"] = [episode.seed for episode in episodes]
        table["length"] = [episode.length for episode in episodes]
        table["return"] = [episode.score for episode in episodes]
        table["digest"] = [episode.digest for episode in episodes]
        table["terminated"] = [episode.arrays["terminations"][-1] for episode in episodes]
        table["truncated"] = [episode.arrays["truncations"][-1] for episode in episodes]
        table["success"] = [episode.success for episode in episodes]
        table["lacks_final_observation"] = [episode.lacks_final_observation for episode in episodes]
        table["step_offset"], table["obs_offset"] = self._layout.offsets(table["length"])
        return table

    def _packed_blocks(self, path: str, column: Column) -> Iterator[np.ndarray]:
        if self._episodes and not column.mask and not any(episode.spooled for episode in self._episodes):
            yield np.concatenate([episode.arrays[path] for episode in self._episodes])  # That suits short episodes.
            return
        for episode in self._episodes:
            if column.mask:
                yield _info_values(episode, path, column)
            else:
                yield from episode.blocks(path, column, self._compression)

    def _write_images(
        self, file: h5py.File, path: str, column: Column, table: np.ndarray, watch: _Watch
    ) -> h5py.Dataset:
        rows = int(self._layout.padded_image_rows(table["length"]).sum())
        chunks = (
            (offset + index * column.image_chunk, chunk)
            for episode, offset in zip(self._episodes, table["obs_offset"].tolist(), strict=True)
            for index, chunk in enumerate(watch(episode.images[path]))
        )
        codec = Codec(self._compression, image=True)
        return hdf5.write_chunks(file, path, (rows, *column.shape), column.dtype, codec, column.image_chunk, chunks)


def write_description(file: h5py.File, header: Header) -> None:
    """Writes all of the header but its columns, which may differ from shard to shard."""
    documents = header.to_json()
    del documents["columns"]
    file.attrs["format_version"] = documents.pop("format_version")
    file.attrs["identity"] = np.bytes_(documents.pop("identity"))
    for name, document in documents.items():
        hdf5.write_attribute(file, name, document)


def _row_count(episode: EncodedEpisode, path: str) -> int:
    if path in episode.spooled:
        return episode.spooled[path].row_count
    return len(episode.arrays[path]) if path in episode.arrays else episode.length


def _info_values(episode: EncodedEpisode, path: str, column: Column) -> np.ndarray:
    """An episode's values of an info key, in the dtype that the whole shard needs."""
    if path not in episode.arrays:
        return column.nulls(episode.length)
    values = episode.arrays[path].astype(column.dtype)
    if column.is_masked(path):
        # An episode that held this key as integers has 0 for its nulls, where a float column needs NaN.
        values[~episode.arrays[column.mask]] = column.nulls(1)
    return values
