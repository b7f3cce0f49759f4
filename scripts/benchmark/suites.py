"""Commands of many small parts: a suite of one-game tasks, many sources, and a simulation of JAT's Atari suite."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from commands import timed_collect

from rollpack.jobs.machine import usable_cores

REPEATS = 3
EIGHT_GAMES = 'policy = "demo:pong"\nenv.id = "atari_pong"\nepisodes = 1\n' + "".join(
    f"tasks.game{number}.seed = {number}\n" for number in range(8)
)
MANY_SOURCES = 'policy = "random"\nenv.id = "CartPole-v1"\n' + "".join(
    f"sources.source{number}.episodes = 1\n" for number in range(200)
)
JAT_TASKS, JAT_STEPS, JAT_TIME_LIMIT, NODE_CORES = 57, 500_000, 27_000, 64


def time_recipe(label, text, scratch):
    (scratch / "recipe.toml").write_text(text)
    runs = [timed_collect(scratch / "recipe.toml") for _ in range(REPEATS)]
    seconds, cpu_seconds, _ = map(statistics.median, zip(*runs, strict=True))
    busy = statistics.median(run.cpu_seconds / run.seconds / usable_cores() for run in runs)
    print(f"{label}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {busy:.0%} of the cores busy")


def game_lengths(random):
    """A task's usual game has 1,000 to 40,000 steps, evenly on a log scale. Its games vary by a factor of about 1.6."""
    usual = np.exp(random.uniform(np.log(1000), np.log(40_000)))
    return (usual * random.lognormal(0, 0.5, 2000)).clip(1, JAT_TIME_LIMIT).astype(int).tolist()


def simulate_jat(scratch):
    """The costs are those of the Nature CNN on Seaquest, on this machine."""
    from untrained import nature_cnn

    from rollpack.dataset.schema.budget import Budget
    from rollpack.jobs.sampled_costs import take_sample
    from rollpack.jobs.workers.planner import Planner
    from rollpack.jobs.workers.simulation import SimulatedSource, SimulatedTask, simulate
    from rollpack.recipes.request import ONLY_TASK, read_request
    from rollpack.recipes.resolve import resolve

    cv2.setNumThreads(1)
    recipe = read_request(nature_cnn(scratch / "policy", "atari_seaquest"), {"episodes": 1}).recipes[ONLY_TASK]
    started = time.perf_counter()
    resolved = resolve(recipe)
    preparing, maker = time.perf_counter() - started, resolved.makers["default"]
    costs = take_sample(maker, resolved.header, 10).costs
    print(f"{costs}, and {preparing:.1f} s to prepare a task")
    for seed in range(3):
        random, tasks = np.random.default_rng(seed), []
        for _ in range(JAT_TASKS):
            planner = Planner(Budget(steps=JAT_STEPS), {}, JAT_TIME_LIMIT)
            source = SimulatedSource(planner, maker.lanes, costs, game_lengths(random).__getitem__)
            tasks.append(SimulatedTask([source], preparing))
        outcome = simulate(tasks, NODE_CORES, update_seconds=1)
        kept = sum(task.sources[0].planner.steps for task in tasks) / outcome.steps
        print(f"JAT, simulated: {outcome.seconds:.0f} s, {outcome.busy_share:.0%} busy, {kept:.1%} of the steps kept")


def main():
    cases = {
        "games": lambda scratch: time_recipe("Eight one-game tasks", EIGHT_GAMES, scratch),
        "sources": lambda scratch: time_recipe("200 one-episode sources", MANY_SOURCES, scratch),
        "jat": simulate_jat,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[name](Path(scratch))


if __name__ == "__main__":
    main()
