"""Many Atari games side by side, each with its stack of frames."""

import numpy as np
from ale_py import ALEInterface

from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.atari.frames import FRAME_SIZE, PIPELINES
from rollpack.envs.atari.game import FIRE, Game, GameRules
from rollpack.envs.base import Outcome


class AtariSimulator:
    def __init__(self, rules: GameRules, lanes: int, *, with_infos: bool = False) -> None:
        self._rules = rules
        self._with_infos = with_infos
        self._games: dict[int, Game] = {}  # A lane's game is made on first use, because loading a ROM is slow.
        self._lives = np.zeros(lanes, np.int32)
        self._stacks = np.zeros((lanes, rules.frame_stack, FRAME_SIZE, FRAME_SIZE), np.uint8)
        self.lost_life = np.zeros(lanes, bool)  # It is true where the latest step lost a life, but not the last one.
        self.current_lane = np.zeros(1, np.int64)

    def reset(self, lane: int, seed: int) -> Arrays:
        if lane not in self._games:
            self._games[lane] = Game(self._rules)
        game = self._games[lane]
        frame = game.reset(seed)
        self._stacks[lane] = frame if PIPELINES[self._rules.pipeline].stack_padding == "repeat" else 0
        self._stacks[lane, -1] = frame
        self._lives[lane] = game.emulator.lives()
        self.lost_life[lane] = False
        return {"observations": frame.copy()}

    def observe(self, lanes: np.ndarray) -> Arrays:
        return {"observations": self._stacks[lanes]}

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        results = []
        for lane, action in zip(lanes.tolist(), actions["actions"].tolist(), strict=True):
            self.current_lane[0] = lane
            game, stack = self._games[lane], self._stacks[lane]
            frame, reward, game_over = game.step(action)
            stack[:-1] = stack[1:]
            stack[-1] = frame
            results.append((reward, game_over, game.emulator.lives()))
        rewards, games_over, lives = np.array(results, np.int32).T
        self.lost_life[lanes] = (lives < self._lives[lanes]) & (lives > 0)
        self._lives[lanes] = lives
        columns = {"observations": self._stacks[lanes, -1], "rewards": rewards, "infos/lives": lives}
        infos = None
        if self._with_infos:
            infos = [{"episode_frame_number": self.backend(lane).getEpisodeFrameNumber()} for lane in lanes.tolist()]
        return Outcome(columns, games_over.astype(bool), np.zeros(len(lanes), bool), infos)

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
