"""Two pieces of arithmetic on counts."""

from typing import Any

import numpy as np


def divide_rounding_up(dividend: Any, divisor: int) -> Any:
    """Divides an integer, or an array of integers, and rounds up."""
    return (dividend + divisor - 1) // divisor


def evenly_spaced(items: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` of the items, spread from the first to the last."""
    positions = np.linspace(0, len(items) - 1, min(most, len(items)))
    return items[positions.round().astype(int)]
