"""Statistics of a column, in bounded memory."""

import math
from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.numbering import Numbering

_BLOCK_NUMBERS = 2**21


class Statistics(NamedTuple):
    """The named tuple that `Dataset.observation_statistics` returns.

    Each field is a float64 array of one observation's shape, or several that are nested as the observations are. Text
    has None in the place of an array.

    Attributes:
        mean: The mean of each entry.
        std: Its standard deviation.
        min: Its least value.
        max: Its greatest value.
    """

    mean: Any
    std: Any
    min: Any
    max: Any


def column_statistics(reader: ColumnReader, path: str, rows: np.ndarray) -> Statistics:
    """Over the steps of these episodes. A final observation, at which no action was taken, is left out."""
    if reader.layout.columns[path].is_text:
        return Statistics(None, None, None, None)
    block_rows = max(1, _BLOCK_NUMBERS // math.prod(reader.layout.columns[path].stacked_shape))
    count = 0
    mean, squared_deviations = np.zeros(()), np.zeros(())
    low, high = np.array(np.inf), np.array(-np.inf)
    for episodes, steps in Numbering(reader.lengths[rows]).blocks(block_rows):
        values = reader.gather(path, rows[episodes], steps).astype(np.float64)
        # This is Chan's rule for merging the sums of squared deviations of two sets.
        shift = values.mean(axis=0) - mean
        total = count + len(values)
        squared_deviations = squared_deviations + values.var(axis=0) * len(values)
        squared_deviations = squared_deviations + shift**2 * count * len(values) / total
        mean = mean + shift * len(values) / total
        count = total
        low = np.minimum(low, values.min(axis=0))
        high = np.maximum(high, values.max(axis=0))
    return Statistics(mean, np.sqrt(squared_deviations / count), low, high)
