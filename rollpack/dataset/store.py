"""Random access to the columns of one or more datasets, from memory where they fit and from shards otherwise."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollpack.dataset.layout import Column, Layout, stack_frames
from rollpack.dataset.manifest import Catalog
from rollpack.dataset.shard import Shard, first_rows
from rollpack.errors import InputError

DEFAULT_MEMORY = 2**30


class Store:
    """Episodes go by their row in `table`."""

    def __init__(
        self, layout: Layout, shards: list[Shard], table: np.ndarray, sources: list[str], memory: int = DEFAULT_MEMORY
    ) -> None:
        self.layout, self.shards, self.table, self.sources, self.memory = layout, shards, table, sources, memory
        self.lengths = np.ascontiguousarray(table["length"])
        step_starts = np.cumsum(self.lengths) - self.lengths
        self._starts = {False: step_starts, True: step_starts + np.arange(len(table))}
        self._steps = int(self.lengths.sum())
        self._held: dict[Hashable, np.ndarray] = {}
        # Small columns first, as each column that must be streamed costs a chunk for every sample.
        sizes = {path: self._bytes(column) for path, column in layout.columns.items() if not column.image_chunk}
        self._fitting, self._spare = set(), memory
        for path in sorted(sizes, key=sizes.__getitem__):
            if sizes[path] <= self._spare:
                self._fitting.add(path)
                self._spare -= sizes[path]

    @classmethod
    def of(cls, catalog: Catalog, memory: int = DEFAULT_MEMORY) -> "Store":
        return cls(catalog.header.layout, catalog.shards, catalog.episodes, catalog.header.sources, memory)

    @classmethod
    def joined(cls, parts: Sequence[tuple["Store", np.ndarray, list[str]]]) -> "Store":
        """Of these rows of each store, with these names for its sources, and the columns that all of them have."""
        first = parts[0][0]
        sources = sorted({name for _, _, names in parts for name in names})
        shards: list[Shard] = []
        tables, columns = [], first.layout.columns
        for store, rows, names in parts:
            columns = {path: each for path, each in columns.items() if store.layout.columns.get(path) == each}
            essential = [
                path for path in first.layout.columns if path.startswith(("observations", "actions", "rewards"))
            ]
            if store.layout.spaces_json() != first.layout.spaces_json() or not columns.keys() >= set(essential):
                raise InputError(
                    "These datasets differ in their spaces or in how they store them, so they cannot be joined."
                )
            table = store.table[rows]
            table["source"] = np.searchsorted(sources, names)[table["source"]]
            table["shard"] += len(shards)
            shards += store.shards
            tables.append(table)
        return cls(replace(first.layout, columns=columns), shards, np.concatenate(tables), sources, first.memory)

    def __reduce__(self) -> tuple[Any, ...]:
        """What is held in memory is not sent along."""
        return Store, (self.layout, self.shards, self.table, self.sources, self.memory)

    def _bytes(self, column: Column) -> int:
        return (self._steps + column.extra_row * len(self.table)) * column.row_bytes

    def episode(self, path: str, row: int) -> np.ndarray:
        """One episode's column, as users see it: with frames stacked and text decoded."""
        column, entry = self.layout.columns[path], self.table[row]
        if path in self._held:
            start = self._starts[column.extra_row][row]
            values = self._held[path][start : start + entry["length"] + column.extra_row].copy()
        else:
            values = self.shards[entry["shard"]].episode(path, column, entry)
        return stack_frames(values, column) if column.stack else _decoded(values)

    def frames(self, path: str, row: int) -> np.ndarray:
        """One episode's column as it is stored."""
        return self.shards[self.table[row]["shard"]].episode(path, self.layout.columns[path], self.table[row])

    def hold(self, path: str) -> np.ndarray | None:
        """Reads a column into memory, if the budget has room for it."""
        if path in self._fitting and path not in self._held:
            column = self.layout.columns[path]
            counts = self.lengths + column.extra_row
            values = np.empty((int(counts.sum()), *column.shape), column.dtype)
            for shard, rows in _groups(self.table["shard"]):
                firsts, own = first_rows(column, self.table[rows]), counts[rows]
                stored = self.shards[shard].rows(path, column, 0, int((firsts + own).max()))
                within = np.arange(own.sum()) - np.repeat(np.cumsum(own) - own, own)
                targets = np.repeat(self._starts[column.extra_row][rows], own) + within
                values[targets] = stored[np.repeat(firsts, own) + within]
            self._held[path] = values
        return self._held.get(path)

    def gather(self, path: str, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """A column at these timesteps of these episodes. `rows` broadcasts to the shape of `steps`."""
        column = self.layout.columns[path]
        if (held := self.hold(path)) is not None:
            return _decoded(held.take(self._starts[column.extra_row][rows] + steps, axis=0))
        if not column.stack:
            return _decoded(self._stream(path, column, rows, steps))
        frames = steps[..., None] + np.arange(1 - column.stack, 1)
        stacks = self._stream(path, column, rows[..., None], np.maximum(frames, 0))
        if column.stack_padding == "zeros":
            stacks[frames < 0] = 0
        return stacks

    def derive(
        self, key: Hashable, dtype: np.dtype, compute: Callable[[int], np.ndarray], rows: np.ndarray, steps: np.ndarray
    ) -> np.ndarray:
        """Like `gather`, for a number per step that `compute` works out from a whole episode."""
        if key not in self._held and self._steps * dtype.itemsize <= self._spare:
            self._held[key] = np.concatenate([compute(row) for row in range(len(self.table))], dtype=dtype)
            self._spare -= self._held[key].nbytes
        if key in self._held:
            return self._held[key].take(self._starts[False][rows] + steps)
        values, flat_steps = np.empty(steps.size, dtype), steps.ravel()
        for row, places in _groups(np.broadcast_to(rows, steps.shape).ravel()):
            values[places] = compute(row)[flat_steps[places]]
        return values.reshape(steps.shape)

    def _stream(self, path: str, column: Column, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Decodes each chunk that it needs once, with one file open at a time."""
        entries = self.table[rows]
        positions = (first_rows(column, entries) + steps).ravel()
        values = np.empty((len(positions), *column.shape), column.dtype)
        for number, places in _groups(np.broadcast_to(entries["shard"], steps.shape).ravel()):
            shard = self.shards[number]
            stored = shard.stored(path, column)
            if stored is None:
                values[places] = column.nulls(1)
                continue
            chunks, within = np.divmod(positions[places], stored.chunk_rows)
            with shard.reading() as read:
                if positions[places].max() >= stored.shape[0]:
                    raise ValueError(f"{path} has fewer rows than the index says")
                for index, members in _groups(chunks):
                    chunk = stored.chunk(read, index)
                    if column.image_chunk:  # a frame at a time saves a copy of them all
                        for place, row in zip(places[members].tolist(), within[members].tolist(), strict=True):
                            values[place] = chunk[row]
                    else:
                        values[places[members]] = chunk[within[members]]
        values = values.reshape(*steps.shape, *column.shape)
        if column.mask and column.mask != path:  # a shard's own nulls may be those of a narrower type
            values[~self.gather(column.mask, rows, steps)] = column.nulls(1)[0]
        return values


def _decoded(values: np.ndarray) -> np.ndarray:
    return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values


def _groups(keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct key, with the positions that have it."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(keys)] if len(keys) else []
    return [(int(ordered[start]), order[start:stop]) for start, stop in itertools.pairwise(edges)]
