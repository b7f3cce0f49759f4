"""Chunks and histories are those that LeRobot gives under `delta_timestamps`, padding included."""

import numpy as np
import pytest

import rollpack

pytestmark = pytest.mark.lerobot

FPS, HORIZON, HISTORY = 10, 5, 2
CAMERAS = {"top": "observation.images.top", "wrist": "observation.images.wrist"}
PICTURE = (24, 32, 3)


def random_episode(length, random):
    """It has no final observation, as in LeRobot."""
    return {
        "observations": random.normal(size=(length, 3)).astype("f4"),
        "actions": random.normal(size=(length, 2)).astype("f4"),
        "pixels": {camera: random.integers(256, size=(length, *PICTURE), dtype="u1") for camera in CAMERAS},
        "truncations": np.arange(length) == length - 1,
    }


def written_by_lerobot(episodes, folder):
    """Its pictures are in the Parquet files, where they lose nothing."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    features = {
        "observation.state": {"dtype": "float32", "shape": (3,), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
    }
    for key in CAMERAS.values():
        features[key] = {"dtype": "image", "shape": PICTURE, "names": ["height", "width", "channels"]}
    writer = LeRobotDataset.create("local/chunks", FPS, features, root=folder, use_videos=False)
    for episode in episodes:
        for step, action in enumerate(episode["actions"]):
            frame = {"observation.state": episode["observations"][step], "action": action, "task": "Move."}
            writer.add_frame(frame | {key: episode["pixels"][camera][step] for camera, key in CAMERAS.items()})
        writer.save_episode()
    writer.finalize()
    deltas = {key: [step / FPS for step in range(-HISTORY, 1)] for key in ["observation.state", *CAMERAS.values()]}
    deltas["action"] = [step / FPS for step in range(HORIZON)]
    return LeRobotDataset("local/chunks", root=folder, delta_timestamps=deltas, video_backend="pyav")


def test_every_step_is_as_lerobot_gives_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    random = np.random.default_rng(0)
    episodes = [random_episode(length, random) for length in (9, 1, 4)]
    theirs = written_by_lerobot(episodes, tmp_path / "lerobot")
    data = rollpack.write(episodes, tmp_path / "rollpack")

    batch = next(data.sampler(200, action_horizon=HORIZON, history=HISTORY))
    first_frames = np.cumsum(data.lengths) - data.lengths
    frames, rows = np.unique(first_frames[batch["episode_index"]] + batch["timestep"], return_index=True)
    assert frames.tolist() == list(range(len(theirs)))
    for frame, row in zip(frames.tolist(), rows, strict=True):
        expected = theirs[frame]
        np.testing.assert_array_equal(batch["actions"][row], expected["action"])
        np.testing.assert_array_equal(batch["action_mask"][row], ~expected["action_is_pad"])
        np.testing.assert_array_equal(batch["observations"][row], expected["observation.state"])
        np.testing.assert_array_equal(batch["history_mask"][row], ~expected["observation.state_is_pad"])
        for camera, key in CAMERAS.items():
            pictures = (expected[key] * 255).round().permute(0, 2, 3, 1)
            np.testing.assert_array_equal(batch["pixels"][camera][row], pictures)
