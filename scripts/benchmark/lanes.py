"""Pong on one core with few lanes or many, as a share of the bare emulator. Start-up is left out.

The two take turns every half second, with the same actions, so that a change in the machine's speed affects both.
"""

import itertools
import statistics
import tempfile
import time

import cv2

import rollpack
from rollpack.collectors.trace import Trace
from rollpack.recipes.request import ONLY_TASK, read_request
from rollpack.recipes.resolve import resolve

TURNS, TURN_SECONDS, FRAME_SKIP = 40, 0.5, 4


def bare_steps(data):
    """Each item is one step of the emulator."""
    env = data.make_env().unwrapped
    for episode in itertools.cycle(data):
        env.reset(seed=episode.seed)
        emulator = env._simulator.backend(0)
        choices = emulator.getMinimalActionSet()
        for action in [choices[action] for action in episode.actions]:
            for _ in range(FRAME_SKIP):
                emulator.act(action)
            yield


def rate(steps):
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < TURN_SECONDS:
        next(steps)
        count += 1
    return count / seconds


def main():
    cv2.setNumThreads(1)
    plan = resolve(read_request("demo:pong", {"episodes": 1}).recipes[ONLY_TASK]).plans["default"]
    with tempfile.TemporaryDirectory() as folder:
        bare = bare_steps(rollpack.collect("demo:pong", folder, episodes=2).select(["actions"]))
        for lanes in (1, 2, 4, 16):
            ours = plan.rollout(Trace.for_lanes(lanes)).play(map(plan.start_of, itertools.count()))
            next(ours), next(bare)  # The first step also makes the emulators.
            turns = [(lanes * rate(ours), rate(bare)) for _ in range(TURNS)]
            speed, bare_speed = map(statistics.mean, zip(*turns, strict=True))
            print(f"{lanes} lanes: {speed:,.0f} steps a second, {speed / bare_speed:.0%} of {bare_speed:,.0f}")


if __name__ == "__main__":
    main()
