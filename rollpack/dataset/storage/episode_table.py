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
        ("return", "<f8"),  # It is NaN in a dataset that has no rewards.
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
    is_first = is_first_copy(table)
    return table if is_first.all() else table[is_first]


def is_first_copy(table: np.ndarray) -> np.ndarray:
    """Whether each row of a sorted table has another source or id than the row before it."""
    is_first = np.ones(len(table), bool)
    is_first[1:] = (table["id"][1:] != table["id"][:-1]) | (table["source"][1:] != table["source"][:-1])
    return is_first


def rows_of_source(table: np.ndarray, source: int) -> slice:
    """Where one source lies in a sorted table."""
    return slice(*np.searchsorted(table["source"], [source, source + 1]).tolist())


def places_of(ids: np.ndarray, rejected_ids: np.ndarray) -> np.ndarray:
    """Numbers one source's episodes as if its rejects had never been. Without a gap, that gives 0, 1, 2 and so on."""
    return ids - rejected_ids.searchsorted(ids)


def within_budgets(
    table: np.ndarray, rejects: np.ndarray, budgets: Sequence[Budget]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The episodes and the rejects that count, and whether every source has met its budget.

    Both tables are sorted, without duplicates.
    """
    counts, reject_counts = np.zeros(len(table), bool), np.ones(len(rejects), bool)
    complete = True
    for source, budget in enumerate(budgets):
        own, own_rejects = rows_of_source(table, source), rows_of_source(rejects, source)
        ids, lengths, rejected_ids = table["id"][own], table["length"][own], rejects["id"][own_rejects]
        places = places_of(ids, rejected_ids)
        count = budget.episodes_within(places, lengths)
        counts[own][:count] = True
        if budget.is_met(places, lengths):
            reject_counts[own_rejects] = rejected_ids < ids[count - 1]
        else:
            complete = False
    return (table if counts.all() else table[counts]), rejects[reject_counts], complete


def digest_of(table: np.ndarray, source_names: Sequence[str]) -> str:
    def episodes() -> Iterator[tuple[str, int, bytes]]:
        # Converting a million rows to Python objects at once would take much memory.
        for start in range(0, len(table), _DIGEST_BLOCK_ROWS):
            block = table[["source", "id", "digest"]][start : start + _DIGEST_BLOCK_ROWS]
            for source, episode_id, digest in block.tolist():
                yield source_names[source], episode_id, digest

    return dataset_digest(episodes())


def write_table(
    file: h5py.File, table: np.ndarray, source_names: Sequence[str], fields: Sequence[str], group: str = "episodes"
) -> None:
    for field in fields:
        if field in _DEFAULTS and (table[field] == _DEFAULTS[field]).all():
            continue
        values = _encoded(source_names)[table[field]] if field == "source" else table[field]
        hdf5.write_array(file, f"{group}/{field}", values, "gzip")


def read_table(
    file: h5py.File,
    stream: BinaryIO,
    source_names: Sequence[str],
    fields: Sequence[str],
    group: str = "episodes",
    dtype: np.dtype = EPISODE,
) -> np.ndarray:
    known_names = _encoded(source_names)
    stored_names = hdf5.read_array(file, stream, f"{group}/source")
    table = np.zeros(len(stored_names), dtype)
    table["source"] = np.searchsorted(known_names, stored_names).clip(max=len(known_names) - 1)
    if (known_names[table["source"]] != stored_names).any():
        raise ValueError("it has episodes of a source that its recipe lacks")
    for field in fields:
        if field == "source":
            continue
        if field in _DEFAULTS and field not in file[group]:
            table[field] = _DEFAULTS[field]
            continue
        values = hdf5.read_array(file, stream, f"{group}/{field}")
        if values.shape != table.shape or values.dtype != dtype[field]:
            raise ValueError(f"{group}/{field} has the wrong shape or dtype")
        table[field] = values
    if (table["length"] < 1).any() or (table["id"] < 0).any():
        raise ValueError("it has an empty episode or a negative id")
    return table


def _encoded(names: Sequence[str]) -> np.ndarray:
    return np.array([name.encode() for name in names], "S")
