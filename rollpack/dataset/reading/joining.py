"""Joins datasets: their shared columns, distinct names for their sources, and no episode twice by accident."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollpack.dataset.reading.column_reader import FRUGAL_MEMORY, ColumnReader
from rollpack.dataset.reading.selection import episode_digests
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import describe, widened
from rollpack.dataset.storage.episode_table import NO_SEED
from rollpack.dataset.storage.shard import Shard
from rollpack.errors import InputError, abridged


class JoinedPart(NamedTuple):
    """One of the datasets or views that are joined."""

    folder: Path
    reader: ColumnReader
    rows: np.ndarray  # These are the episodes to take from it.
    source_names: list[str]  # This is what its sources are called in the join.


def distinct_names(places: set[tuple[Path, str]]) -> dict[tuple[Path, str], str]:
    """A name for each source. Namesakes get as much of their folders' paths as it takes to tell them apart."""
    names = {}
    for folder, name in places:
        namesakes = [other for other, other_name in places if other_name == name and other != folder]
        depth = 1
        while any(other.parts[-depth:] == folder.parts[-depth:] for other in namesakes):
            depth += 1
        names[folder, name] = "/".join([*folder.parts[-depth:], name]) if namesakes else name
    return names


def joined_reader(parts: Sequence[JoinedPart]) -> ColumnReader:
    """A reader of the parts' episodes in turn, with the columns that all of them have."""
    first = parts[0].reader
    source_names = sorted({name for part in parts for name in part.source_names})
    layout = first.layout
    shards: list[Shard] = []
    tables = []
    for part in parts:
        layout = _shared_layout(layout, part.reader.layout)
        table = part.reader.table[part.rows]
        table["source"] = np.searchsorted(source_names, part.source_names)[table["source"]]
        table["shard"] += len(shards)
        shards += part.reader.shards
        tables.append(table)
    table = np.concatenate(tables)
    if not layout.has_rewards:
        table["return"] = np.nan
    cache = next((part.reader.cache for part in parts if part.reader.cache), None)
    joined = ColumnReader(layout, shards, table, source_names, first.memory, cache)
    joined.has_warned = any(part.reader.has_warned for part in parts)
    return joined


def _shared_layout(first: Layout, second: Layout) -> Layout:
    observations = widened(first.observation_space, second.observation_space)
    actions = widened(first.action_space, second.action_space)
    if observations is None or actions is None:
        both = [f"{describe(each.observation_space)} -> {describe(each.action_space)}" for each in (first, second)]
        raise InputError(f"These datasets differ in their spaces ({' and '.join(both)}), so they cannot be joined.")
    candidates = {path: column.widened_for(second.columns.get(path)) for path, column in first.columns.items()}
    columns = {path: column for path, column in candidates.items() if column}
    if not first.observation_specs.keys() <= columns.keys():
        raise InputError(
            "These datasets stack or store their observations in different ways, so they cannot be joined."
        )
    return Layout(observations, actions, columns)


def refuse_repeats(joined: ColumnReader, parts: Sequence[JoinedPart]) -> None:
    """Refuses if two parts have the same episode. Within a part, a repeat is one that the user has asked for."""
    table = joined.table
    part_of = np.repeat(np.arange(len(parts)), [len(part.rows) for part in parts])
    digests = table["digest"].copy()
    if any(part.reader.layout.columns != joined.layout.columns for part in parts):
        # Stored digests cover columns that the join leaves out, so likely repeats are hashed again without those.
        alike = _likely_repeats(joined, part_of)
        reader = ColumnReader(joined.layout, joined.shards, table[alike], joined.source_names, FRUGAL_MEMORY)
        digests[alike] = episode_digests(reader)
    repeats = list(_repeats(digests, table["seed"], part_of))
    if not repeats:
        return
    first, again = (part_of[row] for row in repeats[0])
    ids = [
        str(table["id"][later]) for earlier, later in repeats if (part_of[earlier], part_of[later]) == (first, again)
    ]
    raise InputError(
        f"{parts[again].folder} repeats episodes of {parts[first].folder}: those with the ids {abridged(ids, 8)}. "
        "The same seed gives the same episodes, so collect one of the two with another --seed. "
        "To have them twice, pass --allow-repeats, or allow_repeats=True to join."
    )


def _likely_repeats(joined: ColumnReader, part_of: np.ndarray) -> np.ndarray:
    """A mask of the episodes that resemble one of another part. It is found without reading their observations."""
    table, layout = joined.table, joined.layout
    if layout.has_rewards:
        return _in_several_parts(table[["seed", "length", "return"]], part_of) & (table["seed"] != NO_SEED)
    # Such data seldom has seeds either, so only its actions tell its episodes apart.
    only_actions = layout.without(layout.columns.keys() - layout.action_specs.keys())
    reader = ColumnReader(only_actions, joined.shards, table, joined.source_names, FRUGAL_MEMORY)
    return _in_several_parts(np.array(episode_digests(reader)), part_of)


def _repeats(digests: np.ndarray, seeds: np.ndarray, part_of: np.ndarray) -> Iterator[tuple[int, int]]:
    """Pairs of an earlier and a later row. Equal episodes with different seeds are chance, and not a repeat."""
    first_rows: dict[bytes, dict[int, int]] = {}  # They go by digest, and then by seed.
    for row in np.flatnonzero(_in_several_parts(digests, part_of)).tolist():
        seed, by_seed = int(seeds[row]), first_rows.setdefault(digests[row], {})
        by_seed.setdefault(seed, row)
        earlier = next(iter(by_seed.values())) if seed == NO_SEED else min(by_seed[seed], by_seed.get(NO_SEED, row))
        if part_of[earlier] != part_of[row]:
            yield earlier, row


def _in_several_parts(keys: np.ndarray, part_of: np.ndarray) -> np.ndarray:
    """A mask of the rows whose key another part has too."""
    _, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
    return np.isin(groups, groups[part_of != part_of[first_rows][groups]])
