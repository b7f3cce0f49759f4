"""Datasets that are written from arrays, and so have no recipe."""

import json
import os

import h5py
import numpy as np
import pytest
import synthetic
from helpers import assert_same, cli, info, shards, snapshot
from rollpack.dataset.storage.from_arrays import NO_SEED, EpisodeArrays, write_dataset

import rollpack
from rollpack.dataset.schema.spaces import Spec
from rollpack.dataset.storage.opening import open_dataset

CHOICE = Spec((), np.dtype("i8"), np.array(0), np.array(99), "Discrete")
LAYOUT = synthetic.layout_of(Spec((3,), np.dtype("f4"), np.float32(0), np.float32(100)), CHOICE)


def episodes(*lengths):
    random = np.random.default_rng(0)
    return [EpisodeArrays(synthetic.random_episode(LAYOUT, length, random)) for length in lengths]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written") / "data"
    write_dataset(folder, LAYOUT, {"robot": episodes(5, 1, 40), "human": episodes(9)}, shard_bytes=2000)
    return folder


def test_what_is_written_is_read(folder):
    data = rollpack.load(folder)
    assert data.complete and data.recipe is None and len(shards(folder)) > 2
    assert [(episode.source, episode.id, episode.seed) for episode in data] == [
        (source, number, NO_SEED) for source, number in [("human", 0), ("robot", 0), ("robot", 1), ("robot", 2)]
    ]
    for episode, given in zip(data, episodes(9) + episodes(5, 1, 40), strict=True):
        for path, array in given.columns.items():
            assert_same(episode.infos["lives"] if path == "infos/lives" else getattr(episode, path), array)


@pytest.mark.parametrize("name", ["hopper", "breakout"])
def test_the_arrays_of_a_collected_dataset_give_its_digest(name, request, tmp_path):
    original = request.getfixturevalue(name)
    layout, reader = open_dataset(original.path).layout, original._reader
    given = [
        EpisodeArrays({path: reader.as_stored(path, row) for path in layout.columns}) for row in range(len(original))
    ]
    write_dataset(tmp_path / "copy", layout, {"default": given}, compression="zstd")
    assert rollpack.load(tmp_path / "copy").digest == original.digest


def test_it_claims_no_recipe_and_is_marked_as_format_version_2(folder):
    assert sorted(os.listdir(folder)) == ["README.md", "index.h5", "manifest.json", "shards"]
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["format_version"] == 2 and "recipe" not in manifest
    assert manifest["origin"] == {"env": None, "episodes": {"human": 1, "robot": 3}}
    with h5py.File(shards(folder)[0]) as file:
        assert file.attrs["format_version"] == 2 and "recipe" not in file.attrs
    assert "It has no recipe" in (folder / "README.md").read_text()


def test_the_commands_that_only_read_work(folder, tmp_path):
    assert (info(folder)["env"], info(folder)["steps"]) == (None, 55)
    assert "an unnamed environment" in cli("info", folder).stdout
    assert "sound" in cli("verify", folder).stdout
    assert "no clips" in cli("report", folder, "-o", tmp_path / "page.html").stderr
    cli("export", folder, "--to", "minari", "-o", tmp_path / "data-v0")
    cli("export", folder, "--to", "d4rl", "-o", tmp_path / "flat.hdf5")
    with h5py.File(tmp_path / "flat.hdf5") as file:
        assert len(file["rewards"]) == 55


def test_whatever_needs_a_recipe_says_so_and_changes_nothing(folder, tmp_path):
    before = snapshot(folder)
    for command in (
        ["collect", "random", "--env", "CartPole-v1", "-o", folder],
        ["verify", folder, "--replay", "all"],
        ["replay", folder, "-o", tmp_path / "copy"],
    ):
        assert "This needs a recipe" in cli(*command, status=2).stderr
    with pytest.raises(rollpack.InputError, match="This needs a recipe"):
        rollpack.make_env(folder)
    assert snapshot(folder) == before


def test_a_caller_may_reuse_its_arrays(tmp_path):
    class Reusing(list):
        def __iter__(self):
            [episode] = episodes(4)
            for reward in (1, 2):
                episode.columns["rewards"][:] = reward
                yield episode

    write_dataset(tmp_path / "data", LAYOUT, {"default": Reusing([None, None])})
    assert [episode.rewards.tolist() for episode in rollpack.load(tmp_path / "data")] == [[1] * 4, [2] * 4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None}, "lacks actions"),
        ({"costs": np.zeros(3)}, "has costs, which the layout lacks"),
        ({"observations": np.zeros((3, 3), "f4")}, r"has observations as float32\[3, 3\], not float32\[4, 3\]"),
        ({"rewards": np.zeros(3)}, r"has rewards as float64\[3\], not float32\[3\]"),
        ({"rewards": np.float32([0, np.inf, 0])}, "has a reward that is NaN or infinite"),
        ({"rewards": np.zeros(0, "f4")}, "has no steps"),
        ({"terminations": np.ones(3, bool)}, "does not end on its last step alone"),
        ({"actions": np.array([0, 100, 0])}, "has actions out of bounds"),
    ],
)
def test_a_bad_episode_is_named_and_nothing_is_left_behind(tmp_path, changes, message):
    good, bad = episodes(2, 3)
    columns = {path: array for path, array in (bad.columns | changes).items() if array is not None}
    with pytest.raises(rollpack.InputError, match=f"Episode 1 of source a {message}"):
        write_dataset(tmp_path / "data", LAYOUT, {"a": [good, EpisodeArrays(columns)]}, shard_bytes=1)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("sources", "message"), [({}, "no episodes"), ({"a": []}, "a has no episodes"), ({"../a": [None]}, "source's name")]
)
def test_bad_sources(tmp_path, sources, message):
    with pytest.raises(rollpack.InputError, match=message):
        write_dataset(tmp_path / "data", LAYOUT, sources)


def test_a_folder_that_holds_anything_is_left_alone(folder):
    with pytest.raises(rollpack.InputError, match="exists"):
        write_dataset(folder, LAYOUT, {"a": episodes(1)})
