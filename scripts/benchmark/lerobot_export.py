"""The time, size and memory of a LeRobot export, beside LeRobot's own writer. It needs LeRobot and Meta-World.

Both write the same features as AV1 at LeRobot's default quality, each in a process of its own. The clock leaves out
imports. LeRobot is handed each episode in memory, while rollpack's time includes unpacking its shards. Linux only.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import rollpack

CAMERAS = ["corner2", "gripperPOV"]
# Each has the size of its pictures, and the number of episodes to write.
WORKLOADS = {"none": (None, 400), "128": ([128, 128], 40), "256": ([256, 256], 20), "640": ([480, 640], 10)}
# LeRobot can encode frames as they come, or save them as PNG files first. The faster way counts.
LEROBOT_SETTINGS = {
    "LeRobot, streaming": {"streaming_encoding": True, "encoder_drop_on_full": False},
    "LeRobot, by PNG": {"image_writer_threads": 4 * len(CAMERAS)},
}
ADDED_BY_LEROBOT = ("timestamp", "frame_index", "episode_index", "index", "task_index")
# Drawing takes far longer than encoding, so a few episodes are repeated.
DRAWN_EPISODES = 2


def demonstrations(folder, size, episodes):
    if not (folder / "data").exists():
        settings = {"env.stop_on": "success", "record.pixels": {"size": size, "camera": CAMERAS} if size else False}
        options = {"env": "metaworld_pick_place", "episodes": DRAWN_EPISODES, "settings": settings}
        drawn = rollpack.collect("expert", folder / "drawn", **options)
        fields = ("observations", "actions", "rewards", "terminations", "truncations", "pixels", "instruction")
        own = [{field: getattr(episode, field) for field in fields} for episode in drawn]
        repeated = (own[number % DRAWN_EPISODES] for number in range(episodes))
        rollpack.write(repeated, folder / "data", env="metaworld_pick_place")
    return rollpack.load(folder / "data")


@contextmanager
def counted(totals):
    """Adds the seconds on the clock, and those of all cores together."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    yield
    totals += [time.perf_counter() - wall, sum(os.times()[:4]) - cpu]


def write_with_rollpack(data, output, totals):
    import av  # noqa: F401
    import pyarrow.parquet

    import rollpack.formats.lerobot

    pyarrow.array([""])  # This imports pandas, where that is installed.
    with counted(totals):
        rollpack.export(data, output, "lerobot")


def write_with_lerobot(data, output, totals, settings):
    from lerobot.datasets import LeRobotDataset

    info = json.loads((output.with_name("rollpack") / "meta/info.json").read_text())
    features = {
        key: {"dtype": feature["dtype"], "shape": tuple(feature["shape"]), "names": feature["names"]}
        for key, feature in info["features"].items()
        if key not in ADDED_BY_LEROBOT
    }
    with counted(totals):
        dataset = LeRobotDataset.create("local/benchmark", info["fps"], features, root=output, **settings)
    for episode in data:
        columns = {f"observation.images.{name}": pictures for name, pictures in (episode.pixels or {}).items()}
        columns |= dict.fromkeys(["observation.state", "observation.environment_state"], episode.observations)
        columns |= {"action": episode.actions, "next.reward": episode.rewards[:, None]}
        columns["next.done"] = (episode.terminations | episode.truncations)[:, None]
        with counted(totals):
            for step in range(episode.length):
                dataset.add_frame({key: columns[key][step] for key in features} | {"task": episode.instruction})
            dataset.save_episode()
    with counted(totals):
        dataset.finalize()


def megabytes_of_tree(pid, field="Rss"):
    """The memory of a process and its descendants. What they share counts once."""
    with suppress(OSError, TypeError):
        own = int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) / 1000
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
        return own + sum(megabytes_of_tree(child, "Private_Dirty") for child in children.split())
    return 0


def measure(writer, folder):
    """The seconds on the clock and of the cores, the megabytes written, and the peak of memory."""
    output = folder / writer
    shutil.rmtree(output, ignore_errors=True)
    command = [sys.executable, __file__, "--writer", writer, "--keep", folder]
    with tempfile.TemporaryFile("w+") as log:
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=offline)
        peak = 0
        while process.poll() is None:
            peak = max(peak, megabytes_of_tree(process.pid))
            time.sleep(0.2)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    return [*map(float, process.stdout.read().split()[-2:]), size / 1e6, peak]


def compare(name, folder, rounds):
    size, episodes = WORKLOADS[name]
    data = demonstrations(folder, size, episodes)
    pictures = f"{len(CAMERAS)} cameras of {size[0]} by {size[1]}" if size else "no pictures"
    print(f"{len(data)} episodes, {data.total_steps:,} frames, {pictures}", flush=True)
    runs = {writer: [] for writer in ["rollpack", *LEROBOT_SETTINGS]}
    for _ in range(rounds):
        for writer, own in runs.items():
            own.append(measure(writer, folder))
    medians = {writer: list(map(statistics.median, zip(*own, strict=True))) for writer, own in runs.items()}
    for writer, (wall, cpu, written, peak) in medians.items():
        print(f"  {writer}: {wall:.1f} s, {cpu:.1f} s of CPU, {written:.1f} MB on disk, {peak:.0f} MB of memory")
    ours = medians.pop("rollpack")
    by_wall, by_cpu = (min(each[column] for each in medians.values()) / ours[column] for column in (0, 1))
    print(f"  rollpack is {by_wall:.1f} times as fast by the clock, and {by_cpu:.1f} by CPU time", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="A folder that keeps the demonstrations for another run.")
    parser.add_argument("--writer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.writer:
        data, output, totals = rollpack.load(arguments.keep / "data"), arguments.keep / arguments.writer, np.zeros(2)
        if arguments.writer == "rollpack":
            write_with_rollpack(data, output, totals)
        else:
            write_with_lerobot(data, output, totals, LEROBOT_SETTINGS[arguments.writer])
        print(*totals)
        return
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads:
            compare(name, (arguments.keep or Path(scratch)) / name, arguments.rounds)


if __name__ == "__main__":
    main()
