"""The order of a shuffled pass. Any part of it can be had at once, in little memory, however long the pass is."""

import functools
import math

import numpy as np

# Up to this many items are shuffled outright. For more, a few rounds of `_mixed` are enough to leave no pattern.
_MOST_ITEMS_TO_SORT = 2**16
_ROUNDS = 8
# A sampler's other random numbers have the streams 0 and 1.
_STREAM = 2


def shuffled_items(places: np.ndarray, count: int, seed: int, pass_number: int) -> np.ndarray:
    """The items at these places of a pass. Both places and items are numbered from 0 to `count` - 1."""
    if count <= _MOST_ITEMS_TO_SORT:
        return _whole_order(count, seed, pass_number)[places]
    keys = _raw_numbers(_ROUNDS, seed, pass_number)
    side = math.isqrt(count - 1) + 1
    items = _mixed(places, side, keys)
    # The square has a few cells too many. Mixing those again until they fit still gives each item one place.
    while (too_large := items >= count).any():
        items[too_large] = _mixed(items[too_large], side, keys)
    return items


@functools.lru_cache(maxsize=8)
def _whole_order(count: int, seed: int, pass_number: int) -> np.ndarray:
    return np.argsort(_raw_numbers(count, seed, pass_number), kind="stable")


def _raw_numbers(count: int, seed: int, pass_number: int) -> np.ndarray:
    """PCG64's raw output, which NumPy promises never to change."""
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=[_STREAM, pass_number])).random_raw(count)


def _mixed(cells: np.ndarray, side: int, keys: np.ndarray) -> np.ndarray:
    """Permutes the cells of a square, as a Feistel network does.

    Each round rotates every row by a random amount and transposes the square. Neither can bring two cells together.
    """
    width = np.uint64(side)
    rows, columns = np.divmod(cells.astype(np.uint64), width)
    for key in keys:
        rows, columns = (columns + _hashed(rows + key)) % width, rows
    return (rows * width + columns).astype(np.int64)


def _hashed(numbers: np.ndarray) -> np.ndarray:
    """32 bits that look random, for each number. The odd factors are those of SplitMix64."""
    numbers = numbers * np.uint64(0xBF58476D1CE4E5B9)
    numbers ^= numbers >> np.uint64(32)
    return numbers * np.uint64(0x94D049BB133111EB) >> np.uint64(32)
