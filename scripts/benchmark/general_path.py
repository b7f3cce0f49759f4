"""A whole command on a plain Gymnasium environment, against a bare loop on each core that stores nothing."""

import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium
from commands import timed_collect

from rollpack.run.machine import usable_cores

REPEATS, BARE_SECONDS, JOB_SECONDS = 3, 5, 60


def bare_rate(env_id):
    """The actions are drawn beforehand, and one environment is reset again and again."""
    env = gymnasium.make(env_id)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(1000)]
    started, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < BARE_SECONDS:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        steps += len(actions)
    return steps / seconds


def main():
    cores = usable_cores()
    for env_id in sys.argv[1:] or ("Pendulum-v1", "CartPole-v1"):
        speeds, shares = [], []
        for _ in range(REPEATS):
            with ProcessPoolExecutor(cores) as pool:
                bare = sum(pool.map(bare_rate, [env_id] * cores))
            job = timed_collect("random", "--env", env_id, "--steps", round(JOB_SECONDS * (speeds or [bare / 2])[-1]))
            speeds.append(job.steps / job.seconds)
            shares.append(speeds[-1] / bare)
        each = ", ".join(f"{share:.0%}" for share in shares)
        print(f"{env_id}: {statistics.median(speeds):,.0f} steps a second, {statistics.median(shares):.0%} ({each})")


if __name__ == "__main__":
    main()
