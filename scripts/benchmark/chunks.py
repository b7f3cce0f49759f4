"""Samples a second with chunks of actions and a history of pictures, beside LeRobotDataset, on one core.

It needs LeRobot, and Meta-World unless it is given a dataset. LeRobot's own writer stores the same pictures. Each
reader delivers whole batches as torch tensors. rollpack's time includes a conversion to LeRobot's dtype, and a copy
that puts the channels first, as LeRobot has them.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "SVT_LOG": "1"}

import datasets
import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.import_utils import get_safe_default_video_backend

import rollpack

# A frame that a batch has twice is decoded once. That is rare in a real dataset, and small batches keep it rare here.
BATCH, HORIZON, HISTORY = 32, 16, 1
FPS, REPEATS, SECONDS = 80, 5, 1.0
NAME = "local/benchmark"
RANDOM = np.random.default_rng(0)


def collected(folder, size):
    settings = {"env.stop_on": "success", "record.pixels.camera": ["corner2", "gripperPOV"], "record.pixels.size": size}
    return rollpack.collect("expert", folder, env="metaworld_pick_place", episodes=20, settings=settings)


def write_with_lerobot(data, folder, kind):
    """`kind` is "video", for its default codec, or "image", for a PNG in each row of its Parquet files."""
    specs = data.specs
    features = {
        "observation.state": {"dtype": "float32", "shape": specs["observations"].shape, "names": None},
        "action": {"dtype": "float32", "shape": specs["actions"].shape, "names": None},
    }
    for camera, spec in specs["pixels"].items():
        names = ["height", "width", "channels"]
        features[f"observation.images.{camera}"] = {"dtype": kind, "shape": spec.shape, "names": names}
    writer = LeRobotDataset.create(NAME, FPS, features, root=folder, use_videos=kind == "video")
    for episode in data:
        for step, action in enumerate(episode.actions):
            frame = {f"observation.images.{camera}": frames[step] for camera, frames in episode.pixels.items()}
            writer.add_frame({**frame, "observation.state": episode.observations[step], "action": action, "task": "-"})
        writer.save_episode(parallel_encoding=False)
    writer.finalize()


def lerobot_reader(folder, cameras, backend):
    """It asks for a whole batch at once, as a DataLoader does. Only videos can be had as uint8."""
    states = ["observation.state", *(f"observation.images.{camera}" for camera in cameras)]
    deltas = {key: [step / FPS for step in range(-HISTORY, 1)] for key in states}
    deltas["action"] = [step / FPS for step in range(HORIZON)]
    dataset = LeRobotDataset(NAME, root=folder, delta_timestamps=deltas, video_backend=backend, return_uint8=True)

    def draw():
        batch = torch.utils.data.default_collate(
            dataset.__getitems__(RANDOM.integers(len(dataset), size=BATCH).tolist())
        )
        return [batch[key] for key in states[1:]]

    return draw


def rollpack_reader(data, dtype):
    sampler = data.sampler(BATCH, action_horizon=HORIZON, history=HISTORY)

    def draw():
        batch = torch.utils.data.default_convert(next(sampler))
        pictures = [frames.movedim(-1, 2).contiguous() for frames in batch["pixels"].values()]
        return pictures if dtype == torch.uint8 else [frames.to(dtype).div_(255) for frames in pictures]

    return draw


def rate(draw):
    """Samples for each second of the processor's time, in all threads."""
    started, batches = time.process_time(), 0
    while time.process_time() - started < SECONDS:
        draw()
        batches += 1
    return batches * BATCH / (time.process_time() - started)


def compare(title, theirs, loaded):
    pictures = theirs()
    readers = {name: rollpack_reader(data, pictures[0].dtype) for name, data in loaded.items()}
    for ours in readers.values():
        assert [(each.shape, each.dtype) for each in ours()] == [(each.shape, each.dtype) for each in pictures]
    readers = {"LeRobot": theirs, **readers}
    rounds = [{name: rate(draw) for name, draw in readers.items()} for _ in range(REPEATS)]
    for name in readers:
        speed = statistics.median(rates[name] for rates in rounds)
        ratio = statistics.median(rates[name] / rates["LeRobot"] for rates in rounds)
        print(f"{title}, as {pictures[0].dtype}, {name}: {speed:,.0f} a second, {ratio:.1f}x", flush=True)


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", nargs="?", help="A dataset with a list of cameras, in place of a new one")
    parser.add_argument("--size", type=int, default=128, help="The side of a new dataset's pictures")
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        datasets.config.HF_DATASETS_CACHE = scratch / "cache"
        data = rollpack.load(arguments.dataset) if arguments.dataset else collected(scratch / "data", arguments.size)
        for kind in ("video", "image"):
            write_with_lerobot(data, scratch / kind, kind)
        cached = rollpack.load(data.path, cache=scratch / "unpacked", cache_images=True)
        cached.sampler(BATCH, action_horizon=HORIZON)  # This fills the cache.
        loaded = {"rollpack from shards": data, "rollpack from its cache": cached}
        cameras = data.specs["pixels"]
        print(f"{data.total_steps:,} steps of", ", ".join(f"{name} {spec.shape}" for name, spec in cameras.items()))
        folders = {"shards": data.path, **{name: scratch / name for name in ("unpacked", "video", "image")}}
        print(", ".join(f"{name}: {megabytes(folder):.1f} MB" for name, folder in folders.items()))

        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        torch.set_num_threads(1)
        # The default is TorchCodec, which is the faster, wherever that can be loaded.
        for backend in dict.fromkeys([get_safe_default_video_backend(), "pyav"]):
            compare(f"Videos by {backend}", lerobot_reader(scratch / "video", cameras, backend), loaded)
        compare("Pictures in Parquet", lerobot_reader(scratch / "image", cameras, "pyav"), loaded)


if __name__ == "__main__":
    main()
