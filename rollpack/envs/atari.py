"""Runs Atari games on the bare emulator. An episode is a whole game, through all of its lives."""

import functools
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms

from rollpack.dataset.schema.layout import FRAMES_PER_CHUNK, Column, Layout
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.envs.atari_screens import FRAME_SIZE, PIPELINES, Screens, screens_for
from rollpack.envs.base import Outcome
from rollpack.errors import InputError

FIRE = 1  # This is its index in the action set of every game that has it.
_BYTE = np.dtype(np.uint8)
RAM_COLUMN = Column(_BYTE, (128,), extra_row=True)
_FRAME_SHAPE = (FRAME_SIZE, FRAME_SIZE)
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
    """What only loading a game's ROM can tell."""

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


def layout_of(rules: GameRules, float_dtype: np.dtype) -> Layout:
    """The spaces of a game, and the columns that `AtariSimulator` gives."""
    observations = Spec((rules.frame_stack, *_FRAME_SHAPE), _BYTE, np.array(0, _BYTE), np.array(255, _BYTE))
    last_action = game_facts(rules.rom).action_count - 1
    actions = Spec((), np.dtype(np.int64), np.array(0), np.array(last_action), "Discrete")
    # Each frame is stored once, and readers rebuild the stacks.
    single_frames = Column(
        _BYTE,
        _FRAME_SHAPE,
        extra_row=True,
        image_chunk=FRAMES_PER_CHUNK,
        stack=rules.frame_stack,
        stack_padding=PIPELINES[rules.pipeline].stack_padding,
    )
    own_columns = {"observations": single_frames, "infos/lives": Column(np.dtype(np.int32))}
    return Layout.of_spaces(observations, actions, float_dtype).with_columns(own_columns)


class Game:
    """One game on its own emulator. Each reset and step leaves its last two screens in its lane of `screens`."""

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


class AtariSimulator:
    """Runs many games side by side, each with its stack of frames."""

    fire_action = FIRE
    _screens: Screens  # The first game shows their size, so they are made with it.

    def __init__(self, rules: GameRules, lanes: int, *, with_infos: bool = False) -> None:
        self._rules = rules
        self._pipeline = PIPELINES[rules.pipeline]
        self._with_infos = with_infos
        self._games: dict[int, Game] = {}  # A lane's game is made on first use, because loading a ROM is slow.
        self._lives = [0] * lanes
        self._stacks: list[deque[np.ndarray]] = [deque(maxlen=rules.frame_stack) for _ in range(lanes)]
        self.lost_life: set[int] = set()  # On these lanes the latest step lost a life, but not the last one.
        self.current_lane = np.zeros(1, np.int64)

    def reset(self, lane: int, seed: int) -> Arrays:
        game = self._games.get(lane) or self._new_game(lane)
        game.reset(seed)
        self._screens.check(game.emulator)
        [frame] = self._screens.frames([lane])
        padding = frame if self._pipeline.stack_padding == "repeat" else np.zeros_like(frame)
        self._stacks[lane].extend([*[padding] * self._rules.frame_stack, frame])
        self._lives[lane] = game.emulator.lives()
        self.lost_life.discard(lane)
        return {"observations": frame.copy()}

    def _new_game(self, lane: int) -> Game:
        emulator = load_rom(self._rules.rom)
        if not self._games:
            size = tuple(emulator.getScreenDims())
            self._screens = screens_for(size, self._pipeline, len(self._stacks))
        self._games[lane] = Game(self._rules, emulator, self._screens, lane)
        return self._games[lane]

    def observe(self, lanes: np.ndarray) -> Arrays:
        # Joining them as bytes is much quicker than stacking them as arrays.
        pixels = bytearray().join([frame.data for lane in lanes.tolist() for frame in self._stacks[lane]])
        return {"observations": np.ndarray((len(lanes), self._rules.frame_stack, *_FRAME_SHAPE), np.uint8, pixels)}

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        lane_list = lanes.tolist()
        rewards, games_over, lives = [], [], []
        self.lost_life.difference_update(lane_list)
        for lane, action in zip(lane_list, actions["actions"].tolist(), strict=True):
            self.current_lane[0] = lane
            game = self._games[lane]
            reward, game_over = game.step(action)
            lives_left = game.emulator.lives()
            if 0 < lives_left < self._lives[lane]:
                self.lost_life.add(lane)
            self._lives[lane] = lives_left
            rewards.append(reward)
            games_over.append(game_over)
            lives.append(lives_left)
        frames = self._screens.frames(lane_list)
        for row, lane in enumerate(lane_list):
            self._stacks[lane].append(frames[row])
        columns = {
            "observations": frames,
            "rewards": np.array(rewards, np.int32),
            "infos/lives": np.array(lives, np.int32),
        }
        infos = None
        if self._with_infos:
            infos = [{"episode_frame_number": self.backend(lane).getEpisodeFrameNumber()} for lane in lane_list]
        return Outcome(columns, np.array(games_over), np.zeros(len(lanes), bool), infos)

    def backend(self, lane: int) -> ALEInterface:
        return self._games[lane].emulator

    def environment(self, lane: int) -> ALEInterface:
        return self.backend(lane)

    def close(self) -> None:
        self._games.clear()

    def presses_fire(self, lane: int) -> bool:
        """Whether this game needs FIRE to start, and the rules say to press it."""
        return self._games[lane].presses_fire

    def is_holding_fire(self, lane: int) -> bool:
        return self._games[lane].held_action == FIRE
