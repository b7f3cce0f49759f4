"""The table with a row for each episode, which each shard has and which the index has for the whole dataset."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

import h5py
import numpy as np

from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.digests import dataset_digest
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.storage import hdf5

# These are the values of the field `success`. UNKNOWN means that nobody looked for a report.
SUCCEEDED, FAILED, UNREPORTED, UNKNOWN = 1, 0, -1, -2
# A seed is stored as a signed integer, so one from 2**63 on wraps around. This value stands for an unknown seed.
NO_SEED = -1

EPISODE = np.dtype(
    [
        ("source", "<i4"),  # In memory this is a position among the sorted source names. Files have the name.
        ("id", "<i8"),
        ("seed", "<i8"),
        ("length", "<i8"),
        ("step_offset", "<i8"),
        ("obs_offset", "<i8"),
        ("return", "<f8"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("success", "i1"),
        ("lacks_final_observation", "?"),  # If true, the last row of each column of T+1 rows only fills the place.
        ("digest", "S64"),
        ("shard", "<i4"),  # This is a position in a list of shards.
        ("row", "<i4"),  # This is the episode's position in its shard.
    ]
)
INDEX_FIELDS = EPISODE.names or ()
SHARD_FIELDS = tuple(field for field in INDEX_FIELDS if field not in ("shard", "row"))
# A file leaves out such a field if all its episodes have this value.
_DEFAULTS = {"success": UNKNOWN, "lacks_final_observation": False}

_DIGEST_BLOCK_ROWS = 2**14


def first_rows(column: Column, episodes: np.ndarray | np.void) -> np.ndarray:
    """Where these episodes begin in a column of their shards."""
    if column.image_chunk:
        return episodes["obs_offset"]
    if column.extra_row:  # Each earlier episode of the shard has one row more than it has steps.
        return episodes["step_offset"] + episodes["row"]
    return episodes["step_offset"]


def is_open_ended(episodes: np.ndarray | np.void) -> np.ndarray:
    """Whether these episodes neither terminated nor have a final observation to bootstrap from."""
    return episodes["lacks_final_observation"] & ~episodes["terminated"]


def seed_of(episode: np.void) -> int | None:
    seed = int(episode["seed"])
    return None if seed == NO_SEED else seed % 2**64


def without_duplicates(table: np.ndarray) -> np.ndarray:
    """Sorts by source and id. Of two copies of an episode, the one in the shard with the lower name stays."""
    table = table[np.lexsort((table["shard"], table["id"], table["source"]))]
    is_first_copy = np.ones(len(table), bool)
    is_first_copy[1:] = (table["id"][1:] != table["id"][:-1]) | (table["source"][1:] != table["source"][:-1])
    return table if is_first_copy.all() else table[is_first_copy]


def within_budgets(table: np.ndarray, budgets: Sequence[Budget]) -> tuple[np.ndarray, bool]:
    """The rows that count, and whether every source has met its budget. The table is sorted, without duplicates."""
    counts = np.zeros(len(table), bool)
    complete = True
    for source, budget in enumerate(budgets):
        start, stop = np.searchsorted(table["source"], [source, source + 1])
        ids, lengths = table["id"][start:stop], table["length"][start:stop]
        counts[start : start + budget.episodes_within(ids, lengths)] = True
        complete = complete and budget.is_met(ids, lengths)
    return (table if counts.all() else table[counts]), complete


def digest_of(table: np.ndarray, source_names: Sequence[str]) -> str:
    def episodes() -> Iterator[tuple[str, int, bytes]]:
        # Converting a million rows to Python objects at once would take much memory.
        for start in range(0, len(table), _DIGEST_BLOCK_ROWS):
            block = table[["source", "id", "digest"]][start : start + _DIGEST_BLOCK_ROWS]
            for source, episode_id, digest in block.tolist():
                yield source_names[source], episode_id, digest

    return dataset_digest(episodes())


def write_table(file: h5py.File, table: np.ndarray, source_names: Sequence[str], fields: Sequence[str]) -> None:
    for field in fields:
        if field in _DEFAULTS and (table[field] == _DEFAULTS[field]).all():
            continue
        values = _encoded(source_names)[table[field]] if field == "source" else table[field]
        hdf5.write_array(file, f"episodes/{field}", values, "gzip")


def read_table(file: h5py.File, stream: BinaryIO, source_names: Sequence[str], fields: Sequence[str]) -> np.ndarray:
    known_names = _encoded(source_names)
    stored_names = hdf5.read_array(file, stream, "episodes/source")
    table = np.zeros(len(stored_names), EPISODE)
    table["source"] = np.searchsorted(known_names, stored_names).clip(max=len(known_names) - 1)
    if (known_names[table["source"]] != stored_names).any():
        raise ValueError("it has episodes of a source that its recipe lacks")
    for field in fields:
        if field == "source":
            continue
        if field in _DEFAULTS and field not in file["episodes"]:
            table[field] = _DEFAULTS[field]
            continue
        values = hdf5.read_array(file, stream, f"episodes/{field}")
        if values.shape != table.shape or values.dtype != EPISODE[field]:
            raise ValueError(f"episodes/{field} has the wrong shape or dtype")
        table[field] = values
    if (table["length"] < 1).any() or (table["id"] < 0).any():
        raise ValueError("it has an empty episode or a negative id")
    return table


def _encoded(names: Sequence[str]) -> np.ndarray:
    return np.array([name.encode() for name in names], "S")
