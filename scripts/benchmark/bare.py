"""Replays a dataset's actions on the bare simulator, and prints its steps a second. Resets are not timed.

python bare.py DATASET SECONDS
"""

import sys
import time

import mujoco

import rollpack
from rollpack.envs.mujoco.clock import stop_profiling_clock
from rollpack.envs.mujoco.fast_path import skip_impossible_contacts


def main():
    data = rollpack.load(sys.argv[1]).select(["actions"])
    env = data.make_env().unwrapped
    if hasattr(env, "model"):  # rollpack's workers do the same.
        stop_profiling_clock()
        skip_impossible_contacts(env.model)
    print("ready", flush=True)
    sys.stdin.readline()
    steps, seconds = 0, 0.0
    for episode in data:
        env.reset(seed=episode.seed)
        if hasattr(env, "model"):
            model, state, controls, frames = env.model, env.data, env.data.ctrl, env.frame_skip
            actions = list(episode.actions.astype(float))
            started = time.perf_counter()
            for action in actions:
                controls[...] = action
                mujoco.mj_step(model, state, frames)
        else:
            emulator = env._simulator.backend(0)
            choices = emulator.getMinimalActionSet()
            actions = [choices[action] for action in episode.actions.repeat(4)]
            started = time.perf_counter()
            for action in actions:
                emulator.act(action)
        steps, seconds = steps + len(episode), seconds + time.perf_counter() - started
        if seconds >= float(sys.argv[2]):
            break
    print(steps / seconds)


if __name__ == "__main__":
    main()
