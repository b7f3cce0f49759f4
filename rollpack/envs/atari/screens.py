"""Holds the last two screens of each lane, and makes a frame from their pixel-wise maximum."""

from abc import ABC, abstractmethod

import cv2
import numpy as np
from ale_py import ALEInterface

from rollpack.envs.atari import palette
from rollpack.envs.atari.frames import FRAME_SIZE, Pipeline
from rollpack.errors import require

# Every game with screens of this size has the NTSC palette.
_USUAL_SCREEN = (210, 160)
# An area resize maps each block of this size to one of the next size, whatever the other blocks hold.
_SCREEN_BLOCK = (5, 40)
_FRAME_BLOCK = (2, 21)
_BLOCKS_DOWN, _BLOCKS_ACROSS = 42, 4


class Screens(ABC):
    """A game writes into its lane's entry of `pairs`, with `grab`. In any of their forms, zeros are black."""

    pairs: np.ndarray

    def __init__(self, pipeline: Pipeline) -> None:
        self._shrink = pipeline.shrink
        self._grab_colours = ALEInterface.getScreenRGB if pipeline.pools_in_colour else ALEInterface.getScreenGrayscale

    @abstractmethod
    def grab(self, emulator: ALEInterface, screen: np.ndarray) -> None: ...

    @abstractmethod
    def frames(self, lanes: list[int]) -> np.ndarray:
        """A new array, with a frame for each of these lanes."""

    def check(self, emulator: ALEInterface) -> None:
        """Raises InputError if this emulator's screens would come out wrong."""
        return None


def screens_for(size: tuple[int, ...], pipeline: Pipeline, lanes: int) -> Screens:
    if size == _USUAL_SCREEN:
        return ChangingScreens(pipeline, lanes)
    return WholeScreens(size, pipeline, lanes)


class WholeScreens(Screens):
    def __init__(self, size: tuple[int, ...], pipeline: Pipeline, lanes: int) -> None:
        super().__init__(pipeline)
        self.pairs = np.zeros((lanes, 2, *size, 3) if pipeline.pools_in_colour else (lanes, 2, *size), np.uint8)

    def grab(self, emulator: ALEInterface, screen: np.ndarray) -> None:
        self._grab_colours(emulator, screen)

    def frames(self, lanes: list[int]) -> np.ndarray:
        return np.stack([self._shrink(np.maximum(*self.pairs[lane]), FRAME_SIZE, FRAME_SIZE) for lane in lanes])


class ChangingScreens(Screens):
    """It redoes only the blocks that have changed, for all lanes at once. Most of a screen is as it was a step before.

    Its screens hold palette indices, which the emulator gives ten times as fast as grays.
    """

    def __init__(self, pipeline: Pipeline, lanes: int) -> None:
        super().__init__(pipeline)
        self._paint = palette.in_colour if pipeline.pools_in_colour else palette.in_gray
        self.pairs = np.zeros((lanes, 2, *_USUAL_SCREEN), np.uint8)
        shown_pairs = np.zeros_like(self.pairs)  # The frames are made from these.
        self._frames = np.zeros((lanes, FRAME_SIZE, FRAME_SIZE), np.uint8)

        # Screens are compared in words of eight bytes. They are moved in strips, each of which is one row of a block.
        self._words, self._shown_words = (each.reshape(lanes, -1).view(np.uint64) for each in (self.pairs, shown_pairs))
        self._strips, self._shown_strips = (_as_strips(each, _SCREEN_BLOCK) for each in (self.pairs, shown_pairs))
        self._frame_strips = _as_strips(self._frames, _FRAME_BLOCK)

        # The blocks of all lanes are numbered in one series. These tables lead from words to blocks, and on to strips.
        strip_numbers = np.arange(len(self._strips)).reshape(lanes, 2, _BLOCKS_DOWN, -1, _BLOCKS_ACROSS)
        self._strips_of_block = strip_numbers.transpose(1, 0, 2, 4, 3).reshape(2, -1, _SCREEN_BLOCK[0])
        strip_numbers = np.arange(len(self._frame_strips)).reshape(-1, _FRAME_BLOCK[0], _BLOCKS_ACROSS)
        self._frame_strips_of_block = strip_numbers.transpose(0, 2, 1).reshape(-1, _FRAME_BLOCK[0])
        self._block_count = len(self._frame_strips_of_block)
        block_of_strip = np.empty(len(self._strips), np.int32)
        block_of_strip[self._strips_of_block] = np.arange(self._block_count)[:, None]
        self._block_of_word = block_of_strip.repeat(_SCREEN_BLOCK[1] // 8).reshape(lanes, -1)

    def grab(self, emulator: ALEInterface, screen: np.ndarray) -> None:
        emulator.getScreen(screen)

    def check(self, emulator: ALEInterface) -> None:
        is_right = np.array_equal(self._paint(emulator.getScreen()), self._grab_colours(emulator))
        require(is_right, "This release of ale-py has other colours than rollpack knows. Install an earlier one")

    def frames(self, lanes: list[int]) -> np.ndarray:
        span = slice(min(lanes), max(lanes) + 1)
        changed_words = (self._words[span] != self._shown_words[span]).ravel().nonzero()[0]
        if len(changed_words):
            has_changed = np.zeros(self._block_count, bool)
            has_changed.put(self._block_of_word[span].take(changed_words), True)
            self._redo(has_changed.nonzero()[0])
        return self._frames.take(lanes, axis=0)

    def _redo(self, blocks: np.ndarray) -> None:
        """The blocks are resized together, as the layers of one small image."""
        strip_numbers = self._strips_of_block.take(blocks, axis=1)
        strips = self._strips.take(strip_numbers)
        self._shown_strips.put(strip_numbers, strips)
        both = self._paint(strips.view(np.uint8).reshape(2 * len(blocks), -1))
        middle = len(both) // 2
        pooled = np.maximum(both[:middle], both[middle:])
        layers = cv2.transpose(pooled)
        shrunk = self._shrink(layers.reshape(*_SCREEN_BLOCK, *layers.shape[1:]), *_FRAME_BLOCK)
        shrunk = cv2.transpose(shrunk.reshape(-1, len(blocks)))
        self._frame_strips.put(self._frame_strips_of_block.take(blocks, axis=0), _as_strips(shrunk, _FRAME_BLOCK))


def _as_strips(images: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    """A flat view in which each row of a block is one item, so that NumPy moves it with one copy."""
    return images.ravel().view(f"V{block[1]}")
