"""The three ways in which Atari screens become 84 by 84 frames."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from rollpack.envs.resizing import Resize

FRAME_SIZE = 84
_USUAL_SCREEN_HEIGHT = 210
_BANDS = 42


def _resize(resize: Resize, image: np.ndarray, height: int) -> np.ndarray:
    return resize(image, height, FRAME_SIZE)


def _resize_then_gray(resize: Resize, image: np.ndarray, height: int) -> np.ndarray:
    return cv2.cvtColor(resize(image, height, FRAME_SIZE), cv2.COLOR_RGB2GRAY)


def _gray_then_resize(resize: Resize, image: np.ndarray, height: int) -> np.ndarray:
    return resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), height, FRAME_SIZE)


@dataclass(frozen=True)
class Pipeline:
    """How one library preprocesses Atari. docs/steps.md compares the three."""

    pools_in_colour: bool  # If false, the maximum of the last two screens is taken in the palette's grays.
    shrink: Callable[[Resize, np.ndarray, int], np.ndarray]
    stack_padding: str
    fires_for_one_frame: bool  # If false, a game starts with a whole step of FIRE and then a step of another action.


PIPELINES = {
    "envpool": Pipeline(pools_in_colour=False, shrink=_resize, stack_padding="repeat", fires_for_one_frame=True),
    "sample-factory": Pipeline(
        pools_in_colour=True, shrink=_resize_then_gray, stack_padding="repeat", fires_for_one_frame=False
    ),
    "sb3": Pipeline(pools_in_colour=True, shrink=_gray_then_resize, stack_padding="zeros", fires_for_one_frame=False),
}


class FrameMaker:
    """Shrinks one lane's screens, redoing only what has changed.

    An area resize from 210 rows to 84 maps each band of 5 rows to 2 rows, whatever the other bands hold. Most
    bands of an Atari screen are as they were a step before.
    """

    def __init__(self, pipeline: Pipeline, screen_shape: tuple[int, ...], resize: Resize) -> None:
        self._shrink = functools.partial(pipeline.shrink, resize)
        self._band_count = _BANDS if screen_shape[0] == _USUAL_SCREEN_HEIGHT else 1
        self._row_shape = screen_shape[1:]
        self._pooled = np.zeros(screen_shape, np.uint8)
        self._previous = np.zeros(screen_shape, np.uint8)
        self._frame = np.zeros((FRAME_SIZE, FRAME_SIZE), np.uint8)

    def update(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The frame for the pixel-wise maximum of two screens. It is valid until the next call."""
        self._pooled, self._previous = self._previous, self._pooled
        bands = np.maximum(first, second, out=self._pooled).reshape(self._band_count, -1)
        previous_bands = self._previous.reshape(self._band_count, -1)
        # Comparing eight bytes at a time is faster.
        changed = (bands.view(np.uint64) != previous_bands.view(np.uint64)).any(axis=1).nonzero()[0]
        if len(changed):
            height = len(changed) * FRAME_SIZE // self._band_count
            shrunk = self._shrink(bands[changed].reshape(-1, *self._row_shape), height)
            self._frame.reshape(self._band_count, -1)[changed] = shrunk.reshape(len(changed), -1)
        return self._frame
