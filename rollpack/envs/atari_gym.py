"""rollpack's Atari pipeline as a Gymnasium environment, for evaluating what was trained on a dataset.

Minari exports name `rollpack.envs.atari_gym:AtariEnv` and give it `rules` as a dict, so both must keep working.
"""

from typing import Any

import gymnasium
import numpy as np

from rollpack.dataset.schema.compatibility import without_retired_keys
from rollpack.envs.atari import AtariSimulator, GameRules, game_facts
from rollpack.envs.atari_screens import FRAME_SIZE
from rollpack.envs.base import ONLY_LANE


class AtariEnv(gymnasium.Env[np.ndarray, int]):
    """One game, with the frames that a dataset holds.

    It does not press FIRE after a lost life. A dataset records that press as an ordinary action, to be learnt.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012 - Gymnasium looks for it on the class

    def __init__(self, rules: GameRules | dict[str, Any], render_mode: str | None = None) -> None:
        if isinstance(rules, dict):
            rules = GameRules(**without_retired_keys(rules))
        self.metadata = {**self.metadata, "render_fps": rules.steps_per_second}
        self.render_mode = render_mode
        self.observation_space = gymnasium.spaces.Box(0, 255, (rules.frame_stack, FRAME_SIZE, FRAME_SIZE), np.uint8)
        self.action_space: Any = gymnasium.spaces.Discrete(game_facts(rules.rom).action_count)
        self._simulator = AtariSimulator(rules, 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is None:
            seed = int(self.np_random.integers(2**31))
        self._simulator.reset(0, seed)
        return self._observe()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= int(action) < self.action_space.n:
            raise ValueError(f"The action {action} is not in {self.action_space}.")
        outcome = self._simulator.step(ONLY_LANE, {"actions": np.array([int(action)])})
        observation, info = self._observe()
        return observation, float(outcome.columns["rewards"][0]), bool(outcome.terminated[0]), False, info

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        info = {"lives": self.ale.lives(), "lost_life": bool(self._simulator.lost_life)}
        return self._simulator.observe(ONLY_LANE)["observations"][0], info

    @property
    def simulator(self) -> AtariSimulator:
        """What a loaded policy asks whether a life was lost."""
        return self._simulator

    @property
    def ale(self) -> Any:
        """The emulator, under the name that ale-py's own environment gives it."""
        return self._simulator.backend(0)

    def render(self) -> Any:
        return self.ale.getScreenRGB() if self.render_mode else None

    def close(self) -> None:
        self._simulator.close()
