"""Views that are saved as datasets of their own, by `save` and by `rollpack select`."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import synthetic
from helpers import assert_same, cli, info, shards
from hypothesis import given, settings
from hypothesis import strategies as st

import rollpack
from rollpack.dataset.reading import selection
from rollpack.dataset.storage import ordered_writer
from rollpack.dataset.storage.codec import Codec
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify
from rollpack.replay.verifying import compare_with_replay

EYE = synthetic.Spec((32, 32), np.dtype("u1"))
NESTED = synthetic.layout_of({"eye": EYE, "arm": {"left": synthetic.VECTOR, "right": synthetic.VECTOR}})


def assert_same_episodes(saved, view):
    for found, expected in zip(saved, view, strict=True):
        assert_same(vars(found), vars(expected))


@settings(max_examples=25)
@given(
    synthetic.any_layout,
    st.lists(st.integers(0, 5), min_size=1, max_size=8),
    st.sampled_from(["gzip", "zstd"]),
    st.booleans(),
)
@pytest.mark.slow
def test_any_view_of_a_join_keeps_its_order_and_its_digest(layout, positions, compression, little_memory):
    with tempfile.TemporaryDirectory() as temporary, pytest.MonkeyPatch.context() as patch:
        if little_memory:
            patch.setattr(ordered_writer, "SHARD_BYTES", 3000)
            patch.setattr(selection, "_LARGEST_HELD_COLUMN_BYTES", 1)
        first, second, target = (Path(temporary, name) for name in ("zöo", "a", "saved"))
        synthetic.write(first, layout, [1, 15, 16, 33])
        synthetic.write(second, layout, [17, 2], compression=compression)
        view = rollpack.load(first).join(rollpack.load(second))[positions]
        saved = view.save(target)
        assert_same_episodes(saved, view)
        assert saved.digest == view.digest and saved.complete and not verify(target).problems


def test_compressed_images_are_copied(breakout, tmp_path, monkeypatch):
    encode = Codec.encode
    monkeypatch.setattr(
        Codec, "encode", lambda codec, raw: pytest.fail("encoded") if codec.image else encode(codec, raw)
    )
    saved = breakout[[2, 0]].save(tmp_path / "saved")
    assert_same_episodes(saved, breakout[[2, 0]])


def test_it_records_what_it_was_taken_from_and_replays(hopper, tmp_path):
    half = hopper.best(50).save(tmp_path / "half")
    both = half[::-1].join(hopper[:1], allow_repeats=True).save(tmp_path / "both")
    assert both.sources == ["data/default", "half/default"] and both.recipe is None
    origin = json.loads((both.path / "manifest.json").read_text())["origin"]
    assert origin["taken_from"] == [{"name": "data", "digest": hopper.digest}, {"name": "half", "digest": half.digest}]
    assert [each["recipe"] for each in origin["ancestors"]] == [hopper.recipe] * 2
    assert f"taken from: half, with the digest {half.digest}" in (both.path / "README.md").read_text()
    assert [each.seed for each in both] == [each.seed for each in (*hopper.best(50)[::-1], hopper[0])]

    comparison = compare_with_replay(open_dataset(both.path), None)
    assert (comparison.episodes, comparison.differences) == (5, [])
    assert_same(both.make_env().reset(seed=both[0].seed)[0], both[0].observations[0])
    assert info(both.path)["reproducible"] and both.normalized_score(-20.272305) == 0


def test_a_replay_that_differs_names_the_episode_as_the_selection_does(hopper, tmp_path):
    stored = open_dataset(hopper[[6, 3]].save(tmp_path).path)
    stored.episodes["seed"][0] += 1
    [difference] = compare_with_replay(stored, None).differences
    assert difference.startswith("episode 6 of source default first differs at its reset")


@pytest.mark.slow
def test_a_replay_adds_columns_to_it(hopper, tmp_path):
    view = hopper[[5, 1, 5]].select(["observations"]).save(tmp_path / "saved")
    cli(
        "replay",
        view.path,
        "-o",
        tmp_path / "copy",
        "--set",
        "record.sim_state=true",
        "--set",
        "record.infos=true",
        "--workers",
        1,
    )
    copy = rollpack.load(tmp_path / "copy")
    assert (
        [each.id for each in copy] == [5, 1, 5]
        and copy[0].log_probs is None
        and sorted(os.listdir(tmp_path)) == ["copy", "saved"]
    )
    for episode in copy:
        assert_same(episode.sim_state[:, 1:6].astype("f4"), hopper[episode.id].observations[:, :5])
        assert "x_position" in episode.infos
    assert "all match" in cli("verify", copy.path, "--replay", "all").stdout


def test_fewer_columns(tmp_path):
    episodes = synthetic.write(tmp_path / "data", NESTED, [3, 20])
    saved = rollpack.load(tmp_path / "data").select(["observations/arm/left", "infos"]).save(tmp_path / "saved")
    assert_same(saved[1].observations, {"arm": {"left": episodes[1]["observations/arm/left"]}})
    assert saved[1].log_probs is None and not verify(saved.path).problems
    with h5py.File(shards(saved.path)[0]) as file:
        kept = set(json.loads(file.attrs["columns"]))
    assert kept == {"observations/arm/left", "infos/lives", "actions", "rewards", "terminations", "truncations"}


def test_an_export_takes_a_view(hopper, tmp_path):
    view = hopper[[4, 2]].select(["actions"])
    rollpack.export(view, tmp_path / "flat.hdf5", to="d4rl")
    with h5py.File(tmp_path / "flat.hdf5") as file:
        assert_same(file["actions"][:], np.concatenate([hopper[4].actions, hopper[2].actions]))
        assert (
            "infos" not in file and file["metadata/rollpack_digest"].asstr()[()] == view.save(tmp_path / "saved").digest
        )


def test_an_unfinished_dataset_says_so_for_good(hopper, tmp_path):
    folder = shutil.copytree(hopper.path, tmp_path / "data")
    for path in (shards(folder)[-1], folder / "manifest.json"):
        path.unlink()
    data = rollpack.load(folder)
    with pytest.raises(rollpack.InputError, match="is unfinished"):
        rollpack.export(data[:2], tmp_path / "flat.hdf5", "d4rl")
    assert "data was unfinished" in cli("info", data[:2].save(tmp_path / "once").save(tmp_path / "twice").path).stdout


def scored(folder, source, outcomes):
    """Each outcome is a return, and whether the episode succeeded."""
    steps = {"observations": [[0.0], [1.0]], "actions": [0.5], "terminations": [True], "source": source}
    return rollpack.write(
        [steps | {"rewards": [score], "infos": {"success": [won]}} for score, won in outcomes], folder
    )


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    scored(folder / "b", "default", [(1, True), (5, False), (3, True), (9, True)])
    scored(folder / "a", "default", [(2, True), (8, False)]).join(scored(folder / ".x", "human", [(7, True)])).save(
        folder / "c"
    )
    return folder


@pytest.mark.parametrize(
    ("flags", "returns"),
    [
        ([], [1, 5, 3, 9, 2, 8, 7]),
        (["--min-return", 3, "--max-return", 8], [5, 3, 8, 7]),
        (["--successful", "--best", 50], [3, 9, 7]),
        (["--source", "default", "--min-return", 6], [9, 8]),
        (["--source", "human", "--source", "c/default"], [2, 8, 7]),
    ],
)
def test_the_command(suite, tmp_path, flags, returns):
    summary = cli("select", suite / "b", suite / "c", "-o", tmp_path, *flags).stdout
    assert rollpack.load(tmp_path).returns.tolist() == returns and rollpack.load(tmp_path).digest in summary


def test_the_command_on_a_suite(suite, tmp_path):
    cli("select", suite, "-o", tmp_path / "best", "--best", 1)
    assert {task: facts["return_mean"] for task, facts in info(tmp_path / "best").items()} == {"a": 8, "b": 9, "c": 8}


def test_what_the_command_refuses(suite, hopper, tmp_path):
    for arguments, message in [
        ([suite, "--min-return", 9], "of a would have none of the 2 episodes, whose returns range from 2 to 8"),
        ([suite / "c", "--source", "humans"], "Did you mean human?"),
        ([hopper.path, "--successful"], "do not say whether they succeeded"),
        ([hopper.path, suite / "a"], "cannot be joined"),
    ]:
        assert message in cli("select", *arguments, "-o", tmp_path / "out", status=2).stderr
    assert "exists" in cli("select", hopper.path, "-o", hopper.path, status=2).stderr and not os.listdir(tmp_path)
