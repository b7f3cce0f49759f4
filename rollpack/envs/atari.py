"""Atari games on the bare emulator. An episode is a whole game."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms

from rollpack.dataset.spaces import Arrays
from rollpack.envs.atari_frames import FRAME_SIZE, PIPELINES, FrameMaker
from rollpack.envs.base import Outcome
from rollpack.errors import InputError

FIRE = 1  # its index in the action set of every game that has it
RAM_BYTES = 128
_MULTIPLAYER_ROMS = ("combat", "joust", "maze_craze", "warlords")


@dataclass(frozen=True)
class Rules:
    rom: str
    pipeline: str
    noop_max: int
    sticky_actions: float
    auto_fire: bool
    frame_skip: int
    frame_stack: int


def rom_path(rom: str) -> Path:
    if rom in _MULTIPLAYER_ROMS:  # the emulator would end the process
        raise InputError(f"{rom} is a game for several players, which ale-py cannot run.")
    try:
        return Path(str(roms.get_rom_path(rom)))
    except OSError as error:
        raise InputError(f"The ROM of {rom} is missing or altered. Install ale-py again.") from error


def _load(rom: str) -> ALEInterface:
    ALEInterface.setLoggerMode(LoggerMode.Error)
    emulator = ALEInterface()
    emulator.setInt("random_seed", 1)
    # Its seed takes effect only with a slow reload, so stickiness is applied outside the emulator.
    emulator.setFloat("repeat_action_probability", 0.0)
    emulator.loadROM(str(rom_path(rom)))
    return emulator


@functools.cache
def game_facts(rom: str) -> tuple[int, tuple[int, ...]]:
    """How many actions it has, and its screen's height and width."""
    emulator = _load(rom)
    return len(emulator.getMinimalActionSet()), tuple(emulator.getScreenDims())


class Game:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._pipeline = rules, PIPELINES[rules.pipeline]
        self.emulator = emulator = _load(rules.rom)
        self._pristine = emulator.cloneState(include_rng=True)
        self._actions = emulator.getMinimalActionSet()
        self.fires = rules.auto_fire and Action.FIRE in self._actions
        self._grab = emulator.getScreenRGB if self._pipeline.colour else emulator.getScreenGrayscale
        shape = (*emulator.getScreenDims(), 3) if self._pipeline.colour else emulator.getScreenDims()
        self._earlier, self._later = np.zeros((2, *shape), np.uint8)
        self._frames = FrameMaker(self._pipeline, shape)
        self._random = np.random.default_rng(0)
        self.held = 0  # the action that the emulator got last

    def reset(self, seed: int) -> np.ndarray:
        emulator, rules = self.emulator, self._rules
        # Either call alone lets the previous game leak into this one, in a few titles.
        emulator.restoreState(self._pristine)
        emulator.reset_game()
        self._random, self.held = np.random.default_rng(seed), 0
        idle_frames = int(self._random.integers(1, rules.noop_max + 1)) if rules.noop_max else 0
        for _ in range(idle_frames - (self.fires and self._pipeline.fire_frame)):
            emulator.act(Action.NOOP)
            if emulator.game_over():
                emulator.reset_game()
        if self.fires and not self._pipeline.fire_frame:
            self.step(FIRE, sticky=False)
            return self.step(2, sticky=False)[0]
        if self.fires:
            emulator.act(Action.FIRE)
            self.held = FIRE
        return self._last_screen()

    def step(self, action: int, sticky: bool = True) -> tuple[np.ndarray, int, bool]:
        """The next frame, the reward, and whether the game is over."""
        emulator, skip, chance = self.emulator, self._rules.frame_skip, self._rules.sticky_actions
        stuck = (self._random.random(skip) < chance).tolist() if sticky and chance else None
        reward = 0
        for frame in range(skip):
            if stuck is None or not stuck[frame]:
                self.held = action
            reward += emulator.act(self._actions[self.held])
            if emulator.game_over():
                return self._last_screen(), reward, True
            if frame == skip - 2:
                self._grab(self._earlier)
        self._grab(self._later)
        return self._frames.update(self._earlier, self._later), reward, False

    def _last_screen(self) -> np.ndarray:
        self._grab(self._later)
        return self._frames.update(self._later, self._later)


class AtariSimulator:
    def __init__(self, rules: Rules, lanes: int, *, infos: bool = False) -> None:
        self._rules, self._infos = rules, infos
        self.games: dict[int, Game] = {}  # made on first use, as loading a ROM is slow
        self.cursor = np.zeros(1, np.int64)
        self.lost_life = np.zeros(lanes, bool)  # in the lane's latest step, with lives to spare
        self._lives = np.zeros(lanes, np.int32)
        self._stacks = np.zeros((lanes, rules.frame_stack, FRAME_SIZE, FRAME_SIZE), np.uint8)

    def reset(self, lane: int, seed: int) -> Arrays:
        if lane not in self.games:
            self.games[lane] = Game(self._rules)
        game = self.games[lane]
        frame = game.reset(seed)
        self._stacks[lane] = frame if PIPELINES[self._rules.pipeline].stack_padding == "repeat" else 0
        self._stacks[lane, -1] = frame
        self._lives[lane], self.lost_life[lane] = game.emulator.lives(), False
        return {"observations": frame.copy()}

    def observe(self, lanes: np.ndarray) -> Arrays:
        return {"observations": self._stacks[lanes]}

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        results = []
        for lane, action in zip(lanes.tolist(), actions["actions"].tolist(), strict=True):
            self.cursor[0] = lane
            game, stack = self.games[lane], self._stacks[lane]
            frame, reward, over = game.step(action)
            stack[:-1] = stack[1:]
            stack[-1] = frame
            results.append((reward, over, game.emulator.lives()))
        rewards, over_flags, lives = np.array(results, np.int32).T
        self.lost_life[lanes] = (lives < self._lives[lanes]) & (lives > 0)
        self._lives[lanes] = lives
        columns = {"observations": self._stacks[lanes, -1], "rewards": rewards, "infos/lives": lives}
        infos = None
        if self._infos:
            infos = [{"episode_frame_number": self.games[lane].emulator.getEpisodeFrameNumber()} for lane in lanes]
        return Outcome(columns, over_flags > 0, np.zeros(len(lanes), bool), infos)

    def subject(self, lane: int) -> ALEInterface:
        return self.games[lane].emulator

    def close(self) -> None:
        self.games.clear()
