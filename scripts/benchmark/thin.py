"""The size of thin files, and the time to expand them beside the time to collect."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import rollpack

PICTURES = ["--set", "record.pixels=true"]
JOBS = {
    "Pong, bundled CNN": ["demo:pong", "--steps", "60k"],
    "Pong, bundled CNN, deterministic": ["demo:pong", "--steps", "60k", "--deterministic"],
    "Seaquest, random play": ["random", "--env", "atari_seaquest", "--steps", "60k"],
    "Hopper, bundled GRU, with pixels": ["demo:hopper", "--episodes", "4", *PICTURES],
    "Hopper, bundled GRU": ["demo:hopper", "--steps", "300k"],
}


def seconds_for(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "rollpack", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


def measure(name, scratch, rounds):
    collecting, expanding = [], []
    for number in range(rounds):
        original, thin, again = (scratch / f"{kind}{number}" for kind in ("original", "thin", "again"))
        collecting.append(seconds_for("collect", *JOBS[name], "-o", original))
        seconds_for("export", original, "--to", "thin", "-o", thin)
        expanding.append(seconds_for("import", thin, "-o", again))
    data = rollpack.load(again)
    if data.digest != rollpack.load(original).digest:
        sys.exit(f"{name} has expanded to another digest")
    shard_bytes = sum(path.stat().st_size for path in original.glob("shards/*"))
    sizes = [f"{size / data.total_steps:,.1f}" for size in (shard_bytes, thin.stat().st_size)]
    times = [f"{statistics.median(seconds):.1f}" for seconds in (collecting, expanding)]
    print("|", " | ".join([name, f"{data.total_steps:,}", *sizes, *times]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| Dataset | Steps | Bytes a step in shards | In the thin file | Seconds to collect | To expand |")
    for name in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, Path(scratch), rounds)
