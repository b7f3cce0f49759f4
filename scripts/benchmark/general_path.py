"""A whole command on a plain Gymnasium environment, against a bare loop on each core that stores nothing."""

import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium
from commands import timed_collect

from rollpack.envs.gymnasium_simulator import with_quick_action_check
from rollpack.run.machine import usable_cores

REPEATS, BARE_SECONDS, JOB_SECONDS = 3, 5, 60


def bare_rate(env_id, checks_quickly):
    """The actions are drawn beforehand, and one environment is reset again and again."""
    env = gymnasium.make(env_id)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(1000)]
    if checks_quickly and isinstance(env.action_space, gymnasium.spaces.Discrete):
        env, actions = with_quick_action_check(env), list(map(int, actions))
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
        speeds, shares = [], {"the bare loop": [], "one with rollpack's check of actions": []}
        for _ in range(REPEATS):
            with ProcessPoolExecutor(cores) as pool:
                bare = [sum(pool.map(bare_rate, [env_id] * cores, [quick] * cores)) for quick in (False, True)]
            steps = round(JOB_SECONDS * (speeds[-1] if speeds else bare[0] / 2))
            job = timed_collect("random", "--env", env_id, "--steps", steps)
            speeds.append(job.steps / job.seconds)
            for own, rate in zip(shares.values(), bare, strict=True):
                own.append(speeds[-1] / rate)
        print(f"{env_id}: {statistics.median(speeds):,.0f} steps a second")
        for loop, own in shares.items():
            print(f"  {statistics.median(own):.0%} of {loop} ({', '.join(f'{share:.0%}' for share in own)})")


if __name__ == "__main__":
    main()
