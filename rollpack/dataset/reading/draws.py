"""Reads what `env.vary` drew for each episode, and picks episodes by it."""

from numbers import Real
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.variation import plain_value
from rollpack.errors import require


def draws_of(reader: ColumnReader, path: str, rows: np.ndarray) -> np.ndarray:
    """One row of a column for each of these episodes. All rows of an episode are the same."""
    return reader.gather(path, rows, np.zeros_like(rows))


def matching(name: str, draws: np.ndarray, wanted: Any) -> np.ndarray:
    """A mask of the draws that equal `wanted`. If each is one number, `wanted` may also be a pair of limits."""
    wanted = trees.fold(wanted, lambda _keys, leaf: _plain(leaf), on_sequence=list, branches=(dict, list, tuple))
    if draws.ndim > 1 or draws.dtype.kind == "U":
        return np.array([plain_value(row) == wanted for row in draws], bool)
    limits = wanted if isinstance(wanted, list) else [wanted, wanted]
    require(
        len(limits) == 2 and all(isinstance(limit, Real) for limit in limits) and limits[0] <= limits[1],
        f"{name} is a number, so it takes one value, or a pair with the lower limit first, not {wanted!r:.80}",
    )
    return (draws >= limits[0]) & (draws <= limits[1])


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
