"""One Atari game on its own emulator. An episode is a whole game, through all of its lives."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms

from rollpack.envs.atari.frames import PIPELINES
from rollpack.envs.atari.screens import Screens
from rollpack.errors import InputError

FIRE = 1  # This is its index in the action set of every game that has it.
RAM_BYTES = 128
_FRAMES_PER_SECOND = 60
_ACTION_AFTER_FIRE = 2  # The wrappers that come from OpenAI Baselines take this action to finish starting a game.
_MULTIPLAYER_ROMS = ("combat", "joust", "maze_craze", "warlords")


@dataclass(frozen=True)
class GameRules:
    """The ROM, and the [env] keys of the same names. Minari exports hold these fields, so their names must stay."""

    rom: str
    pipeline: str
    noop_max: int
    sticky_actions: float
    auto_fire: bool
    frame_skip: int
    frame_stack: int

    @property
    def steps_per_second(self) -> float:
        """How fast the game would run on a real console."""
        return _FRAMES_PER_SECOND / self.frame_skip


class GameFacts(NamedTuple):
    action_count: int
    screen_size: tuple[int, ...]


def rom_path(rom: str) -> Path:
    if rom in _MULTIPLAYER_ROMS:  # The emulator would end the whole process on loading one.
        raise InputError(f"{rom} is a game for several players, which ale-py cannot run.")
    try:
        return Path(str(roms.get_rom_path(rom)))
    except OSError as error:
        raise InputError(f"The ROM of {rom} is missing or altered. Install ale-py again.") from error


def load_rom(rom: str) -> ALEInterface:
    ALEInterface.setLoggerMode(LoggerMode.Error)
    emulator = ALEInterface()
    emulator.setInt("random_seed", 1)
    # The emulator takes a new seed only when the ROM is reloaded, which is slow. So `Game` makes actions stick itself.
    emulator.setFloat("repeat_action_probability", 0.0)
    emulator.loadROM(str(rom_path(rom)))
    return emulator


@functools.cache
def game_facts(rom: str) -> GameFacts:
    emulator = load_rom(rom)
    return GameFacts(len(emulator.getMinimalActionSet()), tuple(emulator.getScreenDims()))


class Game:
    """Its resets and steps leave their last two screens in its lane of `screens`."""

    def __init__(self, rules: GameRules, emulator: ALEInterface, screens: Screens, lane: int) -> None:
        self._rules = rules
        self._pipeline = PIPELINES[rules.pipeline]
        self.emulator = emulator
        self._state_after_loading = emulator.cloneState(include_rng=True)
        self._actions = emulator.getMinimalActionSet()
        self.presses_fire = rules.auto_fire and Action.FIRE in self._actions
        self._grab = screens.grab
        self._screen_before_last, self._last_screen = screens.pairs[lane]
        self._random = np.random.default_rng(0)
        self.held_action = 0  # The emulator got this action last. With sticky actions it may not be the one chosen.

    def reset(self, seed: int) -> None:
        emulator = self.emulator
        # In a few titles, either of these calls alone would let the previous game leak into this one.
        emulator.restoreState(self._state_after_loading)
        emulator.reset_game()
        self._random = np.random.default_rng(seed)
        self.held_action = 0
        idle_frames = int(self._random.integers(1, self._rules.noop_max + 1)) if self._rules.noop_max else 0
        if not self.presses_fire:
            self._idle(idle_frames)
            self._keep_only_the_present_screen()
        elif self._pipeline.fires_for_one_frame:
            self._idle(idle_frames - 1)
            emulator.act(Action.FIRE)
            self.held_action = FIRE
            self._keep_only_the_present_screen()
        else:
            self._idle(idle_frames)
            self.step(FIRE, sticky=False)
            self.step(_ACTION_AFTER_FIRE, sticky=False)

    def step(self, action: int, sticky: bool = True) -> tuple[int, bool]:
        """Returns the reward, and whether the game is over."""
        emulator, skip, chance = self.emulator, self._rules.frame_skip, self._rules.sticky_actions
        stuck = (self._random.random(skip) < chance).tolist() if sticky and chance else None
        reward = 0
        for frame in range(skip):
            if stuck is None or not stuck[frame]:
                self.held_action = action
            reward += emulator.act(self._actions[self.held_action])
            if emulator.game_over():
                self._keep_only_the_present_screen()
                return reward, True
            if frame == skip - 2:
                self._grab(emulator, self._screen_before_last)
        self._grab(emulator, self._last_screen)
        return reward, False

    def _idle(self, frames: int) -> None:
        for _ in range(frames):
            self.emulator.act(Action.NOOP)
            if self.emulator.game_over():
                self.emulator.reset_game()

    def _keep_only_the_present_screen(self) -> None:
        self._screen_before_last.fill(0)
        self._grab(self.emulator, self._last_screen)
