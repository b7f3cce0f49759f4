"""The statistics that LeRobot keeps of each feature, for each episode and for a whole dataset, in bounded memory."""

import math
from typing import TypeAlias

import numpy as np
from PIL import Image

from rollpack.common.counting import divide_rounding_up

# The keys are min, max, mean, std, count and those of the quantiles.
Statistics: TypeAlias = dict[str, np.ndarray]

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SHARES = np.array(list(_QUANTILES.values()))
# An episode with more values of one feature has its quantiles taken from evenly spaced frames.
_MOST_SORTED_VALUES = 2**20
# As LeRobot does, a large picture is thinned to about this many pixels a side.
_COUNTED_SIDE = 150
_LEVELS = 256


class EpisodeValues:
    """Takes one feature of an episode, a block of frames at a time. Each place on the last axis has its statistics."""

    def __init__(self, length: int, shape: tuple[int, ...]) -> None:
        self._every = divide_rounding_up(length * math.prod(shape), _MOST_SORTED_VALUES)
        self._width = shape[-1]
        self._frames = 0
        self._moments: Statistics | None = None
        self._samples: list[np.ndarray] = []

    def add(self, block: np.ndarray) -> None:
        values = block.astype(np.float64)
        values[~np.isfinite(values)] = 0  # An info key is NaN where it is absent, and JSON has no such number.
        first_sampled = -self._frames % self._every
        self._samples.append(values[first_sampled :: self._every].reshape(-1, self._width).copy())
        self._frames += len(block)
        rows = values.reshape(-1, self._width)
        moments = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
        self._moments = combined(self._moments, moments | {"count": np.array([len(block)])})

    def statistics(self) -> Statistics:
        assert self._moments is not None
        ordered = np.sort(np.concatenate(self._samples), axis=0)
        ranks = np.ceil(_SHARES * len(ordered)).astype(int) - 1
        return self._moments | dict(zip(_QUANTILES, ordered[ranks], strict=True))


def no_levels() -> np.ndarray:
    """The start of a sum of `count_levels`."""
    return np.zeros((3, _LEVELS), np.int64)


def count_levels(picture: np.ndarray) -> np.ndarray:
    """How many pixels of an RGB picture have each level, with a row for each colour."""
    every = max(1, max(picture.shape[:2]) // _COUNTED_SIDE)
    return np.array(Image.fromarray(picture[::every, ::every]).histogram()).reshape(-1, _LEVELS)


def of_levels(counts: np.ndarray, frames: int) -> Statistics:
    """The statistics of pictures on a scale from 0 to 1, given the sum of their `count_levels`."""
    levels = np.arange(_LEVELS) / (_LEVELS - 1)
    running, pixels = counts.cumsum(axis=1), counts[0].sum()
    mean = (counts * levels).sum(axis=1) / pixels
    found = {
        "min": levels[(running > 0).argmax(axis=1)],
        "max": levels[(running == pixels).argmax(axis=1)],
        "mean": mean,
        "std": np.sqrt((counts * (levels - mean[:, None]) ** 2).sum(axis=1) / pixels),
        **{name: levels[(running >= share * pixels).argmax(axis=1)] for name, share in _QUANTILES.items()},
    }
    return {name: values.reshape(-1, 1, 1) for name, values in found.items()} | {"count": np.array([frames])}


def combined(earlier: Statistics | None, later: Statistics) -> Statistics:
    """The statistics of two parts together. LeRobot takes the outermost of the parts' quantiles, and so does this."""
    if earlier is None:
        return later
    count = earlier["count"] + later["count"]
    weight = later["count"][0] / count[0]
    shift = later["mean"] - earlier["mean"]
    variance = (1 - weight) * earlier["std"] ** 2 + weight * later["std"] ** 2 + weight * (1 - weight) * shift**2
    both = {
        "min": np.minimum(earlier["min"], later["min"]),
        "max": np.maximum(earlier["max"], later["max"]),
        "mean": earlier["mean"] + weight * shift,
        "std": np.sqrt(variance),
        "count": count,
    }
    for name, share in _QUANTILES.items():
        if name in later:
            both[name] = (np.minimum if share <= 0.5 else np.maximum)(earlier[name], later[name])
    return both
