"""LeRobot itself reads the exports, and trains on them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import cli, resolved_for
from numbered_frames import episode, number_in, numbered, use_small_files

import rollpack
from rollpack.replay.environment import frame_rate_of

pytestmark = [pytest.mark.lerobot, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.getbasetemp() / "hub-cache"))
    monkeypatch.setenv("WANDB_MODE", "disabled")


def readers(folder, **options):
    """The dataset with each of LeRobot's decoders."""
    from lerobot.datasets import LeRobotDataset

    backends = ["pyav", "torchcodec"]
    return [LeRobotDataset("lab/data", folder, video_backend=each, return_uint8=True, **options) for each in backends]


def picture(item, camera):
    return item[f"observation.images.{camera}"].movedim(-3, -1).numpy()


@pytest.mark.parametrize("codec", ["av1", "h264", "lossless"])
def test_every_frame_is_found_after_rollovers(codec, tmp_path, monkeypatch):
    use_small_files(monkeypatch)
    data = numbered(tmp_path / "data", [7, 1, 21, 2, 9, 14, 3, 11], with_noise=True)
    rollpack.export(data, tmp_path / "export", "lerobot", codec=codec, fps=200 / 3)
    for part in ("data", "meta/episodes", "videos/observation.images.noise"):
        assert (tmp_path / "export" / part / "chunk-001").is_dir()
    steps = [(each, step) for each in data for step in range(each.length)]
    for theirs in readers(tmp_path / "export", delta_timestamps={"observation.images.count": [-0.015, 0]}):
        assert len(theirs) == len(steps)
        for index, (original, step) in enumerate(steps):
            item = theirs[index]
            assert list(map(number_in, picture(item, "count"))) == [index - (step > 0), index]
            assert item["task"] == original.instruction and item["next.reward"] == original.rewards[step]
            np.testing.assert_array_equal(item["action"], original.actions[step])
            np.testing.assert_array_equal(item["observation.state"], original.observations[step])
            if codec == "lossless":
                np.testing.assert_array_equal(picture(item, "noise"), original.pixels["noise"][step])


def test_no_frame_drifts_in_an_hour(tmp_path):
    """A frame lasts no whole number of milliseconds, and the long episode outgrows the precision of float32."""
    lengths = [1001, 22_000, 777, 3001]
    rollpack.export(numbered(tmp_path / "data", lengths), tmp_path / "export", "lerobot", fps=7.4)
    assert sum(lengths) / 7.4 > 3600 and len(list(tmp_path.glob("export/videos/*/*/*"))) == 1
    ends = np.cumsum(lengths)
    indices = [*range(0, ends[-1], 173), *range(ends[1] - 40, ends[1] + 2), *(ends - 1).tolist()]
    for theirs in readers(tmp_path / "export"):
        assert [number_in(picture(theirs[index], "count")) for index in indices] == indices


def test_features_and_statistics_are_those_of_lerobots_own_writer(tmp_path):
    import pandas
    from lerobot.datasets import LeRobotDataset

    def demonstration(length):
        random = np.random.default_rng(length)
        pixels = random.integers(length, [100, 180, 256], (length + 1, 32, 48, 3), np.uint8)
        infos = {"grid": random.random((length, 2, 3), np.float32), "word": ["é"] * length}
        return episode(length, pixels=pixels, infos=infos)

    data = rollpack.write(map(demonstration, [40, 2, 65]), tmp_path / "data")
    rollpack.export(data, tmp_path / "ours", "lerobot", fps=10)
    ours, camera = readers(tmp_path / "ours")[0], "observation.images.camera"
    keys = list(ours.features)[: list(ours.features).index("timestamp")]
    features = {key: {name: ours.features[key][name] for name in ("dtype", "shape", "names")} for key in keys}
    theirs = LeRobotDataset.create("lab/data", 10, features, tmp_path / "theirs", video_backend="pyav")
    for each in data:
        columns = {camera: each.pixels, "observation.state": each.observations, "action": each.actions}
        columns |= {"next.reward": each.rewards[:, None], "next.done": each.terminations[:, None]}
        columns |= {"infos.grid": each.infos["grid"], "infos.word": each.infos["word"].tolist()}
        for step in range(each.length):
            theirs.add_frame({key: values[step] for key, values in columns.items()} | {"task": "a"})
        theirs.save_episode()
    theirs.finalize()

    assert ours.features[camera]["info"].items() <= theirs.features[camera]["info"].items()
    assert ours[3]["infos.word"] == "é" and (ours[3]["infos.grid"].numpy() == data[0].infos["grid"][3]).all()
    our_table, their_table = (pandas.read_parquet(tmp_path / name / "meta/episodes") for name in ("ours", "theirs"))
    assert set(our_table) == {*their_table, "rollpack"}
    assert ours.meta.stats.keys() == theirs.meta.stats.keys()
    for key, expected in theirs.meta.stats.items():
        # LeRobot takes its quantiles from a histogram of 5,000 bins.
        tolerance = np.max(expected["max"] - expected["min"]) / 4000 + 1e-6
        for name, values in expected.items():
            np.testing.assert_allclose(ours.meta.stats[key][name], values, atol=tolerance, err_msg=f"{key} {name}")
            assert ours.meta.stats[key][name].shape == values.shape
            cells = ([np.hstack(cell) for cell in each[f"stats/{key}/{name}"]] for each in (our_table, their_table))
            np.testing.assert_allclose(*(np.array(np.ravel(each).tolist(), float) for each in cells), atol=tolerance)


@pytest.mark.parametrize("pixels", [{"size": [64, 64], "camera": ["corner2", "gripperPOV"]}, False])
def test_lerobots_command_trains_on_a_metaworld_export(pixels, tmp_path, monkeypatch):
    from lerobot.scripts.lerobot_train import main

    settings = {"env.max_episode_steps": 6, "record.pixels": pixels, "run.lanes": 1}
    data = rollpack.collect(
        "expert", tmp_path / "data", env="metaworld_reach", episodes=1, workers=1, settings=settings
    )
    rollpack.export(data, tmp_path / "export", "lerobot")
    flags = {"dataset.repo_id": "lab/data", "dataset.root": tmp_path / "export", "dataset.video_backend": "pyav"}
    flags |= {"policy.type": "act", "policy.device": "cpu", "policy.push_to_hub": "false", "policy.dim_model": 32}
    flags |= {
        "policy.pretrained_backbone_weights": "null",
        "policy.dim_feedforward": 32,
        "output_dir": tmp_path / "run",
    }
    flags |= {"steps": 2, "batch_size": 2, "num_workers": 0}
    monkeypatch.setattr(sys, "argv", ["lerobot-train", *(f"--{key}={value}" for key, value in flags.items())])
    main()
    config = json.loads((tmp_path / "run/checkpoints/last/pretrained_model/config.json").read_text())
    seen = [f"images.{name}" for name in pixels["camera"]] if pixels else ["environment_state"]
    assert set(config["input_features"]) == {f"observation.{name}" for name in ["state", *seen]}
    assert list(config["output_features"]) == ["action"]


def test_metaworlds_stated_rate_is_that_of_its_simulator():
    resolved = resolved_for("expert", env__id="metaworld_reach", env__frame_skip=2)
    env = resolved.collector.make_env()
    env.reset(seed=0)
    before = env.unwrapped.data.time
    env.step(np.zeros(4, np.float32))
    assert frame_rate_of(resolved.header.provenance, [], False) == pytest.approx(1 / (env.unwrapped.data.time - before))


def test_lerobot_loads_a_pushed_export_from_the_hub(hub, tmp_path):
    rollpack.export(numbered(tmp_path / "data", [3, 4]), tmp_path / "export", "lerobot", fps=10)
    cli("push", tmp_path / "export", "lab/robot", env=hub.environment)
    script = (
        "from lerobot.datasets import LeRobotDataset; data = LeRobotDataset('lab/robot', video_backend='pyav');"
        "last = data[6];"
        "print(data.meta.revision, len(data), last['frame_index'].item(), *last['observation.images.count'].shape)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env=hub.environment, text=True)
    assert printed.split() == ["v3.0", "7", "3", "3", "40", "32"]
