"""The three ways in which Atari screens become 84 by 84 frames."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from rollpack.envs.resizing import Resize

FRAME_SIZE = 84


def _resize(resize: Resize, image: np.ndarray, height: int, width: int) -> np.ndarray:
    return resize(image, height, width)


def _resize_then_gray(resize: Resize, image: np.ndarray, height: int, width: int) -> np.ndarray:
    return cv2.cvtColor(resize(image, height, width), cv2.COLOR_RGB2GRAY)


def _gray_then_resize(resize: Resize, image: np.ndarray, height: int, width: int) -> np.ndarray:
    return resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), height, width)


@dataclass(frozen=True)
class Pipeline:
    """How one library preprocesses Atari. docs/steps.md compares the three."""

    pools_in_colour: bool  # If false, the maximum of the last two screens is taken in the palette's grays.
    shrink: Callable[[Resize, np.ndarray, int, int], np.ndarray]
    stack_padding: str
    fires_for_one_frame: bool  # If false, a game starts with a whole step of FIRE and then a step of another action.


PIPELINES = {
    "envpool": Pipeline(pools_in_colour=False, shrink=_resize, stack_padding="repeat", fires_for_one_frame=True),
    "sample-factory": Pipeline(
        pools_in_colour=True, shrink=_resize_then_gray, stack_padding="repeat", fires_for_one_frame=False
    ),
    "sb3": Pipeline(pools_in_colour=True, shrink=_gray_then_resize, stack_padding="zeros", fires_for_one_frame=False),
}
