"""Reads what `env.vary` drew for each episode, and picks episodes by it."""

import os
from numbers import Real
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.variation import plain_value, without_folders
from rollpack.errors import abridged, require


def draws_of(reader: ColumnReader, path: str, rows: np.ndarray) -> np.ndarray:
    """One row of a column for each of these episodes. All rows of an episode are the same."""
    return reader.gather(path, rows, np.zeros_like(rows))


def matching(name: str, draws: np.ndarray, wanted: Any) -> np.ndarray:
    """A mask of the draws that `wanted` asks for, as `Dataset.filter` describes it."""
    wanted = trees.fold(wanted, lambda _keys, leaf: _plain(leaf), on_sequence=list, branches=(dict, list, tuple))
    if draws.ndim > 1 or draws.dtype.kind == "U":
        return _among(name, draws, without_folders(wanted))
    limits = wanted if isinstance(wanted, list) else [wanted, wanted]
    require(
        len(limits) == 2 and all(isinstance(limit, Real) for limit in limits) and limits[0] <= limits[1],
        f"{name} is a number, so it takes one value, or a pair with the lower limit first, not {wanted!r:.80}",
    )
    return (draws >= limits[0]) & (draws <= limits[1])


def _among(name: str, draws: np.ndarray, wanted: Any) -> np.ndarray:
    """A mask of the draws that equal one value, or any of several. It refuses a value that was never drawn."""
    distinct, positions = np.unique(draws, axis=0, return_inverse=True)
    drawn = [plain_value(row) for row in distinct]
    # A value may itself be a list.
    values = wanted if isinstance(wanted, list) and wanted not in drawn else [wanted]
    for value in values:
        listed = abridged([f"{each!r:.80}" for each in drawn], 8)
        require(value in drawn, f"No episode has {name} = {value!r:.80}. They have {listed}")
    return np.array([each in values for each in drawn], bool)[positions.ravel()]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
