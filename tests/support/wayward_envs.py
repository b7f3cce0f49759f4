"""Environments and wrappers that work in a plain loop, and whose episodes are easily recorded wrong."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces

GENERATORS = {"numpy": np.random.default_rng, "legacy": np.random.RandomState, "python": random.Random}


class Ticker(gymnasium.Env):
    """Observes `start`, and `tick` more after each step. From step `jump_at` on, it adds `jump` too."""

    action_space = spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, start=0.0, tick=1.0, length=3, jump=0.0, jump_at=1, stamp=0.0, render_mode=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.start, self.tick, self.length, self.jump, self.jump_at = start, tick, length, float(jump), jump_at
        self.stamp, self.render_mode = stamp, render_mode

    def observe(self):
        return np.array([self.start + self.tick * self.steps + (self.jump if self.steps >= self.jump_at else 0)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {"mass": 2.0}

    def step(self, action):
        self.steps += 1
        ended = self.steps == self.length
        return self.observe(), 0.0, ended, False, {"is_success": ended, "time": self.stamp + self.steps}

    def render(self):
        return np.full((8, 8, 3), self.steps, np.uint8)


class Restarting(Ticker):
    """It resets itself as an episode ends, and hands the true ending over under `key`."""

    def __init__(self, key="final_obs", **kwargs):
        super().__init__(**kwargs)
        self.key = key

    def step(self, action):
        observation, reward, ended, _, info = super().step(action)
        if not ended:
            return observation, reward, False, False, info
        start, reset_info = self.reset()
        return start, reward, True, False, reset_info | {self.key: observation, "final_info": info}


class Tidy(Ticker):
    """It resets itself as an episode ends, but still returns the final observation."""

    def step(self, action):
        result = super().step(action)
        if result[2]:
            self.reset()
        return result


class Dice(Ticker):
    """It draws from a generator of its own in `draws_in`. Its start also has noise that follows the seed."""

    def __init__(self, kind="numpy", draws_in="reset", own_seed=0, reseeds=False):
        super().__init__()
        self.make_generator = GENERATORS[kind]
        self.parts = {"dice": self.make_generator(None if own_seed < 0 else own_seed)}
        self.draws_in, self.reseeds = draws_in, reseeds
        self.layout = self.draw("init")

    def draw(self, place):
        return self.parts["dice"].random() if place == self.draws_in else 0.0

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        if self.reseeds:
            self.parts["dice"] = self.make_generator(seed)
        return observation + self.layout + self.np_random.random() + self.draw("reset"), info

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + self.draw("step"), *rest


class Rota(Ticker):
    """It goes through its starts in turn."""

    def reset(self, *, seed=None, options=None):
        self.start += 1
        return super().reset(seed=seed)


class Doubled(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return 2 * observation


class Novelty(gymnasium.RewardWrapper):
    """Its bonus dwindles with each step. Unless it `forgets`, the steps of earlier episodes count too."""

    def __init__(self, env, forgets=False):
        super().__init__(env)
        self.count, self.forgets = 0, forgets

    def reset(self, **kwargs):
        if self.forgets:
            self.count = 0
        return self.env.reset(**kwargs)

    def reward(self, reward):
        self.count += 1
        return reward + 1 / self.count


def frozen_normaliser(env):
    env = gymnasium.wrappers.NormalizeObservation(env)
    env.obs_rms.var[:], env.update_running_mean = 4.0, False
    return env


for kind in (Ticker, Restarting, Tidy, Dice, Rota):
    gymnasium.register(f"{kind.__name__}-v0", kind)
gymnasium.register("DoubledRestarting-v0", lambda: Doubled(Restarting()))
gymnasium.register("NormalisedTicker-v0", lambda: gymnasium.wrappers.NormalizeReward(Ticker()))
