"""The memory of every command on a single episode of large images. Run `resources.py episode`, which uses this."""

import os
import subprocess
import sys
import time

import gymnasium
import numpy as np

SAMPLE = """
import sys, rollpack
data = rollpack.load(sys.argv[1])
data[0].rewards
for batch in data.sampler(32, batches=20):
    pass
"""


class Viewer(gymnasium.Env):
    """Each picture has 786 kB, whatever its dtype. A sixteenth of it is noise."""

    action_space = gymnasium.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, length, floats, render_mode=None):
        self.length, self.floats, self.render_mode = length, floats, render_mode
        side, dtype = (256, np.float32) if floats else (512, np.uint8)
        self.picture_space = gymnasium.spaces.Box(0, 255, (side, side, 3), dtype)
        self.observation_space = gymnasium.spaces.Dict({"camera": self.picture_space}) if floats else self.picture_space

    def observe(self):
        self.picture = np.zeros(self.picture_space.shape, self.picture_space.dtype)
        noisy = self.picture[: len(self.picture) // 16]
        noisy[:] = self.np_random.integers(256, size=noisy.shape, dtype=np.uint8)
        return {"camera": self.picture} if self.floats else self.picture

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, self.steps == self.length, False, {}

    def render(self):
        return self.picture[:256, :256].astype(np.uint8)


gymnasium.register("Viewer-v0", Viewer)


def peak_and_seconds(*arguments):
    """The peak is in MB, and is that of the largest process among the command and its workers."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_maxrss * 1024 / 1e6, time.perf_counter() - started


def commands(folder, length, floats):
    """The arguments for Python, by name, in the order in which to run them."""
    rollpack, data, code = ["-m", "rollpack"], folder / "data", ["--import", __file__]
    settings = ["--set", f"env.kwargs.length={length}", "--set", f"env.kwargs.floats={floats}"]
    collect = [*rollpack, "collect", "random", "--env", "Viewer-v0", *code, *settings, "-o", data]
    return {
        "collect": [*collect, "--episodes", 1],
        "verify --replay": [*rollpack, "verify", data, "--replay", "all", *code],
        "replay": [*rollpack, "replay", data, "-o", folder / "copy", *code],
        "video": [*rollpack, "video", data, "-o", folder / "video.mp4", *code],
        "report": [*rollpack, "report", data, "-o", folder / "page.html", *code],
        "sampling": ["-c", SAMPLE, data],
        "export to Minari": [*rollpack, "export", data, "--to", "minari", "-o", folder / "minari-v0"],
        "export to D4RL": [*rollpack, "export", data, "--to", "d4rl", "-o", folder / "d4rl.hdf5"],
        "growing": [*collect, "--episodes", 2],
    }
