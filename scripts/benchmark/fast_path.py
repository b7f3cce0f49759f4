"""How much faster each MuJoCo task's rollout is on the fast path than through Gymnasium, on one core."""

import itertools
import logging
import statistics
import time

from rollpack.collectors.mujoco import TASKS
from rollpack.collectors.trace import Trace
from rollpack.recipes.request import ONLY_TASK, read_request
from rollpack.recipes.resolve import resolve

LANES = 32  # for both, so that they simulate the very same steps


def timer(task, fast):
    recipe = read_request("random", {"env.id": task, "env.fast_path": fast, "episodes": 1}).recipes[ONLY_TASK]
    plan = resolve(recipe).plans["default"]
    rollout = plan.rollout(Trace.for_lanes(LANES))
    steps = rollout.play(map(plan.start_of, itertools.count()))

    def rate(count):
        started, before = time.perf_counter(), rollout.simulated_steps
        while rollout.simulated_steps - before < count:
            next(steps)
        return (rollout.simulated_steps - before) / (time.perf_counter() - started)

    rate(40 * LANES)  # past the first steps, which all lanes take in the air
    return rate


def main():
    logging.disable(logging.WARNING)
    for task in TASKS:
        fast, stock = timer(task, True), timer(task, False)
        print(f"{task}: {statistics.median(fast(1280) / stock(1280) for _ in range(5)):.2f}x", flush=True)


if __name__ == "__main__":
    main()
