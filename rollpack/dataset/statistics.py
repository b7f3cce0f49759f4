"""Statistics of a column, in bounded memory."""

from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset.store import Store

_BLOCK_NUMBERS = 2**21


class Statistics(NamedTuple):
    """Each is float64, and nested as the observations are."""

    mean: Any
    std: Any
    min: Any
    max: Any


def column_statistics(store: Store, path: str, rows: np.ndarray) -> Statistics:
    column, lengths = store.layout.columns[path], store.lengths[rows]
    ends = np.cumsum(lengths)
    block = max(1, _BLOCK_NUMBERS * column.dtype.itemsize // (column.row_bytes * (column.stack or 1)))
    count, mean, squares, low, high = 0, np.zeros(()), np.zeros(()), np.array(np.inf), np.array(-np.inf)
    for start in range(0, int(ends[-1]), block):
        steps = np.arange(start, min(start + block, ends[-1]))
        episodes = np.searchsorted(ends, steps, side="right")
        values = store.gather(path, rows[episodes], steps - (ends - lengths)[episodes]).astype(np.float64)
        # Chan's rule for merging two sets' sums of squared deviations.
        shift, total = values.mean(axis=0) - mean, count + len(values)
        squares = squares + values.var(axis=0) * len(values) + shift**2 * count * len(values) / total
        count, mean = total, mean + shift * len(values) / total
        low, high = np.minimum(low, values.min(axis=0)), np.maximum(high, values.max(axis=0))
    return Statistics(mean, np.sqrt(squares / count), low, high)
