"""Environments that show what the workers which run them are doing."""

import os
import sys
import time
import traceback
from pathlib import Path

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

from rollpack.run.sinks import ShardSink


def is_collecting():
    """Whether the caller runs in a worker that stores its episodes, which that of the checks does not."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
    return any(isinstance(vars(owner).get("_sink"), ShardSink) for owner in owners if type(owner).__name__ == "Worker")


class Watched(CartPoleEnv):
    """When collecting, a step leaves `note`, with its process id and what it has of torch, and waits for `awaited`."""

    def __init__(self, note, awaited=""):
        super().__init__()
        self.note, self.awaited = Path(note), awaited

    def step(self, action):
        if is_collecting():
            self.note.mkdir(exist_ok=True)
            torch = sys.modules.get("torch")
            has_opened_a_gpu = bool(torch and torch.cuda.is_initialized())
            (self.note / f"{os.getpid()} torch={bool(torch)}").write_text(f"cuda={has_opened_a_gpu}")
            while self.awaited and not Path(self.awaited).exists():
                time.sleep(0.01)
        return super().step(action)


class Licensed(CartPoleEnv):
    """Only one can be running at a time, and a worker takes a while to close it."""

    def __init__(self, licence):
        super().__init__()
        self.licence, self.has_licence = Path(licence), False

    def step(self, action):
        if is_collecting():
            self.licence.touch()
            self.has_licence = True
        elif self.licence.exists():
            self.licence.with_suffix(".clash").touch()
        return super().step(action)

    def close(self):
        if self.has_licence:
            time.sleep(1)
            self.licence.unlink()


gymnasium.register("Watched-v0", Watched, max_episode_steps=100)
gymnasium.register("Licensed-v0", Licensed, max_episode_steps=100)
