"""The records for columns that are kept whole, in memory or in a cache."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class HeldColumn(NamedTuple):
    values: np.ndarray
    starts: np.ndarray  # Each episode of the table begins at this row of `values`.

    def take(self, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """A copy of the values at these timesteps of these episodes."""
        return self.values.take(self.starts[rows] + steps, axis=0)


class DerivedColumn(NamedTuple):
    """A column that is not stored, but computed from others."""

    name: str
    options: str  # This must spell out every option that the values depend on, since they are cached under it.
    dtype: np.dtype
    compute: Callable[[int], np.ndarray]  # It takes an episode's row in the table, and gives a value for each step.

    @property
    def formula(self) -> str:
        return f"{self.name}({self.options})"
