"""Pushes a dataset of 30,000 shards to the tests' Hub, which allows 10,000 files in a folder, and loads it back."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from hub_server import Hub

import rollpack

LOAD = "import rollpack; data = rollpack.load('hf:lab/many'); [episode.rewards for episode in data]; print(data.digest)"


def timed(label, *arguments, **options):
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, *map(str, arguments)], text=True, **options)
    print(f"{label}: {time.perf_counter() - started:.0f} s", flush=True)
    return output


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=30_000)
    count = parser.parse_args().shards
    with tempfile.TemporaryDirectory() as scratch:
        folder, hub = Path(scratch, "data"), Hub(Path(scratch, "cache"))
        job = ["random", "--env", "CartPole-v1", "--episodes", count, "--set", "run.shard_mb=1e-6"]
        timed("Collecting", "-m", "rollpack", "collect", *job, "-o", folder)
        timed("Pushing", "-m", "rollpack", "push", folder, "lab/many", env=hub.environment)
        digest = timed("Loading", "-c", LOAD, env=hub.environment).strip()
        shards = sum(name.startswith("shards/") for name in hub.repositories["lab/many"].files)
        if shards < count or digest != rollpack.load(folder).digest:
            sys.exit(f"The Hub has {shards:,} shards, which load with the digest {digest}")
        print(f"{shards:,} shards came back with the dataset's digest")
