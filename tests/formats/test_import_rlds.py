"""RLDS that TensorFlow Datasets has written. TensorFlow runs in processes of its own, as it may clash with torch."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_same, cli

import rollpack

pytestmark = pytest.mark.peers

# It writes robot episodes as Open X-Embodiment's are, and saves what TensorFlow Datasets reads back.
WRITE = """
import pickle, sys
import numpy as np
import tensorflow_datasets as tfds
tfds.core.utils.gcs_utils._is_gcs_disabled = True
F, random = tfds.features, np.random.default_rng(0)
step = {
    "observation": {
        "front": F.Image(shape=(48, 64, 3), encoding_format="jpeg"),
        "wrist": F.Image(shape=(32, 32, 3), encoding_format="png"),
        "depth": F.Image(shape=(32, 32, 1), dtype=np.uint16, encoding_format="png"),
        "state": F.Tensor(shape=(7,), dtype=np.float64, encoding="bytes"),
        "instruction": F.Text(),
    },
    "action": {"world_vector": F.Tensor(shape=(3,), dtype=np.float32), "open_gripper": np.bool_},
    "reward": F.Scalar(np.float32), "discount": np.float32, "language_instruction": F.Text(),
    "is_first": np.bool_, "is_last": np.bool_, "is_terminal": np.bool_,
}
features = F.FeaturesDict({"steps": F.Dataset(step), "episode_metadata": {"file_path": F.Text(), "success": np.bool_}})

def episode(count, terminal, last_reward, text, last=None, acts_last=True, terminal_at=-1):
    is_last = np.arange(count) == count - 1
    steps = {
        "observation": {
            "front": random.integers(256, size=(count, 48, 64, 3), dtype="u1"),
            "wrist": random.integers(256, size=(count, 32, 32, 3), dtype="u1"),
            "depth": random.integers(60000, size=(count, 32, 32, 1), dtype="u2"),
            "state": random.normal(size=(count, 7)),
            "instruction": [text] * count,
        },
        "action": {"world_vector": random.normal(size=(count, 3)).astype("f4"), "open_gripper": ~is_last},
        "reward": np.where(is_last, last_reward, 0.5).astype("f4"), "discount": np.ones(count, "f4"),
        "language_instruction": [text] * count,
        "is_first": is_last[::-1], "is_last": is_last if last is None else last,
        "is_terminal": (np.arange(count) == terminal_at % count) & terminal,
    }
    steps["action"]["world_vector"][-1] *= acts_last
    return {"steps": steps, "episode_metadata": {"file_path": f"run_{count}.npy", "success": bool(last_reward)}}

def write(folder, splits, file_format="tfrecord"):
    identity = tfds.core.DatasetIdentity("robot", tfds.core.Version("1.0.0"), folder, "robot")
    info = tfds.core.DatasetInfo(builder=identity, features=features, citation="@misc{robot}", license="CC-BY-4.0")
    tfds.core.Path(folder).mkdir(parents=True)
    writer = tfds.core.SequentialWriter(info, 2, file_format=file_format)
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()

good = sys.argv[1] + "/robot/1.0.0"
splits = {
    "train": [
        episode(4, True, 1, "pick up"),
        episode(5, True, 0, "püt down", acts_last=False),
        episode(6, False, 0, "wait " * 200),
        episode(7, False, 0, "wait", acts_last=False),
        episode(8, True, 0, "stop", acts_last=False, terminal_at=-2),
    ],
    "val": [episode(3, True, 1, "")],
}
write(good, splits)
write(sys.argv[1] + "/array_record", splits, "array_record")
write(sys.argv[1] + "/bad", {"train": [episode(3, True, 1, ""), episode(3, True, 1, "", last=[True] * 3)]})
builder = tfds.builder_from_directory(good)
found = [next(each["steps"].batch(100).as_numpy_iterator()) for each in builder.as_dataset("train+val")]
pickle.dump({len(each["reward"]): each for each in found}, open(sys.argv[1] + "/read", "wb"))

features = F.FeaturesDict({"steps": F.Dataset({"observation": np.float32, "action": np.int64, "reward": np.float32})})
for name, last_actions in {"acting": [0, 2], "filled": [0, 0]}.items():
    steps = [{"observation": [1.0, 2.0], "action": [1, last], "reward": [1.0, 0.0]} for last in last_actions]
    write(f"{sys.argv[1]}/{name}", {"train": [{"steps": each} for each in steps]})

features = F.FeaturesDict({"steps": F.Dataset({"observation": np.float32, "action": np.float32})})
write(sys.argv[1] + "/no_rewards", {"train": [{"steps": {"observation": [1.0, 2.0, 3.0], "action": [0.5, 0.25, 0.0]}}]})
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rlds")
    subprocess.run([sys.executable, "-c", WRITE, folder], check=True)
    return folder


def as_text(values):
    return np.array([text.decode() for text in values]) if values.dtype == object else values


@pytest.fixture(scope="module")
def imported(written, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)  # Another test's library may have set it.
        assert cli("import", written / "robot", "-o", folder).stderr == ""
    return rollpack.load(folder)


@pytest.mark.parametrize(("name", "lengths"), [("acting", [2, 2]), ("filled", [1, 1])])
def test_a_last_action_of_0_is_real_if_other_episodes_act_there(written, tmp_path, name, lengths):
    cli("import", written / name, "-o", tmp_path)
    assert rollpack.load(tmp_path).lengths.tolist() == lengths


def test_a_source_without_rewards_gains_none_by_an_import_or_an_export(written, tmp_path):
    cli("import", written / "no_rewards", "-o", tmp_path / "data")
    data = rollpack.load(tmp_path / "data")
    assert (data[0].rewards, data[0].actions.tolist()) == (None, [0.5, 0.25])
    cli("export", data.path, "--to", "rlds", "-o", tmp_path / "rlds")
    assert '"reward"' not in (tmp_path / "rlds/features.json").read_text()
    cli("import", tmp_path / "rlds", "-o", tmp_path / "again")
    assert rollpack.load(tmp_path / "again").digest == data.digest


def test_cameras_text_and_metadata(written, imported, tmp_path):
    data, by_count = imported, pickle.loads((written / "read").read_bytes())
    # An action or a reward makes the last step a real one. Without them, it gives the final observation.
    expected = [
        ("train", 4, 4, True),
        ("train", 5, 4, True),
        ("train", 6, 6, False),
        ("train", 7, 6, False),
        ("train", 8, 7, True),
        ("val", 3, 3, True),
    ]
    for episode, (source, count, length, terminated) in zip(data, expected, strict=True):
        assert episode.has_final_observation == (length < count)
        steps = by_count[count]
        assert (episode.source, len(episode), episode.terminations[-1]) == (source, length, terminated)
        for key, values in steps["observation"].items():
            assert (
                episode.observations[key].tolist()
                == as_text(values)[np.arange(length + 1).clip(max=count - 1)].tolist()
            )
            assert values.dtype == object or episode.observations[key].dtype == values.dtype
        assert_same(episode.actions, {key: values[:length] for key, values in steps["action"].items()})
        assert_same(episode.rewards, steps["reward"][:length])
        assert (
            episode.infos["language_instruction"].tolist() == as_text(steps["language_instruction"])[:length].tolist()
        )
        assert episode.metadata["episode_metadata"]["file_path"] == f"run_{count}.npy"
    assert data[1].metadata["final_info"] == {"discount": 1, "language_instruction": "püt down"}
    assert data.instructions[:2].tolist() == ["pick up", "püt down"] and data[5].instruction is None
    assert data.filter(successful=True).lengths.tolist() == [4, 3]
    card = (data.path / "README.md").read_text()
    assert "license: CC-BY-4.0" in card and "citation: @misc{robot}" in card
    assert "sound" in cli("verify", data.path).stdout
    cli("report", data.path, "-o", tmp_path / "page.html")


def test_array_record_files_give_the_same_with_keys_in_one_order(written, imported, tmp_path):
    cli("import", written / "array_record", "-o", tmp_path)
    data = rollpack.load(tmp_path)
    assert data.digest == imported.digest and data[1].metadata == imported[1].metadata
    for episode in (data[0], imported[0]):
        assert list(episode.observations) == ["depth", "front", "instruction", "state", "wrist"]
        assert list(episode.actions) == ["open_gripper", "world_vector"]


def test_what_is_malformed_or_names_code(written, tmp_path):
    error = cli("import", written / "bad", "-o", tmp_path / "data", status=2).stderr
    assert "episode 1 of the split train has is_last set at step 0" in error
    features = shutil.copytree(written / "bad", tmp_path / "trap") / "features.json"
    features.write_text(features.read_text().replace("tensorflow_datasets.core.features.text_feature", "trap"))
    assert "refers to trap.Text" in cli("import", tmp_path / "trap", "-o", tmp_path / "data", status=2).stderr
    assert not (tmp_path / "data").exists()


def test_an_export_comes_back(breakout, tmp_path):
    cli("export", breakout.path, "--to", "rlds", "-o", tmp_path / "rlds")
    cli("import", tmp_path / "rlds", "-o", tmp_path / "data")
    data = rollpack.load(tmp_path / "data")
    for found, expected in zip(data, breakout, strict=True):
        for name in ("seed", "observations", "actions", "rewards", "terminations", "truncations"):
            assert_same(getattr(found, name), getattr(expected, name))
    assert data.specs["actions"] == breakout.specs["actions"]
