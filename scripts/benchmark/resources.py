"""Size on disk, memory, scaling with the number of episodes, and waste on JAT's job. Linux only."""

import argparse
import io
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import large_episode
import numpy as np
from PIL import Image

import rollpack

# A game of Superman lasts until it is won, so under random play every lane reaches the limit of 27,000 steps.
LONG_GAMES = ["random", "--env", "atari_superman", "--set", "env.max_episode_steps=27000"]
# As many steps in less time.
QUICK = ["--set", "env.frame_skip=1"]


def collect(folder, *arguments):
    """The seconds that it took, the largest worker's peak memory in MB, and the steps simulated."""
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "rollpack", "collect", *map(str, arguments), "-o", folder]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    while process.poll() is None:
        with suppress(OSError, TypeError):
            # Each thread lists only the children that it has started.
            lists = Path(f"/proc/{process.pid}/task").glob("*/children")
            for child in " ".join(path.read_text() for path in lists).split():
                peak = max(peak, int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child}/status").read_text())[1]))
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{command} failed")
    simulated = re.search(r"([\d,]+) steps simulated", process.stdout.read())
    return time.perf_counter() - started, peak / 1000, int(simulated[1].replace(",", "")) if simulated else 0


def png_bytes(stack):
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(stack.transpose(1, 2, 0))).save(buffer, "PNG")
    return buffer.tell()


def size(scratch):
    for game in ("pong", "breakout", "mspacman", "seaquest", "enduro"):
        sizes = {}
        for compression in ("gzip", "zstd"):
            folder = scratch / f"{game}-{compression}"
            collect(folder, "random", "--env", f"atari_{game}", "--steps", 10_000, "--compression", compression)
            data = rollpack.load(folder)
            sizes[compression] = sum(f.stat().st_size for f in folder.rglob("*") if f.is_file()) / data.total_steps
        png = np.mean([png_bytes(stack) for stack in next(data.sampler(500))["observations"]])
        ours = ", ".join(f"{name} {each:.0f} ({png / each:.1f}x)" for name, each in sizes.items())
        print(f"{game}: bytes a step: PNG {png:.0f}, {ours}", flush=True)


def memory(scratch):
    cases = [(16, 16, [], 64), (4, 4, QUICK, 64), (40, 4, QUICK, 64), (4, 4, QUICK, 4), (40, 4, QUICK, 4)]
    for games, lanes, options, shard_mb in cases:
        flags = [*options, "--episodes", games, "--workers", 1, "--set", f"run.lanes={lanes}"]
        folder = scratch / f"{games}-{shard_mb}"
        _, peak, _ = collect(folder, *LONG_GAMES, *flags, "--set", f"run.shard_mb={shard_mb}")
        steps = rollpack.load(folder).total_steps
        print(f"{games} games, {steps:,} steps, {lanes} lanes, {shard_mb} MB shards: {peak:.0f} MB", flush=True)


def episode(scratch):
    for floats in (False, True):
        for length in (400, 4000):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                print(f"{'nested float32' if floats else 'uint8'} images, {length * 786_432 / 1e9:.1f} GB:")
                for name, arguments in large_episode.commands(Path(folder), length, floats).items():
                    peak, seconds = large_episode.peak_and_seconds(*arguments)
                    print(f"  {name}: {peak:.0f} MB, {seconds:.0f} s", flush=True)


def scaling(scratch):
    for episodes in (100_000, 1_000_000):
        folder = scratch / f"short-{episodes}"
        arguments = ["random", "--env", "CartPole-v1", "--set", "env.max_episode_steps=5", "--episodes"]
        seconds, peak, _ = collect(folder, *arguments, episodes)
        growing, _, _ = collect(folder, *arguments, episodes + 1)
        started = time.perf_counter()
        rollpack.load(folder)
        loading = time.perf_counter() - started
        print(f"{episodes:,} episodes: {seconds:.1f} s, {peak:.0f} MB; one more {growing:.1f} s; load {loading:.2f} s")


def waste(scratch):
    _, _, simulated = collect(scratch / "jat", *LONG_GAMES, *QUICK, "--steps", 500_000, "--workers", 16)
    data = rollpack.load(scratch / "jat")
    print(f"16 workers: kept {len(data)} games, {data.total_steps:,} of {simulated:,} steps", flush=True)


def main():
    parts = {part.__name__: part for part in (size, memory, episode, scaling, waste)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
