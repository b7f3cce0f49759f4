import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import h5py
import hdf5plugin  # noqa: F401 - lets HDF5 itself read zstd
import numpy as np
import pytest
import synthetic
from helpers import DARTS, assert_same, shards
from hypothesis import given, settings
from hypothesis import strategies as st

import rollpack
from rollpack.common import trees
from rollpack.dataset.schema.compatibility import FORMAT_VERSION
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify
from rollpack.replay.verifying import compare_with_replay

FROZEN = Path(__file__).parents[1] / "frozen"


def reader_from_card(folder):
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], namespace)
    return namespace["read_episode"]


@settings(max_examples=60)
@given(
    layout=synthetic.any_layout,
    lengths=st.lists(st.sampled_from([1, 2, 14, 15, 16, 17, 31, 257]), min_size=1, max_size=5),
    per_shard=st.integers(1, 4),
    compression=st.sampled_from(["gzip", "zstd"]),
)
def test_what_is_written_is_read(layout, lengths, per_shard, compression):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        expected = synthetic.write(folder, layout, lengths, per_shard, compression)
        data, plain_reader = rollpack.load(folder), reader_from_card(folder)
        assert data.lengths.tolist() == lengths and data.complete and not verify(folder).problems
        for position, (episode, arrays) in enumerate(zip(data, expected, strict=True)):
            for name in ("observations", "actions"):
                assert_same(getattr(episode, name), synthetic.nested(layout, arrays, name))
            for name in ("rewards", "terminations", "truncations", "log_probs"):
                assert_same(getattr(episode, name), arrays[name])
            assert_same(plain_reader(folder, position), arrays)  # through HDF5's own filters and checksums


def test_a_shard_is_as_documented(breakout):
    with h5py.File(shards(breakout.path)[0]) as file:
        assert file.attrs["format_version"] == FORMAT_VERSION
        assert json.loads(file.attrs["recipe"])["env"]["pipeline"] == "envpool"
        assert json.loads(file.attrs["spaces"])["observations"]["shape"] == [4, 84, 84]
        assert {"ale-py", "numpy", "cpu", "rom_sha256"} <= json.loads(file.attrs["versions"]).keys()
        frames = file["observations"]
        assert (frames.shape[1:], frames.chunks, frames.dtype) == ((84, 84), (16, 84, 84), np.uint8)
        assert dict(frames.attrs) == {"stack": 4, "stack_padding": b"repeat"}
        assert (file["episodes/obs_offset"][:] % 16 == 0).all()
        assert len(file["actions"]) == file["episodes/length"][:].sum()
        filters = []
        file.visititems(
            lambda _, node: filters.append((node.compression, node.fletcher32)) if hasattr(node, "shape") else None
        )
        assert set(filters) == {("gzip", True)}


def test_digests_are_as_documented(hopper):
    read, lines = reader_from_card(hopper.path), ""
    for position in range(len(hopper)):
        columns = "".join(
            f"{path}\t{array.dtype.name}\t{','.join(map(str, array.shape))}\t"
            f"{hashlib.sha256(array.tobytes()).hexdigest()}\n"
            for path, array in sorted(read(hopper.path, position).items())
        )
        lines += f"default\t{position}\t{hashlib.sha256(columns.encode()).hexdigest()}\n"
    assert hashlib.sha256(lines.encode()).hexdigest() == hopper.digest


def test_reading_imports_neither_torch_nor_a_simulator(breakout):
    script = "import rollpack, sys; d = rollpack.load(sys.argv[1]); d[0]; next(d.sampler(4)); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, breakout.path], text=True).split()
    assert not {"torch", "gymnasium", "mujoco", "ale_py", "cv2", "onnxruntime"} & set(modules)


@pytest.mark.parametrize("folder", sorted(FROZEN.glob("v*/*/")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_frozen_datasets_open_whole(folder):
    """Never write these again: they stand for what users have stored."""
    expected, data = json.loads((FROZEN / "expected.json").read_text())[folder.name], rollpack.load(folder)
    verdict = verify(folder)
    assert not verdict.problems and not verdict.notes
    assert (data.digest, data.lengths.tolist()) == (expected["digest"], expected["lengths"])
    for name, sha256 in expected["columns"].items():
        arrays = [array for episode in data for array in trees.leaves(getattr(episode, name))]
        assert hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest() == sha256
    assert open_dataset(folder).success_rate() == expected.get("success_rate")
    if folder.name in ("hopper", "pong"):
        assert data.make_env().reset(seed=data[0].seed)[0].shape == data[0].observations[0].shape


@pytest.mark.current
def test_the_frozen_dataset_with_text_and_stacks_replays_and_grows(tmp_path):
    folder = shutil.copytree(FROZEN / "v2/babyai", tmp_path / "babyai")
    assert not compare_with_replay(open_dataset(folder), None).differences
    before = rollpack.load(folder).digest
    assert rollpack.collect(folder / "recipe.toml", folder, episodes=4, workers=1)[:3].digest == before
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == FORMAT_VERSION
    assert not verify(folder).problems
    card = (folder / "README.md").read_text()
    assert before not in card and card.count(rollpack.load(folder).digest) == 1


def test_the_frozen_selection_keeps_its_order_and_replays():
    folder = FROZEN / "v2/selection"
    assert [each.id for each in rollpack.load(folder)] == [2, 0]
    assert rollpack.load(folder).digest == rollpack.load(FROZEN / "v1/pong")[[2, 0]].digest
    assert not compare_with_replay(open_dataset(folder), None).differences


def test_the_frozen_import_keeps_its_origin_and_metadata():
    data = rollpack.load(FROZEN / "v2/imported")
    assert [each.metadata for each in data] == [{}, {"dropped_step": {"actions": [1.0], "rewards": 6.0}}]
    origin = open_dataset(data.path).provenance.origin
    assert (origin.authors, origin.license, data[0].seed) == (["The rollpack tests"], "MIT", None)


def test_the_frozen_import_of_version_3_knows_which_final_observations_it_lacks():
    data = rollpack.load(FROZEN / "v3/without_finals")
    assert [each.has_final_observation for each in data] == [False, False, True]
    assert set(next(data[1:2].sampler(64))["timestep"].tolist()) == {0, 1, 2}


def test_the_frozen_demonstrations_have_cameras_and_instructions_but_no_rewards():
    data = rollpack.load(FROZEN / "v3/demonstrations")
    assert data.instructions.tolist() == ["Open the drawer.", "Schließ die Tür."]
    assert {name: each.shape for name, each in data[1].pixels.items()} == {"front": (3, 6, 8, 3), "wrist": (3, 4, 4, 3)}
    assert [(each.rewards, each.score) for each in data] == [(None, None)] * 2


def test_the_frozen_dataset_that_was_made_to_order_has_its_attempts_labels_and_draws(tmp_path):
    folder = FROZEN / "v3/made_to_order"
    data = rollpack.load(folder)
    assert [(each.source, each.id) for each in data] == [("added", 0), ("added", 1), ("kept", 0), ("kept", 13)]
    assert [each.infos["_teacher_actions"].all() for each in data] == [True, True, False, False]
    assert data.variation["kwargs.wind"].tolist() == [0.0, 0.25, 0.0, 0.25]
    expanded = rollpack.import_dataset(FROZEN / "thin1/made_to_order.thin", tmp_path, imports=[DARTS], workers=1)
    assert expanded.digest == data.digest
    assert [open_dataset(each).attempts_of("kept").tried for each in (folder, tmp_path)] == [14, 14]


@pytest.mark.current  # CartPole has other bounds in Gymnasium 0.29.
def test_the_frozen_recording_of_a_closed_run_and_a_killed_one_can_be_added_to(tmp_path):
    folder = shutil.copytree(FROZEN / "v3/recording", tmp_path / "recording")
    env = rollpack.record(gymnasium.make("CartPole-v1", max_episode_steps=4), folder)
    env.reset()
    env.step(0)
    env.close()
    assert rollpack.load(folder).run_steps.tolist() == [4, 6, 10, 11]


def test_each_format_version_is_frozen():
    for version in range(1, FORMAT_VERSION + 1):
        manifests = [json.loads(path.read_text()) for path in FROZEN.glob(f"v{version}/*/manifest.json")]
        assert {manifest["format_version"] for manifest in manifests} == {version}
    assert {path.name for path in FROZEN.glob("v1/*")} == {"hopper", "pong", "upside_down", "pictures"}
