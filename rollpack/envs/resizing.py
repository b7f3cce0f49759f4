"""Two ways to resize an image by area, in which each new pixel is the mean of the part of the image that it covers."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

# It takes an image of bytes, a height and a width.
Resize: TypeAlias = Callable[[np.ndarray, int, int], np.ndarray]

# An overlap smaller than this is taken to be an error of rounding.
_SMALLEST_OVERLAP = 1e-3


def resize_with_opencv(image: np.ndarray, height: int, width: int) -> np.ndarray:
    import cv2

    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def resize_portably(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """OpenCV's builds for ARM fuse products with sums, which rounds some pixels the other way.

    This takes the steps of its builds for x86 one at a time. So it gives their Atari frames, on any processor.
    """
    # Whole rows are faster to gather than columns, so the image is turned while its width changes.
    narrowed = _with_rows(np.ascontiguousarray(image.swapaxes(0, 1)), width)
    return np.rint(_with_rows(np.ascontiguousarray(narrowed.swapaxes(0, 1)), height)).astype(np.uint8)


def _with_rows(image: np.ndarray, count: int) -> np.ndarray:
    old_rows = image.reshape(len(image), -1)
    new_rows = np.zeros((count, old_rows.shape[1]), np.float32)
    for positions, weights in _overlaps(len(image), count):
        new_rows += old_rows.take(positions, axis=0) * weights
    return new_rows.reshape(count, *image.shape[1:])


@functools.cache
def _overlaps(old_count: int, new_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The first old row that each new row covers, with its weight there. Then the same for the second, and so on."""
    scale = old_count / new_count
    starts = np.arange(new_count) * scale
    ends = np.minimum(starts + scale, old_count)
    found = []
    for offset in range(math.ceil(scale) + 1):
        positions = np.floor(starts) + offset
        overlaps = np.minimum(positions + 1, ends) - np.maximum(positions, starts)
        weights = np.where(overlaps > _SMALLEST_OVERLAP, overlaps, 0) / (ends - starts)
        if weights.any():
            found.append((positions.astype(np.intp).clip(0, old_count - 1), weights[:, None].astype(np.float32)))
    return found
