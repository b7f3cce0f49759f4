"""A quick game with successes, pictures and arguments, and some policies for it."""

import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Darts(gymnasium.Env):
    """Two to nine throws at a target that moves. A perfect throw pays 1, and a close last one is a success."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = spaces.Box(-1, 10, (2,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, render_mode=None, wind=0.0, drawn_log=""):
        self.render_mode, self.wind, self.drawn_log = render_mode, wind, drawn_log

    def observe(self):
        self.target = self.np_random.uniform(-0.5, 0.5)
        return np.array([self.target, self.throws], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.throws, self.length = seed, 0, self.np_random.integers(2, 10)
        self.bonus = (options or {}).get("bonus", 0)
        return self.observe(), {}

    def step(self, action):
        if "DARTS_DELAY" in os.environ:
            time.sleep(float(os.environ["DARTS_DELAY"]))
        miss = abs(float(action[0]) + self.wind - self.target)
        self.throws += 1
        info = {} if "DARTS_BROKEN" in os.environ else {"is_success": miss < 0.25}
        return self.observe(), 1 - miss + self.bonus, self.throws == self.length, False, info

    def render(self):
        if self.drawn_log:
            with open(self.drawn_log, "a") as log:
                print(self.seed, file=log)
        return np.full((32, 32, 3), int(200 * (self.target + 0.5)), np.uint8)


gymnasium.register("Darts-v0", Darts)


def aiming(observation_space, action_space, offset=0.0):
    return lambda observation, state, rng: (observation[:1] + offset, None)


def remembering(observation_space, action_space):
    """Aims at the target before the present one, and then spoils what it was shown."""

    def policy(observation, previous, rng):
        target = observation[:1].copy()
        observation[:] = 0
        return (target if previous is None else previous), target

    return policy


def planning(observation_space, action_space):
    """Gives four shaky throws at the present target."""
    return lambda observation, state, rng: (observation[:1] + rng.normal(0, 0.1, (4, 1)), None)
