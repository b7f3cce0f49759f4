"""Environments that show what the workers which run them are doing."""

import os
import sys
import time
from pathlib import Path

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Watched(CartPoleEnv):
    """In a worker, each step leaves `note`, with the process's id and whether it has torch, and waits for `awaited`."""

    def __init__(self, note, awaited=""):
        super().__init__()
        self.note, self.awaited = Path(note), awaited

    def step(self, action):
        if "rollpack.jobs.workers.worker" in sys.modules:
            self.note.mkdir(exist_ok=True)
            (self.note / f"{os.getpid()} torch={'torch' in sys.modules}").touch()
            while self.awaited and not Path(self.awaited).exists():
                time.sleep(0.01)
        return super().step(action)


gymnasium.register("Watched-v0", Watched, max_episode_steps=100)
