"""What pictures cost with `keep`, where one episode in ten passes, against a job that draws as many without it."""

import statistics
import tempfile

import numpy as np
from thin import seconds_for

import rollpack

ROUNDS, EPISODES, STEPS = 3, 20, 200
JOB = ["demo:hopper", "--episodes", EPISODES, "--set", f"env.max_episode_steps={STEPS}", "--set", "record.pixels=true"]


def seconds_with(*flags):
    with tempfile.TemporaryDirectory() as folder:
        return seconds_for("collect", *JOB, *flags, "-o", folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tried = rollpack.collect(
            "demo:hopper", folder, episodes=10 * EPISODES, settings={"env.max_episode_steps": STEPS}
        )
        best_tenth = np.sort(tried.returns)[-EPISODES]
    rounds = [(seconds_with(), seconds_with("--set", f"keep.min_return={best_tenth}")) for _ in range(ROUNDS)]
    plain, kept = map(statistics.median, zip(*rounds, strict=True))
    print(f"{plain:.1f} s without keep, and {kept:.1f} s with it, which is {kept / plain:.2f} times as long")
