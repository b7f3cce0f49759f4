"""Unpacks columns into a cache folder, under keys that cover all that decides their bytes.

A dataset's digest is not enough for a key, since it leaves out the dtypes of info keys, and how a join widens columns.
So a key is made from the SHA-256 digests of the shards themselves, the rows that are taken, and the column's form.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rollpack.dataset.reading.cache_folder import CacheFolder
from rollpack.dataset.reading.whole_columns import DerivedColumn, HeldColumn
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.storage.episode_table import first_rows
from rollpack.dataset.storage.shard import Shard

# Add one to this in any commit that changes what a key stands for, such as how a derived column is computed.
_REVISION = 1


class ColumnCache:
    """The cached columns of the episodes in one table."""

    def __init__(self, folder: CacheFolder, layout: Layout, shards: list[Shard], table: np.ndarray) -> None:
        self._folder = folder
        self._layout = layout
        self._table = table
        # Others will trust what is unpacked. So these copies compare their checksums, even if the user has waived that.
        copies = {shard.sha256: Shard(shard.folder, shard.name, shard.size, shard.sha256) for shard in shards}
        # Sorting lets joins of the same episodes share a file, whatever their order.
        self._shards = sorted(copies.values(), key=lambda shard: str(shard.sha256))
        positions = {shard.sha256: position for position, shard in enumerate(self._shards)}
        self._shard_of_episodes = np.array([positions[shard.sha256] for shard in shards], np.int64)[table["shard"]]

    def stored(self, path: str) -> HeldColumn:
        """Its file has each shard's rows in turn, up to the last that is needed, so it is written in one pass."""
        column = self._layout.columns[path]
        starts_in_shards = first_rows(column, self._table)
        row_counts = np.zeros(len(self._shards), np.int64)
        np.maximum.at(row_counts, self._shard_of_episodes, starts_in_shards + column.row_count(self._table["length"]))

        def blocks() -> Iterator[np.ndarray]:
            for shard, row_count in zip(self._shards, row_counts.tolist(), strict=True):
                yield from shard.read_blocks(path, column, 0, row_count)

        values = self._mapped({"path": path, "rows": row_counts.tolist()}, column, int(row_counts.sum()), blocks)
        shard_starts = np.cumsum(row_counts) - row_counts
        return HeldColumn(values, shard_starts[self._shard_of_episodes] + starts_in_shards)

    def derived(self, column: DerivedColumn) -> HeldColumn:
        """Its file has the episodes in the order of the table."""
        lengths = self._table["length"]
        places = np.stack([self._shard_of_episodes, self._table["step_offset"], lengths])
        episodes = hashlib.sha256(places.tobytes()).hexdigest()

        def blocks() -> Iterator[np.ndarray]:
            for row in range(len(lengths)):
                yield column.compute(row).astype(column.dtype)

        facts = {"formula": column.formula, "episodes": episodes, "from": self._layout.columns_json()}
        values = self._mapped(facts, Column(column.dtype), int(lengths.sum()), blocks)
        return HeldColumn(values, np.cumsum(lengths) - lengths)

    def _mapped(
        self, facts: dict[str, Any], column: Column, row_count: int, blocks: Callable[[], Iterable[np.ndarray]]
    ) -> np.ndarray:
        shards = [shard.sha256 for shard in self._shards]
        description = {**facts, "revision": _REVISION, "column": column.to_json(), "shards": shards}
        key = hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
        mapped = self._folder.mapped(key, row_count * column.row_bytes, blocks)
        return np.frombuffer(mapped, column.dtype).reshape(row_count, *column.shape)
