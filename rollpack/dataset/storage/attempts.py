"""The outcomes of episodes that a source with `keep` has tried, and has not stored.

They show that no id is missing between the stored ones, spare a resumed job from trying them again, and give the
policy's true scores.
"""

from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import h5py
import numpy as np

from rollpack.dataset.storage import episode_table

ATTEMPT = np.dtype(
    [
        ("source", "<i4"),  # The first five are as in the table of episodes.
        ("id", "<i8"),
        ("length", "<i8"),
        ("return", "<f8"),
        ("success", "i1"),
        ("passed", "?"),  # If true, it meets the limits, and has yet to be made for storing. If not, it is a reject.
    ]
)
FIELDS = ATTEMPT.names or ()
_GROUP = "attempts"


class Attempts(NamedTuple):
    """All that a source has tried, whether it was kept or not."""

    tried: int
    kept: int
    return_mean: float
    success_rate: float | None

    def __str__(self) -> str:
        success = "" if self.success_rate is None else f", success {self.success_rate:.1%}"
        return (
            f"{self.kept:,} kept of {self.tried:,} tried (over all of those, return {self.return_mean:,.4g}{success})"
        )


def no_attempts() -> np.ndarray:
    return np.zeros(0, ATTEMPT)


def as_passed_attempts(episodes: np.ndarray) -> np.ndarray:
    table = np.ones(len(episodes), ATTEMPT)
    for field in FIELDS[:-1]:
        table[field] = episodes[field]
    return table


def apart_from_stored(table: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """One row for each attempt that is not among these episodes, in order of source and id.

    An episode that does not repeat may have passed once and failed once. It then counts as a reject.
    """
    if not len(table):
        return table
    rows = np.concatenate([as_passed_attempts(episodes), table])
    is_stored = np.arange(len(rows)) < len(episodes)
    order = np.lexsort((rows["passed"], ~is_stored, rows["id"], rows["source"]))
    return rows[order][episode_table.is_first_copy(rows[order]) & ~is_stored[order]]


def write(file: h5py.File, table: np.ndarray, source_names: Sequence[str]) -> None:
    if len(table):
        episode_table.write_table(file, table, source_names, FIELDS, _GROUP)


def read(file: h5py.File, stream: BinaryIO, source_names: Sequence[str]) -> np.ndarray:
    if _GROUP not in file:
        return no_attempts()
    return episode_table.read_table(file, stream, source_names, FIELDS, _GROUP, ATTEMPT)
