"""Where a step's time goes on one core, and what the incremental convolutions save on games that move more or less."""

import collections
import itertools
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import cv2
import mujoco
import numpy as np
from workloads import WORKLOADS

import rollpack
from rollpack.collectors.recorder import Recorder
from rollpack.collectors.trace import Trace
from rollpack.envs.atari import Game
from rollpack.envs.atari_screens import ChangingScreens
from rollpack.envs.mujoco.clock import stop_profiling_clock
from rollpack.policies.acting.tiles import TiledNetwork
from rollpack.policies.runtime.engines import cpu_network
from rollpack.policies.runtime.on_onnxruntime import OnnxNetwork
from rollpack.policies.sample_factory.builtin import build_graph
from rollpack.recipes.request import ONLY_TASK, read_request
from rollpack.recipes.resolve import resolve

SECONDS = 10
PARTS = {
    "emulation and screens": (Game, "step"),
    "Atari resets": (Game, "reset"),
    "pooling and resizing": (ChangingScreens, "frames"),
    "mj_step": (mujoco, "mj_step"),
    "network": (TiledNetwork, "__call__"),
    "compressing and hashing": (Recorder, "record"),
}


def episode_maker(policy):
    return resolve(read_request(policy, {"episodes": 1}).recipes[ONLY_TASK]).plans["default"]


def breakdown(name, policy):
    spent, nested = collections.Counter(), [0.0]

    def timed(label, function):
        def wrapper(*arguments):
            nested.append(0.0)
            started = time.perf_counter()
            result = function(*arguments)
            seconds = time.perf_counter() - started
            spent[label] += seconds - nested.pop()
            nested[-1] += seconds
            return result

        return wrapper

    plan = episode_maker(policy)
    rollout = plan.rollout(Trace.for_lanes(plan.lanes))
    steps = rollout.play(map(plan.start_of, itertools.count()))
    next(steps)  # The first step also makes the simulators.
    with ExitStack() as patches:
        for label, (owner, method) in PARTS.items():
            patches.enter_context(mock.patch.object(owner, method, timed(label, getattr(owner, method))))
        started, before = time.perf_counter(), rollout.simulated_steps
        while (seconds := time.perf_counter() - started) < SECONDS:
            next(steps)
    parts = {"all": seconds, **spent, "the rest": seconds - spent.total()}
    count = rollout.simulated_steps - before
    print(f"{name}, µs a step:", ", ".join(f"{label} {1e6 * each / count:.0f}" for label, each in parts.items()))


def convolutions(policy, scratch):
    plan = episode_maker(policy)
    saved, layout = plan.policies[0].policy, plan.layout
    graph = build_graph(saved.architecture, saved.weights, layout.observation_space, layout.action_space, frozenset())
    films = {"noise": np.random.default_rng(0).integers(256, size=(50, 4, 84, 84), dtype=np.uint8)}
    for game in ("breakout", "seaquest", "enduro"):
        films[game] = rollpack.collect("random", scratch / game, env=f"atari_{game}", episodes=1)[0].observations
    for name, film in films.items():
        batches = [{"observations": film.take(np.arange(16) * 7 + step, axis=0, mode="wrap")} for step in range(40)]
        networks = {"whole": OnnxNetwork(graph), "incremental": cpu_network(graph)}
        times = collections.defaultdict(list)
        for label, network in [*networks.items()] * 5:
            started = time.perf_counter()
            for batch in batches:
                network(batch)
            times[label].append((time.perf_counter() - started) / (16 * len(batches)))
        print(
            f"Nature CNN on {name}, µs a row:", {label: round(1e6 * np.median(each)) for label, each in times.items()}
        )


def main(sample_factory_python=".venv-sf/bin/python"):
    cv2.setNumThreads(1)
    stop_profiling_clock()  # rollpack's workers do the same.
    with tempfile.TemporaryDirectory() as temporary:
        scratch, peer = Path(temporary), Path(__file__).with_name("peer_sample_factory.py")
        for name in ("halfcheetah", "hopper", "breakout"):
            subprocess.run([sample_factory_python, peer, "prepare", name, scratch], check=True, capture_output=True)
            breakdown(name, WORKLOADS[name].experiment(scratch))
        convolutions(WORKLOADS["breakout"].experiment(scratch), scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
