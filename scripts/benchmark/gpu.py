"""Short Atari jobs with the Nature CNN and the ResNet: without a GPU, and then with one in tiles of three sizes."""

import argparse
import tempfile
import time
from pathlib import Path

import untrained

import rollpack
from rollpack.run import gpus
from rollpack.run.machine import usable_cores

GAME, LANES = "atari_seaquest", 16
NETWORKS = {"Nature CNN": untrained.nature_cnn, "ResNet": untrained.resnet}
RUNS = [("cpu", 16), ("cuda", 16), ("cuda", 64), ("cuda", 256)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episode-steps", type=int, default=400)
    parser.add_argument("--stand-in", action="store_true", help="try this script out with the CPU in the GPU's place")
    arguments = parser.parse_args()
    if arguments.stand_in:
        gpus.listed_gpus = lambda _choice: ["cpu:0"]
    cores = usable_cores()
    print(f"{cores} cores, with {LANES} games each. The times include start-up.")
    for name, write_experiment in NETWORKS.items():
        with tempfile.TemporaryDirectory() as scratch:
            policy = write_experiment(Path(scratch, "policy"), GAME)
            for device, tile in RUNS:
                settings = {"tile": tile, "env.max_episode_steps": arguments.episode_steps}
                output, started = Path(scratch, f"{device}-{tile}"), time.perf_counter()
                data = rollpack.collect(policy, output, episodes=LANES * cores, device=device, settings=settings)
                seconds = time.perf_counter() - started
                speed = data.lengths.sum() / seconds
                print(f"{name}, {device}, tile {tile}: {speed:,.0f} steps a second, in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
