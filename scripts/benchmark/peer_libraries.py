"""Minari's DataCollector and EnvPool, around the traced policy that peer_sample_factory.py has saved."""

import os

import envpool
import gymnasium
import numpy as np
import torch
from timing import main, rate


def lean_policy(workload, rows, arguments):
    extras = {"state_size": ""}
    traced = torch.jit.freeze(torch.jit.load(arguments.scratch / f"{workload.task}.pt", _extra_files=extras).eval())
    state = torch.zeros(rows, int(extras["state_size"]))

    def act(observations, ended):
        nonlocal state
        if state.shape[1] > 1 and ended.any():
            state[torch.from_numpy(ended)] = 0
        actions, state = traced(torch.from_numpy(observations), state)
        return actions.numpy()

    return act


def minari(workload, _experiment, arguments):
    os.environ["MINARI_DATASETS_PATH"] = str(arguments.scratch / f"minari-{os.getpid()}")
    from minari import DataCollector

    if workload.atari:
        options = {"game": workload.task.removeprefix("atari_"), "frameskip": 1, "repeat_action_probability": 0}
        gymnasium.register("GameNoFrameskip-v4", "ale_py.env:AtariEnv", kwargs=options)
        env = gymnasium.make("GameNoFrameskip-v4", obs_type="grayscale")
        env = gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(env), 4)
    else:
        env = gymnasium.make(workload.gymnasium_id)
    env = DataCollector(env)
    observation, ended = env.reset(seed=0)[0], np.zeros(1, bool)
    act = lean_policy(workload, 1, arguments)

    def step():
        nonlocal observation
        observation, _, terminated, truncated, _ = env.step(act(observation[None], ended)[0])
        ended[0] = terminated or truncated
        if ended[0]:  # without a seed, which would reload an Atari ROM
            observation = env.reset(options={"minari_autoseed": False})[0]

    return rate(step, 1, arguments, finish=env._flush_to_storage)


def envpool_batched(workload, _experiment, arguments):
    torch.set_num_threads(arguments.threads if workload.atari else 1)
    lanes = (16 if workload.atari else 128) * arguments.threads
    pool = envpool.make(workload.gymnasium_id, "gymnasium", num_envs=lanes, num_threads=arguments.threads)
    observations, ended = pool.reset()[0], np.zeros(lanes, bool)
    act = lean_policy(workload, lanes, arguments)

    def step():
        nonlocal observations, ended
        observations, _, terminated, truncated, _ = pool.step(act(observations, ended))
        ended = terminated | truncated

    return rate(step, lanes, arguments)


if __name__ == "__main__":
    main({"minari": minari, "envpool": envpool_batched})
