"""An environment with nested spaces, whose episodes are the same on any processor. Golden digests depend on it."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Pinned(gymnasium.Env):
    observation_space = spaces.Dict(
        {
            "camera": spaces.Box(0, 255, (32, 32, 3), np.uint8),
            "a/b": spaces.Tuple([spaces.Discrete(50, start=-5), spaces.Box(-1, 1, (2,), np.float64)]),
        }
    )
    action_space = spaces.Dict(
        {
            "push": spaces.Box(-0.1, 0.1, (2, 2), np.float64),
            "keys": spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Discrete(4, start=1)]),
        }
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.steps = seed, 0
        return self.observe(), {}

    def observe(self):
        camera = self.np_random.integers(256, size=(32, 32, 3), dtype=np.uint8)
        return {"camera": camera, "a/b": (self.steps - 5, self.np_random.random(2))}

    def step(self, action):
        self.steps += 1
        reward = float(action["push"][0, 1]) + int(action["keys"][2]) - 2
        info = {"steps": self.steps}
        if self.steps % 3 == 0:
            info["deep"] = {"word": "é" * self.steps}
        ended = self.steps == 2 + self.seed % 20
        return self.observe(), reward, ended and self.seed % 2 == 0, ended and self.seed % 2 == 1, info


gymnasium.register("Pinned-v0", Pinned)
