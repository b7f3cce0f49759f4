"""Keeps an episode from entering a join twice."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollpack.dataset.reading.column_reader import FRUGAL_MEMORY, ColumnReader
from rollpack.dataset.reading.selection import episode_digests
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.storage.episode_table import NO_SEED
from rollpack.errors import InputError, abridged


class Part(NamedTuple):
    """One of the datasets or views that are joined."""

    folder: Path
    episodes: int
    layout: Layout


def refuse_repeats(joined: ColumnReader, parts: Sequence[Part]) -> None:
    """Refuses if two parts have the same episode. Within a part, a repeat is one that the user has asked for."""
    table = joined.table
    part_of = np.repeat(np.arange(len(parts)), [part.episodes for part in parts])
    digests = table["digest"].copy()
    if any(part.layout.columns != joined.layout.columns for part in parts):
        # Stored digests cover columns that the join leaves out, so likely repeats are hashed again without those.
        alike = _in_several_parts(table[["seed", "length", "return"]], part_of) & (table["seed"] != NO_SEED)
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
