"""Random transitions a second beside the peers, on one core in batches of 256; then memory, and opening time.

With --beyond-memory, it only compares sampling from memory, from the cache and from the shards, and needs no peers.
"""

import argparse
import io
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import torch
from PIL import Image

import rollpack

BATCH, REPEATS, SECONDS = 256, 5, 1.0
RANDOM = np.random.default_rng(0)

MEASURE_MEMORY = """
import sys, rollpack
sampler = rollpack.load(sys.argv[1], memory=int(sys.argv[2])).sampler(256)
for _ in range(100):
    next(sampler)
print(open("/proc/self/status").read())
"""


def rates_in_turn(draws):
    rates = {name: [] for name in draws}
    for _ in range(REPEATS):
        for name, draw in draws.items():
            draw()
            started, batches = time.perf_counter(), 0
            while time.perf_counter() - started < SECONDS:
                draw()
                batches += 1
            rates[name].append(batches * BATCH / (time.perf_counter() - started))
    return rates


def compare(title, draws):
    rates = rates_in_turn(draws)
    for name, own in rates.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(rates["rollpack"], own, strict=True))
        print(f"{title}, {name}: {statistics.median(own):,.0f} a second; rollpack is {ratio:.1f}x", flush=True)


def minari_reader(data, scratch):
    """Its reader gives whole episodes, so each transition costs one."""
    import minari
    from minari.data_collector import EpisodeBuffer

    os.environ["MINARI_DATASETS_PATH"] = str(scratch / "minari")
    columns = ("observations", "actions", "rewards", "terminations", "truncations")
    buffers = [EpisodeBuffer(**{name: getattr(episode, name) for name in columns}) for episode in data]
    spaces = {"observation_space": gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)}
    spaces["action_space"] = gymnasium.spaces.Discrete(18)
    dataset = minari.create_dataset_from_buffers("benchmark-v0", buffers, **spaces)

    def draw():
        chosen, counts = np.unique(
            RANDOM.choice(len(data), BATCH, p=data.lengths / data.total_steps), return_counts=True
        )
        pairs = []
        for episode, count in zip(dataset.iterate_episodes(chosen.tolist()), counts, strict=True):
            pairs.append(episode.observations[RANDOM.integers(len(episode), size=count)[:, None] + [0, 1]])
        return np.concatenate(pairs)

    return draw


def png_reader(data):
    """From memory, which flatters it."""
    images = []
    for stack in next(data.sampler(2000))["observations"]:
        Image.fromarray(np.ascontiguousarray(stack.transpose(1, 2, 0))).save(buffer := io.BytesIO(), "PNG")
        images.append(buffer.getvalue())
    return lambda: np.stack([Image.open(io.BytesIO(images[k])) for k in RANDOM.integers(len(images), size=2 * BATCH)])


def replay_buffers(data):
    import d3rlpy
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    whole = next(data.windows(data.total_steps, length=1, stride=1, columns=COLUMNS))
    arrays = {name: whole[name][:, 0] for name in COLUMNS}
    buffer = ReplayBuffer(storage=LazyTensorStorage(data.total_steps), batch_size=BATCH)
    buffer.extend(TensorDict({name: torch.from_numpy(array) for name, array in arrays.items()}, [data.total_steps]))
    flags = arrays["terminations"], arrays["truncations"] & ~arrays["terminations"]
    dataset = d3rlpy.dataset.MDPDataset(arrays["observations"], arrays["actions"], arrays["rewards"], *flags)
    return {"TorchRL": buffer.sample, "d3rlpy": lambda: dataset.sample_transition_batch(BATCH)}


COLUMNS = ["observations", "actions", "rewards", "next_observations", "terminations", "truncations"]


def peak_megabytes(folder, memory):
    status = subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, folder, str(memory)], text=True)
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000


def beyond_memory(folder, cache):
    """The cache's files have just been written, so the system still has them in memory."""
    started = time.perf_counter()
    rollpack.load(folder, memory=0, cache=cache).sampler(BATCH)
    unpacked = time.perf_counter()
    cached = rollpack.load(folder, memory=0, cache=cache).sampler(BATCH)
    reopened = time.perf_counter()
    megabytes = sum(path.stat().st_size for path in cache.iterdir()) / 1e6
    print(f"HalfCheetah: {megabytes:.0f} MB unpack in {unpacked - started:.2f} s", end=", ")
    print(f"and are checked and mapped again in {reopened - unpacked:.3f} s")
    rates = rates_in_turn(
        {
            "in memory": rollpack.load(folder).sampler(BATCH).__next__,
            "memory=0, with the cache": cached.__next__,
            "memory=0, without it": rollpack.load(folder, memory=0).sampler(BATCH).__next__,
        }
    )
    for name, own in rates.items():
        share = statistics.median(ours / held for ours, held in zip(own, rates["in memory"], strict=True))
        print(f"HalfCheetah, {name}: {statistics.median(own):,.0f} a second, {share:.1%} of the rate in memory")


def use_one_core():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beyond-memory", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if arguments.beyond_memory:
            mujoco = rollpack.collect("random", scratch / "mujoco", env="mujoco_halfcheetah", steps=1_000_000)
            use_one_core()
            beyond_memory(mujoco.path, scratch / "cache")
            return

        sets = {}
        for name, env, steps in [("atari", "atari_seaquest", 100_000), ("mujoco", "mujoco_halfcheetah", 1_000_000)]:
            sets[name] = rollpack.collect("random", scratch / name, env=env, steps=steps)
            rollpack.collect("random", scratch / f"{name}-tenth", env=env, steps=steps // 10)
        rollpack.collect("random", scratch / "many", env="CartPole-v1", episodes=2000, settings={"run.shard_mb": 1e-6})

        use_one_core()
        atari, mujoco = sets.values()
        peers = {"Minari": minari_reader(atari, scratch), "PNG": png_reader(atari)}
        compare("Seaquest", {"rollpack": atari.sampler(BATCH).__next__, **peers})
        compare("HalfCheetah", {"rollpack": mujoco.sampler(BATCH).__next__, **replay_buffers(mujoco)})
        beyond_memory(mujoco.path, scratch / "cache")
        for name, memory in [("atari", 2**30), ("mujoco", 2**20)]:
            small, large = (peak_megabytes(scratch / each, memory) for each in (f"{name}-tenth", name))
            print(f"{name}, memory={memory:,}: {small:.0f} MB, and {large:.0f} MB at ten times the size")
        started = time.perf_counter()
        rollpack.load(scratch / "many")
        print(f"{len(os.listdir(scratch / 'many/shards')):,} shards open in {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
