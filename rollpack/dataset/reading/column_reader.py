"""Random access to the columns of one or more datasets: from a cache or memory if it can, else from shards."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rollpack.dataset.reading.cache import CacheFolder, ColumnCache, DerivedColumn, HeldColumn
from rollpack.dataset.schema.layout import Column, Layout, stack_frames
from rollpack.dataset.schema.spaces import decoded
from rollpack.dataset.storage.episode_table import first_rows
from rollpack.dataset.storage.shard import Shard
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import abridged

log = logging.getLogger(__name__)

_DEFAULT_MEMORY = 2**30
# Unless the user has chosen a budget, a column of images is held only if it is no larger than this.
_DEFAULT_IMAGE_MEMORY = 2**26
FRUGAL_MEMORY = 2**26


class ColumnReader:
    """Reads the columns of some episodes. Methods name an episode by its row in `table`, and a column by its path."""

    def __init__(
        self,
        layout: Layout,
        shards: list[Shard],
        table: np.ndarray,
        source_names: list[str],
        memory: int | None,
        cache: CacheFolder | None = None,
    ) -> None:
        self.layout = layout
        self.shards = shards
        self.table = table
        self.source_names = source_names
        self.memory = memory
        self.cache = cache
        self.lengths = np.ascontiguousarray(table["length"])
        self._total_steps = int(self.lengths.sum())
        # In memory, episodes follow one another. These say where each begins, in columns of T and of T+1 rows.
        self._step_starts = np.cumsum(self.lengths) - self.lengths
        self._state_starts = self._step_starts + np.arange(len(table))
        self._in_memory: dict[str, np.ndarray] = {}
        self._mapped: dict[str, HeldColumn] = {}
        self.has_warned = False
        self._paths_that_fit: set[str] = set()
        self._spare_bytes = _DEFAULT_MEMORY if memory is None else memory
        # Streaming any column costs one chunk for each sample, so holding many small ones saves the most.
        sizes = {path: self._bytes_of(column) for path, column in layout.columns.items() if not column.image_chunk}
        for path in sorted(sizes, key=lambda path: sizes[path]):
            if self._belongs_in_cache(path):
                continue
            if memory is None and layout.columns[path].holds_images and sizes[path] > _DEFAULT_IMAGE_MEMORY:
                continue
            if sizes[path] <= self._spare_bytes:
                self._paths_that_fit.add(path)
                self._spare_bytes -= sizes[path]

    @classmethod
    def of(
        cls, dataset: StoredDataset, memory: int | None = FRUGAL_MEMORY, cache: CacheFolder | None = None
    ) -> "ColumnReader":
        """A reader of a whole dataset. The default `memory` suits reading each row once. None is a sampler's."""
        return cls(dataset.layout, dataset.shards, dataset.episodes, dataset.header.source_names, memory, cache)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the columns that are in memory or mapped out of a pickle."""
        arguments = self.layout, self.shards, self.table, self.source_names, self.memory, self.cache
        return ColumnReader, arguments, {"has_warned": self.has_warned}

    def episode(self, path: str, row: int) -> np.ndarray:
        """One episode's column as users see it, with frames stacked and text decoded."""
        column = self.layout.columns[path]
        is_held = path in self._in_memory or path in self._mapped
        held = self.hold(path) if is_held else None
        values = self.as_stored(path, row) if held is None else self._rows_of_episode(held, column, row).copy()
        return stack_frames(values, column) if column.stack else decoded(values)

    def as_stored(self, path: str, row: int) -> np.ndarray:
        """One episode's column as its shard has it, with single frames and text as bytes."""
        entry = self.table[row]
        return self.shards[entry["shard"]].read_episode(path, self.layout.columns[path], entry)

    def blocks_as_stored(self, path: str, row: int) -> Iterator[np.ndarray]:
        """The same rows as `as_stored` gives, a few megabytes at a time."""
        entry = self.table[row]
        return self.shards[entry["shard"]].read_episode_blocks(path, self.layout.columns[path], entry)

    def blocks_for_copying(self, path: str, row: int) -> Iterator[np.ndarray]:
        """The same, but from memory where the column fits there. That is much faster for many short episodes."""
        column, held = self.layout.columns[path], self.hold(path)
        if held is None:
            return self.blocks_as_stored(path, row)
        return iter([self._rows_of_episode(held, column, row)])

    def metadata(self, row: int) -> bytes:
        entry = self.table[row]
        return self.shards[entry["shard"]].read_episode_metadata(entry)

    def hold(self, path: str) -> HeldColumn | None:
        """The whole column, from the cache or in memory. It is None if it belongs in neither."""
        if self._belongs_in_cache(path):
            if path not in self._mapped:
                self._mapped[path] = self._column_cache.stored(path)
            return self._mapped[path]
        if path not in self._paths_that_fit:
            return None
        if path not in self._in_memory:
            self._in_memory[path] = self._read_whole(path)
        return HeldColumn(self._in_memory[path], self._starts(self.layout.columns[path]))

    def hold_derived(self, column: DerivedColumn) -> HeldColumn | None:
        """The whole column: in memory if there is some to spare, and else from the cache if there is one."""
        key = column.formula
        if key not in self._in_memory and self._total_steps * column.dtype.itemsize <= self._spare_bytes:
            episodes = [column.compute(row) for row in range(len(self.table))]
            self._in_memory[key] = np.concatenate(episodes, dtype=column.dtype)
            self._spare_bytes -= self._in_memory[key].nbytes
        if key in self._in_memory:
            return HeldColumn(self._in_memory[key], self._step_starts)
        if self.cache and key not in self._mapped:
            self._mapped[key] = self._column_cache.derived(column)
        return self._mapped.get(key)

    def prepare_for_sampling(self, paths: Sequence[str], derived: Sequence[DerivedColumn]) -> None:
        """Holds these columns as far as it can. The first time that vectors are left out, it says what that costs."""
        streamed = [path for path in paths if self.hold(path) is None]
        slow = [path for path in streamed if not self.layout.columns[path].holds_images]
        slow += [column.name for column in derived if self.hold_derived(column) is None]
        if slow and not self.has_warned:
            self.has_warned = True
            log.warning(
                "Sampling will be slow: memory=%s has no room for %s, so each batch is unpacked from the shards. "
                "Pass cache=FOLDER to rollpack.load to unpack them to disk once, or raise memory.",
                f"{_DEFAULT_MEMORY if self.memory is None else self.memory:,}",
                abridged(dict.fromkeys(slow)),
            )

    def gather(self, path: str, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """A column at these timesteps of these episodes. `rows` broadcasts to the shape of `steps`."""
        column = self.layout.columns[path]
        if not column.stack:
            return decoded(self._stored_rows(path, column, rows, steps))
        frame_numbers = steps[..., None] + np.arange(1 - column.stack, 1)
        stacks = self._stored_rows(path, column, rows[..., None], np.maximum(frame_numbers, 0))
        if column.stack_padding == "zeros":
            stacks[frame_numbers < 0] = 0
        return stacks

    def gather_derived(self, column: DerivedColumn, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Like `gather`, for a column that is not stored."""
        held = self.hold_derived(column)
        if held is not None:
            return held.take(rows, steps)
        values = np.empty(steps.size, column.dtype)
        flat_steps = steps.ravel()
        for row, places in _group_positions(np.broadcast_to(rows, steps.shape).ravel()):
            values[places] = column.compute(row)[flat_steps[places]]
        return values.reshape(steps.shape)

    def _stored_rows(self, path: str, column: Column, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        held = self.hold(path)
        if held is None:
            return self._stream(path, column, rows, steps)
        return held.take(rows, steps)

    def _rows_of_episode(self, held: HeldColumn, column: Column, row: int) -> np.ndarray:
        start = held.starts[row]
        return held.values[start : start + column.row_count(self.lengths[row])]

    def _belongs_in_cache(self, path: str) -> bool:
        return self.cache is not None and (self.cache.takes_images or not self.layout.columns[path].holds_images)

    @cached_property
    def _column_cache(self) -> ColumnCache:
        assert self.cache is not None
        return ColumnCache(self.cache, self.layout, self.shards, self.table)

    def _starts(self, column: Column) -> np.ndarray:
        return self._state_starts if column.extra_row else self._step_starts

    def _bytes_of(self, column: Column) -> int:
        rows = self._total_steps + len(self.table) if column.extra_row else self._total_steps
        return rows * column.row_bytes

    def _read_whole(self, path: str) -> np.ndarray:
        column = self.layout.columns[path]
        row_counts = column.row_count(self.lengths)
        values = np.empty((int(row_counts.sum()), *column.shape), column.dtype)
        for shard, rows in _group_positions(self.table["shard"]):
            rows = rows[np.argsort(first_rows(column, self.table[rows]), kind="stable")]
            sources = _ranges(first_rows(column, self.table[rows]), row_counts[rows])
            targets = _ranges(self._starts(column)[rows], row_counts[rows])
            if (sources[1:] < sources[:-1]).any():  # A join may have the same episode twice.
                order = np.argsort(sources, kind="stable")
                sources, targets = sources[order], targets[order]
            block_start = 0
            for block in self.shards[shard].read_blocks(path, column, 0, int(sources[-1]) + 1):
                first, last = sources.searchsorted([block_start, block_start + len(block)])
                values[targets[first:last]] = block[sources[first:last] - block_start]
                block_start += len(block)
        return values

    def _stream(self, path: str, column: Column, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Decodes each chunk that it needs once, with one file open at a time."""
        entries = self.table[rows]
        rows_in_shard = (first_rows(column, entries) + steps).ravel()
        values = np.empty((len(rows_in_shard), *column.shape), column.dtype)
        for shard_number, places in _group_positions(np.broadcast_to(entries["shard"], steps.shape).ravel()):
            shard = self.shards[shard_number]
            array = shard.locate(path, column)
            if array is None:
                values[places] = column.nulls(1)
                continue
            with shard.reading() as read:
                if rows_in_shard[places].max() >= array.shape[0]:
                    raise ValueError(f"{path} has fewer rows than the index says")
                array.copy_rows(read, rows_in_shard[places], values, places)
        values = values.reshape(*steps.shape, *column.shape)
        if column.is_masked(path):
            # A shard that holds this key as integers has 0 for its nulls, where a float column needs NaN.
            present = self.gather(column.mask, rows, steps)
            values[~present] = column.nulls(1)[0]
        return values


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, one after the other: [5, 6, 0] for starts [5, 0] and counts [2, 1]."""
    positions_in_result = np.cumsum(counts) - counts
    return np.arange(counts.sum()) + np.repeat(starts - positions_in_result, counts)


def _group_positions(values: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct value, with the positions that have it."""
    if not len(values):
        return []
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    changes = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    edges = [0, *changes.tolist(), len(values)]
    return [(int(ordered[start]), order[start:stop]) for start, stop in itertools.pairwise(edges)]
