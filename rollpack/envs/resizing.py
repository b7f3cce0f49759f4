"""Resizes an image by area, so that each new pixel is the mean of the part of the image that it covers."""

import functools
import math

import numpy as np

# An overlap smaller than this is taken to be an error of rounding.
_SMALLEST_OVERLAP = 1e-3


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Gives what OpenCV's INTER_AREA gives on x86. `image` holds bytes, and may have further axes after its width.

    OpenCV's builds for ARM fuse products with sums, which rounds some pixels the other way. So the steps are taken
    here, one at a time.
    """
    old_height, old_width = image.shape[:2]
    if height > old_height or width > old_width or (old_height % height == 0 and old_width % width == 0):
        import cv2

        # For these sizes OpenCV sums whole numbers, so it has nothing to fuse.
        return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    return resize_in_floats(image, height, width)


def resize_in_floats(image: np.ndarray, height: int, width: int) -> np.ndarray:
    # Whole rows are faster to gather than columns, so the image is turned while its width changes.
    narrowed = _with_rows(_turned(image), width)
    return np.rint(_with_rows(_turned(narrowed), height)).astype(np.uint8)


def _turned(image: np.ndarray) -> np.ndarray:
    """Swaps the first two axes. NumPy is much quicker at that if each pixel is a single item."""
    height, width, *further_axes = image.shape
    pixels = np.ascontiguousarray(image).reshape(height, width, -1)
    items = pixels.view(f"V{pixels[0, 0].nbytes}").reshape(height, width)
    return items.T.copy().view(image.dtype).reshape(width, height, *further_axes)


def _with_rows(image: np.ndarray, count: int) -> np.ndarray:
    old_rows = image.reshape(len(image), -1)
    new_rows = np.zeros((count, old_rows.shape[1]), np.float32)
    for positions, weights in _overlaps(len(image), count):
        rows = old_rows.take(positions, axis=0).astype(np.float32, copy=False)
        rows *= weights
        new_rows += rows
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
