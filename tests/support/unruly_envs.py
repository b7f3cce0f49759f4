"""Environments and policies that break the rule that an episode follows from its seed, or that strain a machine."""

import os
import random
import subprocess
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def draw_from(generator):
    """A number in [0, 1) from one of the global generators."""
    if generator == "torch":
        import torch

        return torch.rand(()).item()
    return np.random.standard_normal() % 1 if generator == "numpy" else random.random()


class Planted(gymnasium.Env):
    """A random walk with the given leaks. They strike from step `from_step` on, in one episode of every `rarity`."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)
    steps_of_all_objects = 0

    def __init__(self, leaks="", rarity=1, from_step=0, length=12):
        self.leaks, self.rarity, self.from_step, self.length = leaks.split(), rarity, from_step, length
        self.steps_of_this_object = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_struck = self.np_random.integers(self.rarity) == 0
        self.steps, self.position = 0, self.np_random.normal()
        return np.float32([self.position, 0]), {}

    def step(self, action):
        leaked = sum(map(self.leak, self.leaks)) if self.is_struck and self.steps >= self.from_step else 0
        self.steps += 1
        self.steps_of_this_object += 1
        Planted.steps_of_all_objects += 1
        self.position += action - 1 + self.np_random.normal()
        return np.float32([self.position, leaked]), -abs(self.position), self.steps == self.length, False, {}

    def leak(self, kind):
        if kind == "object":
            return self.steps_of_this_object - self.steps
        if kind == "class":
            return Planted.steps_of_all_objects
        if kind == "clock":
            return time.perf_counter_ns() % 1_000_003
        if kind == "process":
            return os.getpid()
        if kind == "hash":
            return hash("text") % 1_000_003
        return draw_from(kind)


class Reseeding(Planted):
    """It seeds NumPy's global generator itself, as older environments do."""

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)


class RandomLayout(Planted):
    """It draws from a global generator as it is made, and then seeds that with a constant."""

    def __init__(self):
        super().__init__("numpy")
        self.offset = np.random.random()
        np.random.seed(0)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] * 0 + np.float32(self.offset), {}


class Costly(Planted):
    def __init__(self):
        super().__init__()
        time.sleep(0.02)


class Lonely(Planted):
    """Like a simulator with one global context, it allows only one open object in a process."""

    is_open = False

    def __init__(self):
        super().__init__()
        assert not Lonely.is_open
        Lonely.is_open = True

    def close(self):
        Lonely.is_open = False


class Parent(Planted):
    """It starts a process that it never ends, notes its id in a file, and hangs."""

    def __init__(self, note):
        super().__init__()
        self.note = Path(note)

    def step(self, action):
        if self.is_struck and self.steps == 60:
            child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            self.note.write_text(str(child.pid))
            time.sleep(600)
        self.length = 100
        return super().step(action)


class Camera(gymnasium.Env):
    """Its pictures are blank but for `noisy_rows`, which cannot be compressed."""

    action_space = spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, length=5, side=256, dtype="uint8", noisy_rows=1, nested=False, nan_at=-1, render_mode=None):
        self.length, self.noisy_rows, self.nested, self.nan_at = length, noisy_rows, nested, nan_at
        self.render_mode = render_mode
        self.picture_space = spaces.Box(0, 255, (side, side, 3), np.dtype(dtype).type)
        self.observation_space = self.picture_space
        if nested:
            cameras = spaces.Tuple([self.picture_space])
            self.observation_space = spaces.Dict({"cameras": cameras, "time": spaces.Box(0, np.inf, (1,))})

    def observe(self):
        self.picture = np.zeros(self.picture_space.shape, self.picture_space.dtype)
        noisy = self.picture[: self.noisy_rows]
        noisy[:] = self.np_random.integers(256, size=noisy.shape, dtype=np.uint8)
        if self.steps == self.nan_at:
            self.picture[0] = np.nan
        return {"cameras": (self.picture,), "time": np.float32([self.steps])} if self.nested else self.picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(action), self.steps == self.length, False, {}

    def render(self):
        return self.picture[:64, :64].astype(np.uint8)


for kind in (Planted, Reseeding, RandomLayout, Costly, Lonely, Parent, Camera):
    gymnasium.register(f"{kind.__name__}-v0", kind)


class PlantedPolicy:
    """It steers towards zero. Its leaks strike whenever the position is further out than `beyond`."""

    calls_of_all_objects = 0

    def __init__(self, leaks="", beyond=0.0, ballast=0):
        self.leaks, self.beyond = leaks.split(), beyond
        self.ballast = np.zeros(ballast, np.uint8)  # It makes the policy costly to copy.
        self.calls = 0
        self.own_generator = np.random.default_rng()

    def __call__(self, observation, state, rng):
        self.calls += 1
        type(self).calls_of_all_objects += 1
        leaked = sum(map(self.leak, self.leaks)) if abs(observation[0]) > self.beyond else 0
        return int(1 - np.sign(observation[0] + rng.normal())), None, -float(leaked)

    def leak(self, kind):
        if kind == "object":
            return self.calls
        if kind == "own_generator":
            return self.own_generator.random()
        if kind == "class":
            return type(self).calls_of_all_objects
        return time.perf_counter_ns() % 1_000_003 if kind == "clock" else draw_from(kind)
