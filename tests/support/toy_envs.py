"""Small environments whose right answers are known, and some that misbehave."""

import ctypes
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def length_for(seed):
    """Mostly 1 to 5 steps, and one in eight 300."""
    return 300 if seed // 7 % 8 == 0 else seed // 56 % 5 + 1


class Counter(gymnasium.Env):
    """Observes its step count and its last action. `fault` strikes on the first step of the episode with `bad_seed`."""

    observation_space = spaces.Box(0, 1000, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, delay=0.0, fault="", bad_seed=-1, once=""):
        self.delay, self.fault, self.bad_seed, self.once = delay, fault, bad_seed, once

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.steps = seed, 0
        return np.zeros(2), {}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.steps += 1
        observation, reward = np.array([self.steps, action], float), 10.0 * self.steps + action
        if self.seed == self.bad_seed and not (self.once and Path(self.once).exists()):
            if self.once:
                Path(self.once).touch()
            observation, reward = self.misbehave(observation, reward)
        ended = self.steps == length_for(self.seed)
        return observation, reward, ended and self.seed % 2 == 0, ended and self.seed % 2 == 1, {}

    def misbehave(self, observation, reward):
        if self.fault == "raise":
            raise RuntimeError("the gearbox broke")
        if self.fault == "hang":
            time.sleep(10_000)
        if self.fault == "deadlock":  # in native code, with the interpreter's lock held
            mutex, library = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
            library.pthread_mutex_lock(mutex)
            library.pthread_mutex_lock(mutex)
        if self.fault == "crash":
            os.abort()
        if self.fault == "nan_reward":
            return observation, float("nan")
        return {"nan_observation": observation * np.nan, "wrong_shape": 1.0, "huge": observation * 1e300}[
            self.fault
        ], reward


class Unseeded(Counter):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + int.from_bytes(os.urandom(2)), *rest


class Tetris(Counter):
    """The namesake of an Atari game. One of its info keys has a shape that depends on the seed."""

    def step(self, action):
        return *super().step(action)[:4], {"steps": self.steps, "board": np.zeros(1 + self.seed % 2)}


class Nested(gymnasium.Env):
    """Writes into the same arrays at every step, scribbles on its actions, and has info keys that come and go."""

    observation_space = spaces.Dict(
        {
            "camera": spaces.Box(0, 255, (32, 32, 3), np.uint8),
            "a/b": spaces.Tuple([spaces.Discrete(50, start=-5), spaces.Dict({"bits": spaces.MultiBinary(3)})]),
        }
    )
    action_space = spaces.Dict(
        {"push": spaces.Box(-0.1, 0.1, (2, 2), np.float64), "keys": spaces.Tuple([spaces.MultiDiscrete([2, 3])])}
    )

    def __init__(self, plain_keys=False):
        self.key = "ab" if plain_keys else "a/b"
        given = self.observation_space
        self.observation_space = spaces.Dict({"camera": given["camera"], self.key: given["a/b"]})
        self.camera, self.bits, self.trail = np.zeros((32, 32, 3), np.uint8), np.zeros(3, np.int8), np.zeros(2)
        self.info = {}

    def observe(self):
        self.camera[:] = self.np_random.integers(256, size=3)
        self.bits[:] = self.np_random.integers(2, size=3)
        return {"camera": self.camera, self.key: (self.steps - 5, {"bits": self.bits})}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seed, self.steps = seed, 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains({**action, "push": action["push"].astype(float)})
        reward = float(action["push"].sum() + action["keys"][0].sum())
        action["push"][:] = 9
        self.steps += 1
        self.trail[:] = self.steps
        self.info.clear()
        self.info |= {"trail": self.trail, "mixed": self.steps + 0.5 if self.seed % 2 else self.steps, "nothing": None}
        if self.steps % 3 == 0:
            self.info |= {"deep": {"word": "é" * self.steps, "flag": True}, "raw_actions": 7}
        if self.seed % 4 == 0 and self.steps == 2:
            self.info["rare"] = 5
        return self.observe(), reward, self.steps == 2 + self.seed % 20, False, self.info


for cls in (Counter, Unseeded, Tetris, Nested):
    gymnasium.register(f"{cls.__name__}-v0", cls)
