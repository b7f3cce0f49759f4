"""Many Atari games side by side, each with its stack of frames."""

from collections import deque

import numpy as np
from ale_py import ALEInterface

from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.atari.frames import FRAME_SIZE, PIPELINES
from rollpack.envs.atari.game import FIRE, Game, GameRules, load_rom
from rollpack.envs.atari.screens import Screens, screens_for
from rollpack.envs.base import Outcome

_FRAME_SHAPE = (FRAME_SIZE, FRAME_SIZE)


class AtariSimulator:
    _screens: Screens  # They are made with the first game, which shows their size.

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
