"""The table of episodes that shards and the index hold, and the rule for which episodes count."""

from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import h5py
import numpy as np

from rollpack.dataset import hdf5
from rollpack.dataset.digests import dataset_digest

# In memory, `source` is a position among the sorted source names, and `shard` one in a list of shards.
EPISODE = np.dtype(
    [
        ("source", "<i4"),
        ("id", "<i8"),
        ("seed", "<i8"),
        ("length", "<i8"),
        ("step_offset", "<i8"),
        ("obs_offset", "<i8"),
        ("return", "<f8"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("digest", "S64"),
        ("shard", "<i4"),
        ("row", "<i4"),  # position in its shard
    ]
)
INDEX_FIELDS = EPISODE.names or ()
SHARD_FIELDS = INDEX_FIELDS[:-2]


class Budget(NamedTuple):
    """Where both limits are set, the first that is reached wins."""

    episodes: int | None = None
    steps: int | None = None

    def cut(self, ids: np.ndarray, lengths: np.ndarray) -> tuple[int, bool]:
        """How many of these distinct, ascending ids count, and whether they are all that the budget asks for."""
        count = len(ids) if self.episodes is None else int(np.searchsorted(ids, self.episodes))
        reached = count == self.episodes
        if self.steps is not None:
            needed = int(np.searchsorted(np.cumsum(lengths[:count]), self.steps)) + 1
            if needed <= count:
                count, reached = needed, True
        return count, bool(reached and ids[count - 1] == count - 1)


def distinct(table: np.ndarray) -> np.ndarray:
    """Sorted by source and id. Of two copies of an id, that in the shard with the lower name stays."""
    table = table[np.lexsort((table["shard"], table["id"], table["source"]))]
    first = np.ones(len(table), bool)
    first[1:] = (table["id"][1:] != table["id"][:-1]) | (table["source"][1:] != table["source"][:-1])
    return table if first.all() else table[first]


def select(table: np.ndarray, budgets: Sequence[Budget]) -> tuple[np.ndarray, bool]:
    """The rows of a distinct table that count, and whether every source has met its budget."""
    keep = np.zeros(len(table), bool)
    edges = np.searchsorted(table["source"], np.arange(len(budgets) + 1))
    complete = True
    for budget, start, stop in zip(budgets, edges, edges[1:], strict=False):
        count, met = budget.cut(table["id"][start:stop], table["length"][start:stop])
        keep[start : start + count] = True
        complete &= met
    return table if keep.all() else table[keep], complete


def digest_of(table: np.ndarray, sources: Sequence[str]) -> str:
    def episodes() -> Iterator[tuple[str, int, bytes]]:
        for start in range(0, len(table), 2**14):
            for source, episode_id, digest in table[["source", "id", "digest"]][start : start + 2**14].tolist():
                yield sources[source], episode_id, digest

    return dataset_digest(episodes())


def write_table(file: h5py.File, table: np.ndarray, sources: Sequence[str], fields: Sequence[str]) -> None:
    for field in fields:
        values = np.array(sources, "S")[table[field]] if field == "source" else table[field]
        hdf5.write_array(file, f"episodes/{field}", values, "gzip")


def read_table(file: h5py.File, stream: BinaryIO, sources: Sequence[str], fields: Sequence[str]) -> np.ndarray:
    names, stored = np.array(sources, "S"), hdf5.read_array(file, stream, "episodes/source")
    table = np.zeros(len(stored), EPISODE)
    table["source"] = np.searchsorted(names, stored).clip(max=len(names) - 1)
    if (names[table["source"]] != stored).any():
        raise ValueError("it has episodes of a source that its recipe lacks")
    for field in fields[1:]:
        values = hdf5.read_array(file, stream, f"episodes/{field}")
        if values.shape != table.shape or values.dtype != EPISODE[field]:
            raise ValueError(f"episodes/{field} has the wrong shape or dtype")
        table[field] = values
    if (table["length"] < 1).any() or (table["id"] < 0).any():
        raise ValueError("it has an empty episode or a negative id")
    return table
