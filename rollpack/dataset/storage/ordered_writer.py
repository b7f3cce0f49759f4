"""Writes a whole dataset in one process, with its episodes in the order in which they are given."""

import hashlib
from dataclasses import replace
from pathlib import Path

from rollpack.common import versions
from rollpack.dataset.schema.digests import episode_line
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage import files, hdf5
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.manifest import write_manifest
from rollpack.dataset.storage.scanner import Scrutiny, ShardScanner
from rollpack.dataset.storage.shard_writer import ShardWriter, write_description

SHARD_BYTES = 2**26


class OrderedWriter:
    """Writes a dataset in a temporary folder, which is not a dataset until `finish` has returned."""

    def __init__(self, folder: Path, header: Header, compression: str) -> None:
        (folder / files.SHARDS).mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._header = header
        self._writer = ShardWriter(folder, header, header.source_names[0], compression, versions.current([]))
        self._hasher = hashlib.sha256()

    @property
    def digest(self) -> str:
        """The digest of the episodes added so far."""
        return self._hasher.hexdigest()

    def add(self, source: str, episode: EncodedEpisode) -> None:
        """Adds an episode. Raises ValueError where an info key cannot share a column with its earlier values."""
        self._writer.add(episode, source)
        self._hasher.update(episode_line(source, episode.id, episode.digest.encode()))
        if self._writer.pending_bytes >= SHARD_BYTES:
            self._writer.seal()

    def finish(self, header: Header, not_reproducible: str | None = None) -> None:
        """Writes the last shard and the manifest. `header` adds what shows only now, such as the episode count."""
        if header != self._header:
            for name in files.shard_names(self._folder):
                _describe_again(self._folder / files.SHARDS / name, header)
        self._writer.header = replace(header, layout=header.layout.with_columns(self._writer.header.layout.columns))
        self._writer.seal()
        if not_reproducible:
            self._writer.seal_mark(not_reproducible)
        scanner = ShardScanner(self._folder, header, None)
        scanner.scan(Scrutiny.TABLES)
        scanner.raise_if_damaged()
        write_manifest(self._folder, scanner.dataset())


def _describe_again(shard: Path, header: Header) -> None:
    """Gives a shard another header, and so another checksum and name. Its columns stay as they are."""
    with hdf5.writing_on_disk(shard, existing=True, libver=hdf5.LIBRARY_VERSIONS) as growing:
        write_description(growing.root, header)
    first_position = shard.name.partition("-")[0]
    shard.rename(shard.with_name(f"{first_position}-{files.sha256_of(shard)}.h5"))
