"""Frames that are made block by block from palette indices, against whole screens in the emulator's own colours."""

import numpy as np
import pytest
from ale_py import roms

from rollpack.envs import atari_screens
from rollpack.envs.atari import _MULTIPLAYER_ROMS, GameRules, load_rom
from rollpack.envs.atari_gym import AtariEnv
from rollpack.envs.atari_screens import PIPELINES, ChangingScreens
from rollpack.errors import InputError


def colours_seen(rom, frames):
    """It holds every screen to the palette, and returns the indices that have turned up."""
    emulator, seen = load_rom(rom), set()
    if tuple(emulator.getScreenDims()) != (210, 160):
        return seen
    for action in np.random.default_rng(0).choice(emulator.getMinimalActionSet(), frames):
        emulator.act(action)
        indices = emulator.getScreen()
        present = set(np.flatnonzero(np.bincount(indices.ravel())).tolist())
        if present - seen:
            assert np.array_equal(atari_screens.in_colour(indices), emulator.getScreenRGB()), rom
            assert np.array_equal(atari_screens.in_gray(indices), emulator.getScreenGrayscale()), rom
        seen |= present
    return seen


def test_every_colour_is_the_emulators():
    assert colours_seen("gravitar", 500) == set(range(0, 256, 2))


@pytest.mark.slow
def test_every_game_of_the_usual_size_has_that_palette():
    games = [rom for rom in roms.get_all_rom_ids() if rom not in _MULTIPLAYER_ROMS]
    assert sum(bool(colours_seen(rom, 20)) for rom in games) > 80


def test_an_emulator_with_other_colours_is_refused(monkeypatch):
    monkeypatch.setattr(atari_screens, "_GRAY", atari_screens._GRAY // 2)
    with pytest.raises(InputError, match="other colours"):
        AtariEnv(GameRules("pong", "envpool", 30, 0.0, True, 4, 4)).reset(seed=0)


@pytest.mark.parametrize("name", PIPELINES)
def test_changing_screens_give_the_frames_of_whole_ones(name):
    pipeline, random = PIPELINES[name], np.random.default_rng(0)
    paint = atari_screens.in_colour if pipeline.pools_in_colour else atari_screens.in_gray
    screens = ChangingScreens(pipeline, lanes=4)
    for changed_pixels in [100_000, 0, 1, 1, 2, 5, 30, 1000, 1, 100_000] * 3:
        lanes = sorted(random.choice(4, random.integers(1, 5), replace=False).tolist())
        for lane in lanes:
            pixels = screens.pairs[lane].reshape(-1)
            pixels[random.integers(len(pixels), size=changed_pixels)] = 2 * random.integers(128, size=changed_pixels)
        whole = [pipeline.shrink(np.maximum(*map(paint, screens.pairs[lane])), 84, 84) for lane in lanes]
        assert np.array_equal(screens.frames(lanes), whole)
