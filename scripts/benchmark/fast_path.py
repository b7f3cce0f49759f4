"""How much faster each MuJoCo task's rollout is on the fast path than through Gymnasium, on one core.

It also gives the share of its speed that the fast path keeps under `env.vary.model`, with all of its usual lanes.
"""

import itertools
import logging
import statistics
import time

from rollpack.collectors.mujoco import TASKS
from rollpack.collectors.trace import Trace
from rollpack.envs.mujoco.clock import stop_profiling_clock
from rollpack.recipes.request import ONLY_TASK, read_request
from rollpack.recipes.resolve import resolve

LANES = 32  # for both, so that they simulate the very same steps
# The ranges are narrow, so that episodes are as long, and contacts as many, as without them.
VARIED = {
    "env.vary.model.body_mass": {"log_uniform": [0.99, 1.01]},
    "env.vary.model.geom_friction": {"uniform": [0.99, 1.01]},
    "env.vary.model.actuator_gear": {"uniform": [0.99, 1.01]},
}


def timer(task, settings, lanes=None):
    recipe = read_request("random", {"env.id": task, "episodes": 1, **settings}).recipes[ONLY_TASK]
    plan = resolve(recipe).plans["default"]
    stop_profiling_clock()  # rollpack's workers do the same.
    lanes = lanes or plan.lanes
    rollout = plan.rollout(Trace.for_lanes(lanes))
    steps = rollout.play(map(plan.start_of, itertools.count()))

    def rate(count):
        started, before = time.process_time(), rollout.simulated_steps
        while rollout.simulated_steps - before < count:
            next(steps)
        return (rollout.simulated_steps - before) / (time.process_time() - started)

    rate(40 * lanes)  # past the first steps, which all lanes take in the air
    return rate


def main():
    logging.disable(logging.WARNING)
    for task in TASKS:
        fast, stock = timer(task, {}, LANES), timer(task, {"env.fast_path": False}, LANES)
        gain = statistics.median(fast(1280) / stock(1280) for _ in range(5))
        varied, plain = timer(task, VARIED), timer(task, {})
        kept = statistics.median(varied(2560) / plain(2560) for _ in range(11))
        print(f"{task}: {gain:.2f}x, and {kept:.0%} of that speed with a varied model", flush=True)


if __name__ == "__main__":
    main()
