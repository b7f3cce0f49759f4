"""Turns Atari screens into 84 by 84 frames, in the way of EnvPool, Sample Factory or Stable-Baselines3."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from ale_py import ALEInterface

from rollpack.envs.resizing import resize
from rollpack.errors import require

FRAME_SIZE = 84


# Every game with screens of this size has the NTSC palette.
_USUAL_SCREEN = (210, 160)
# An area resize maps each block of this size to one of the next size, whatever the other blocks hold.
_SCREEN_BLOCK = (5, 40)
_FRAME_BLOCK = (2, 21)
_BLOCKS_DOWN, _BLOCKS_ACROSS = 42, 4


# This is the NTSC palette, with a line for each hue, from dark to light. The emulator has no call that gives it, so it
# was read off its screens. `ChangingScreens.check` holds each game's first screen to it.
_COLOURS = """
    000000 4a4a4a 6f6f6f 8e8e8e aaaaaa c0c0c0 d6d6d6 ececec
    484800 69690f 86861d a2a22a bbbb35 d2d240 e8e84a fcfc54
    7c2c00 904811 a26221 b47a30 c3903d d2a44a dfb755 ecc860
    901c00 a33915 b55328 c66c3a d5824a e39759 f0aa67 fcbc74
    940000 a71a1a b83232 c84848 d65c5c e46f6f f08080 fc9090
    840064 97197a a8308f b846a2 c659b3 d46cc3 e07cd2 ec8ce0
    500084 68199a 7d30ad 9246c0 a459d0 b56ce0 c57cee d48cfc
    140090 331aa3 4e32b5 6848c6 7f5cd5 956fe3 a980f0 bc90fc
    000094 181aa7 2d32b8 4248c8 545cd6 656fe4 7580f0 8490fc
    001c88 183b9d 2d57b0 4272c2 548ad2 65a0e1 75b5ef 84c8fc
    003064 185080 2d6d98 4288b0 54a0c5 65b7d9 75cceb 84e0fc
    004030 18624e 2d8169 429e82 54b899 65d1ae 75e7c2 84fcd4
    004400 1a661a 328432 48a048 5cba5c 6fd26f 80e880 90fc90
    143c00 355f18 527e2d 6e9c42 87b754 9ed065 b4e775 c8fc84
    303800 505916 6d762b 88923e a0ab4f b7c25f ccd86e e0ec7c
    482c00 694d14 866a26 a28638 bb9f47 d2b656 e8cc63 fce070
"""
_GRAY_WEIGHTS = np.array([2989, 5870, 1140])

# The lowest bit of an index has no meaning.
_RGB = np.frombuffer(bytes.fromhex(_COLOURS), np.uint8).reshape(-1, 1, 3).repeat(2, axis=0)
_GRAY = ((_RGB @ _GRAY_WEIGHTS + 5000) // 10_000).astype(np.uint8)


def _gray(image: np.ndarray) -> np.ndarray:
    """Converts to gray an array of any shape whose last axis holds the colours."""
    return cv2.cvtColor(image.reshape(len(image), -1, 3), cv2.COLOR_RGB2GRAY).reshape(image.shape[:-1])


def _resize_then_gray(image: np.ndarray, height: int, width: int) -> np.ndarray:
    return _gray(resize(image, height, width))


def _gray_then_resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    return resize(_gray(image), height, width)


@dataclass(frozen=True)
class Pipeline:
    """How one library preprocesses Atari."""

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


def in_colour(indices: np.ndarray) -> np.ndarray:
    return cv2.applyColorMap(indices, _RGB)


def in_gray(indices: np.ndarray) -> np.ndarray:
    return cv2.LUT(indices, _GRAY)


class Screens(ABC):
    """Holds the last two screens of each lane, and makes a frame from their pixel-wise maximum.

    A game writes into its lane's entry of `pairs`, with `grab`. Zeros are black in every subclass.
    """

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
    """Shrinks each screen whole. This works for screens of any size."""

    def __init__(self, size: tuple[int, ...], pipeline: Pipeline, lanes: int) -> None:
        super().__init__(pipeline)
        self.pairs = np.zeros((lanes, 2, *size, 3) if pipeline.pools_in_colour else (lanes, 2, *size), np.uint8)

    def grab(self, emulator: ALEInterface, screen: np.ndarray) -> None:
        self._grab_colours(emulator, screen)

    def frames(self, lanes: list[int]) -> np.ndarray:
        return np.stack([self._shrink(np.maximum(*self.pairs[lane]), FRAME_SIZE, FRAME_SIZE) for lane in lanes])


class ChangingScreens(Screens):
    """Shrinks only the blocks that have changed, for all lanes at once. Most of a screen is as it was a step before.

    Its screens hold palette indices, which the emulator gives ten times as fast as grays.
    """

    def __init__(self, pipeline: Pipeline, lanes: int) -> None:
        super().__init__(pipeline)
        self._paint = in_colour if pipeline.pools_in_colour else in_gray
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
        """Resizes these blocks together, as the layers of one small image."""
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
