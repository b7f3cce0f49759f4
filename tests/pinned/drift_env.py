"""A toy environment whose sums and products are the same on any processor. Golden digests depend on it."""

import gymnasium
import numpy as np
from gymnasium import spaces

ACTION_SPACES = {
    "mixed": spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(5)]),
    "bounded": spaces.Tuple([spaces.Box(np.float32([-1, 0]), np.float32([3, 0.7]))]),
    "unbounded": spaces.Tuple([spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, np.inf]))]),
}


class Drift(gymnasium.Env):
    """Each action moves the position, so a wrong bit anywhere changes all later observations."""

    observation_space = spaces.Box(-np.inf, np.inf, (6,), np.float64)

    def __init__(self, actions="mixed"):
        self.action_space = ACTION_SPACES[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.random(6) - 0.5
        return self.position, {}

    def step(self, action):
        self.position = 0.9 * np.roll(self.position, 1) + np.tile(action[0], 3)
        return self.position, float(self.position[0]), False, False, {}


gymnasium.register("Drift-v0", Drift, max_episode_steps=150)
