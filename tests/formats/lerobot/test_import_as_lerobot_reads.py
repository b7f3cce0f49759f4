"""An import has the values that LeRobot itself reads from a dataset that it has written."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import cli
from robot_demos import AXES, FEATURES, record

import rollpack

pytestmark = pytest.mark.lerobot

LENGTHS = (6, 9, 5, 7)
DEPTH = {"shape": (64, 64, 1), "names": AXES, "info": {"is_depth_map": True}}
MORE_FEATURES = {
    "observation.images.depth": {"dtype": "video", **DEPTH},
    "observation.images.raw_depth": {"dtype": "image", **DEPTH},
    "observation.pose": {"dtype": "float32", "shape": (2, 3), "names": None},
    "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    "building": {"dtype": "string", "shape": (1,), "names": None},
}


def noisy_frame(rng, episode):
    values = {"task": f"Task {episode % 3}.", "building": f"Hall {episode}"}
    for key, feature in (FEATURES | MORE_FEATURES).items():
        if "depth" in key:
            values[key] = rng.integers(100, 9000, feature["shape"], np.uint16)
        elif "images" in key:
            values[key] = rng.integers(0, 256, feature["shape"], np.uint8)
        elif key not in values:
            values[key] = rng.random(feature["shape"], np.float32)
    return values


def test_videos_pictures_and_depth_in_files_that_roll_over(tmp_path):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    rng = np.random.default_rng(0)
    episodes = [[noisy_frame(rng, episode) for _ in range(length)] for episode, length in enumerate(LENGTHS)]
    limits = {"video_files_size_in_mb": 0.06, "data_files_size_in_mb": 0.12}
    folder = record(tmp_path / "demos", FEATURES | MORE_FEATURES, episodes, **limits)
    for files in ("data/*/*.parquet", "videos/*.top/*/*.mp4"):
        assert 1 < len(list(folder.glob(files))) < len(LENGTHS)

    data = rollpack.import_dataset(folder, tmp_path / "imported")
    theirs = LeRobotDataset("lab/demos", root=folder, video_backend="pyav")
    assert [episode.length for episode in data] == list(LENGTHS)
    steps = [(episode, step) for episode in data for step in range(episode.length)]
    for position, (episode, step) in enumerate(steps):
        item = theirs[position]
        assert (episode.instruction, episode.infos["building"][step]) == (item["task"], item["building"])
        assert episode.rewards[step] == item["next.reward"].item()
        np.testing.assert_array_equal(episode.actions[step], item["action"])
        for name in ("state", "pose"):
            np.testing.assert_array_equal(episode.observations[name][step], item[f"observation.{name}"])
        for camera in ("top", "wrist"):
            shown = (item[f"observation.images.{camera}"] * 255).round().permute(1, 2, 0)
            np.testing.assert_array_equal(episode.pixels[camera][step], shown)
        key = "observation.images.raw_depth"
        np.testing.assert_array_equal(episode.infos[key][step], item[key][0])
        # LeRobot works out the millimetres in float32, and so rounds a few of them the other way.
        key = "observation.images.depth"
        errors = np.abs(episode.infos[key][step] - item[key][0].numpy())
        assert errors.max() <= 1 and errors.mean() < 0.01


def test_an_import_needs_neither_lerobot_nor_torch_nor_pandas(tmp_path):
    for name in ("lerobot", "torch", "pandas", "datasets"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    cli("import", Path(__file__).parent / "frozen/v3.0", "-o", tmp_path / "imported", env=environment)
    assert len(rollpack.load(tmp_path / "imported")) == 3
