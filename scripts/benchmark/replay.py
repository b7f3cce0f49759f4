"""How much faster `verify --replay all` is with two workers than with one."""

import statistics
import tempfile

from thin import seconds_for

ROUNDS = 3
JOBS = {"Pong": ["demo:pong", "--steps", "60k"], "Hopper": ["demo:hopper", "--steps", "300k"]}


def measure(name, folder):
    seconds_for("collect", *JOBS[name], "-o", folder)
    verify = ["verify", folder, "--replay", "all", "--workers"]
    rounds = [(seconds_for(*verify, 1), seconds_for(*verify, 2)) for _ in range(ROUNDS)]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {one:.1f} s with one worker, {two:.1f} s with two, which is {one / two:.2f} times as fast")


if __name__ == "__main__":
    for name in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, folder)
