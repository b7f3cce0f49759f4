"""The three ways in which Atari screens become 84 by 84 frames."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from rollpack.envs.resizing import resize

FRAME_SIZE = 84


def _gray(image: np.ndarray) -> np.ndarray:
    """The colours are the last axis, of any number."""
    return cv2.cvtColor(image.reshape(len(image), -1, 3), cv2.COLOR_RGB2GRAY).reshape(image.shape[:-1])


def _resize_then_gray(image: np.ndarray, height: int, width: int) -> np.ndarray:
    return _gray(resize(image, height, width))


def _gray_then_resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    return resize(_gray(image), height, width)


@dataclass(frozen=True)
class Pipeline:
    """How one library preprocesses Atari. docs/steps.md compares the three."""

    pools_in_colour: bool  # If false, the maximum of the last two screens is taken in the palette's grays.
    shrink: Callable[[np.ndarray, int, int], np.ndarray]
    stack_padding: str
    fires_for_one_frame: bool  # If false, a game starts with a whole step of FIRE and then a step of another action.


PIPELINES = {
    "envpool": Pipeline(pools_in_colour=False, shrink=resize, stack_padding="repeat", fires_for_one_frame=True),
    "sample-factory": Pipeline(
        pools_in_colour=True, shrink=_resize_then_gray, stack_padding="repeat", fires_for_one_frame=False
    ),
    "sb3": Pipeline(pools_in_colour=True, shrink=_gray_then_resize, stack_padding="zeros", fires_for_one_frame=False),
}
