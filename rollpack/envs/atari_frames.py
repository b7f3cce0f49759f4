"""The three ways in which Atari screens become 84 by 84 frames."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

FRAME_SIZE = 84


def _resize(image: np.ndarray, height: int) -> np.ndarray:
    return cv2.resize(image, (FRAME_SIZE, height), interpolation=cv2.INTER_AREA)


def _gray(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


@dataclass(frozen=True)
class Pipeline:
    colour: bool  # whether the last two screens are pooled in RGB, or in the palette's grays
    shrink: Callable[[np.ndarray, int], np.ndarray]
    stack_padding: str
    fire_frame: bool  # a game starts with one frame of FIRE, rather than a step of FIRE and a step of action 2


PIPELINES = {
    "envpool": Pipeline(False, _resize, "repeat", fire_frame=True),
    "sample-factory": Pipeline(True, lambda image, height: _gray(_resize(image, height)), "repeat", fire_frame=False),
    "sb3": Pipeline(True, lambda image, height: _resize(_gray(image), height), "zeros", fire_frame=False),
}


class FrameMaker:
    """Shrinks one lane's screens, redoing only what has changed.

    An area resize from 210 rows to 84 maps each band of 5 rows to 2 rows, whatever the other bands hold. Most
    bands of an Atari screen are as they were a step before.
    """

    def __init__(self, pipeline: Pipeline, screen_shape: tuple[int, ...]) -> None:
        self._shrink = pipeline.shrink
        self._bands = 42 if screen_shape[0] == 210 else 1
        self._row_shape = screen_shape[1:]
        self._pooled, self._previous = np.zeros((2, *screen_shape), np.uint8)
        self._frame = np.zeros((FRAME_SIZE, FRAME_SIZE), np.uint8)

    def update(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The frame for the brighter of two screens. It is valid until the next call."""
        self._pooled, self._previous = self._previous, self._pooled
        bands = np.maximum(first, second, out=self._pooled).reshape(self._bands, -1)
        differs = bands.view(np.uint64) != self._previous.reshape(self._bands, -1).view(np.uint64)
        changed = differs.any(axis=1).nonzero()[0]
        if count := len(changed):
            small = self._shrink(bands[changed].reshape(-1, *self._row_shape), count * FRAME_SIZE // self._bands)
            self._frame.reshape(self._bands, -1)[changed] = small.reshape(count, -1)
        return self._frame
