"""Adds episodes to a dataset in place, so that a killed run loses only its latest ones.

An episode is written twice. It soon goes into a small shard, and later into one of the usual size, which replaces the
small ones. A kill between the two leaves two copies of it, of which a reader takes one.
"""

from collections.abc import Callable
from pathlib import Path

from rollpack.common import versions
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage import files
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.manifest import read_manifest, write_manifest
from rollpack.dataset.storage.ordered_writer import SHARD_BYTES
from rollpack.dataset.storage.scanner import Scrutiny, ShardScanner
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.dataset.storage.stored_dataset import StoredDataset

MOST_RECENT_SHARDS = 64


class RecordingWriter:
    """Writes one run's episodes. The shards of earlier runs stay as they are, since someone may be reading them."""

    def __init__(self, folder: Path, header: Header, compression: str, before_writing: Callable[[], None]) -> None:
        """`before_writing` may raise to keep the writer out of the folder."""
        self._folder = folder
        self._header = header
        self._compression = compression
        self._before_writing = before_writing
        self._versions = versions.current(["gymnasium"])
        self._scanner = ShardScanner(folder, header, read_manifest(folder))
        self._held = self._new_shard()  # It has every episode that is in no shard of the usual size yet.
        self._unsaved = self._new_shard()  # It has those of them that are in no shard at all.
        self._recent_shards: list[Path] = []

    @property
    def has_unsaved_episodes(self) -> bool:
        return self._unsaved.pending_bytes > 0

    def add(self, episode: EncodedEpisode) -> None:
        self._held.add(episode)
        self._unsaved.add(episode)
        if self._held.pending_bytes >= SHARD_BYTES:
            self._seal()

    def save(self) -> None:
        """Puts the unsaved episodes on disk. There must be some."""
        self._before_writing()
        if len(self._recent_shards) < MOST_RECENT_SHARDS:
            written = self._unsaved.write(files.RECENT_PREFIX)
        else:
            written = self._held.write(files.RECENT_PREFIX)
            self._remove_recent_shards()
        self._recent_shards.append(written)
        self._unsaved = self._new_shard()

    def finish(self) -> None:
        self._seal()
        self.update_manifest()

    def update_manifest(self) -> StoredDataset:
        """Lists what the folder holds. That is only for the start and the end, since recent shards come and go."""
        self._scanner.scan(Scrutiny.TABLES)
        self._scanner.raise_if_damaged()
        dataset = self._scanner.dataset()
        write_manifest(self._folder, dataset)
        return dataset

    def _seal(self) -> None:
        self._before_writing()
        self._held.seal()
        self._unsaved = self._new_shard()
        self._remove_recent_shards()

    def _remove_recent_shards(self) -> None:
        # While this run was suspended, `verify` may have taken it for killed, and listed them.
        manifest = read_manifest(self._folder)
        for path in self._recent_shards:
            if manifest is None or path.name not in manifest.shards:
                path.unlink(missing_ok=True)
        self._recent_shards = []

    def _new_shard(self) -> ShardWriter:
        return ShardWriter(self._folder, self._header, self._header.source_names[0], self._compression, self._versions)
