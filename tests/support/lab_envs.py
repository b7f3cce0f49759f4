"""Environments and wrappers such as labs have: with goals, text, action masks and reports of success."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """Steps along a line, and pays its position. Its info has `key`, which is true while it stands on a hidden goal."""

    observation_space = spaces.Box(-100, 100, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, key="success", label=""):
        self.key = key

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.position = 0, 0
        self.goal = (options or {}).get("goal", int(self.np_random.integers(1, 8)))
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        self.position += action - 1
        observation = np.array([self.steps, self.position], np.float32)
        return observation, float(self.position), False, False, {self.key: self.position == self.goal}


def rightwards(observation, state, rng):
    """A policy for Walk."""
    return 2, None


class Talk(gymnasium.Env):
    observation_space = spaces.Dict(
        {
            "said": spaces.Text(6, min_length=0),
            "count": spaces.Discrete(20),
            "eye": spaces.Box(0, 255, (32, 32), np.uint8),
        }
    )
    action_space = spaces.Discrete(2)

    def __init__(self, words=("", "a b ", "<é>", "🙂" * 6)):
        self.words = words

    def observe(self):
        said = self.words[self.np_random.integers(len(self.words))]
        return {"said": said, "count": self.steps, "eye": np.full((32, 32), self.steps, np.uint8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, self.steps == 6, False, {}


class Masked(gymnasium.Env):
    """Allows two of its five actions at each step, and fails on any other."""

    observation_space = spaces.Dict({"obs": spaces.Box(-1, 1, (3,)), "action_mask": spaces.Box(0, 1, (5,), np.int8)})
    action_space = spaces.Discrete(5)

    def observe(self):
        self.mask = self.np_random.permutation(np.array([1, 1, 0, 0, 0], np.int8))
        return {"obs": self.np_random.uniform(-1, 1, 3).astype(np.float32), "action_mask": self.mask}

    def action_masks(self):
        return self.mask.astype(bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.mask[action], "the action was not allowed"
        return self.observe(), 0.0, False, False, {}


class Goals(gymnasium.Env):
    observation_space = spaces.Dict(
        {
            "achieved_goal": spaces.Box(-1, 1, (2,)),
            "desired_goal": spaces.Box(-1, 1, (2,)),
            "observation": spaces.Box(-1, 1, (5,)),
        }
    )
    action_space = spaces.Box(-1, 1, (3,))

    def observe(self):
        return {
            key: self.np_random.uniform(-1, 1, space.shape).astype(np.float32)
            for key, space in self.observation_space.items()
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, False, False, {}

    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired, axis=-1)


class ScaleReward(gymnasium.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


for cls in (Walk, Talk, Masked, Goals):
    gymnasium.register(f"{cls.__name__}-v0", cls, max_episode_steps=10)
