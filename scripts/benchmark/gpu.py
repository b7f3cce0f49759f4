"""Atari jobs with the Nature CNN and the IMPALA ResNet on a GPU, as shares of the bare emulator's speed on all cores.

A job's speed is its steps over the time from the first step to the end. It is given with start-up too.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import untrained
from collect import HERE, together

import rollpack
from rollpack.run import gpus
from rollpack.run.machine import usable_cores
from rollpack.run.work import Work

GAME, BARE_SECONDS = "atari_seaquest", 3
NETWORKS = {"Nature CNN": untrained.nature_cnn, "IMPALA ResNet": untrained.resnet}


def timed_job(policy, output, episodes, settings):
    """Steps a second: of the workers while they collect, and of the whole job."""
    works, finish = [], Work.finish

    def noting_the_time(work):
        finish(work)
        works.append((work.progress, time.monotonic()))

    Work.finish, started = noting_the_time, time.monotonic()
    try:
        data = rollpack.collect(policy, output, episodes=episodes, device="cuda", settings=settings)
    finally:
        Work.finish = finish
    steps, seconds = data.lengths.sum(), time.monotonic() - started
    progress, ended = max(works, key=lambda work: work[0].simulated_steps)  # The others are checks.
    return steps / (ended - progress.first_step_at), steps / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episode-steps", type=int, default=500)
    parser.add_argument("--games-per-core", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--stand-in", metavar="MS", help="in the GPU's place, sleep this many milliseconds for a tile")
    arguments = parser.parse_args()
    cores, networks, common = usable_cores(), NETWORKS, {"env.max_episode_steps": arguments.episode_steps}
    variants = {
        "defaults": {},
        "one worker for each core": {"run.workers": cores},
        "three for each core": {"run.workers": 3 * cores},
    }
    if arguments.stand_in:
        gpus.listed_gpus = lambda _choice: ["cpu:0"]
        os.environ["TILE_MILLISECONDS"] = arguments.stand_in
        networks, common["imports"] = {"A stand-in that sleeps": untrained.nature_cnn}, [str(HERE / "sleeping_gpu.py")]
    else:
        variants |= {"tile 64": {"tile": 64}, "tile 256": {"tile": 256}, "tf32": {"tf32": True}}
    print(f"{cores} cores, with {arguments.games_per_core} games each")
    for name, write_experiment in networks.items():
        for variant, settings in list(variants.items()) * arguments.repeats:
            with tempfile.TemporaryDirectory() as scratch:
                policy, output = write_experiment(Path(scratch, "policy"), GAME), Path(scratch, "data")
                speed, with_start_up = timed_job(policy, output, arguments.games_per_core * cores, common | settings)
                bare = together([sys.executable, HERE / "bare.py", output, BARE_SECONDS], cores)
            print(
                f"{name}, {variant}: {speed:,.0f} steps a second, which is {speed / bare:.0%} of the bare "
                f"emulator's {bare:,.0f}, or {with_start_up / bare:.0%} with start-up",
                flush=True,
            )


if __name__ == "__main__":
    main()
