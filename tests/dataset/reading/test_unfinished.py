"""An unfinished dataset loads without its bias towards short episodes."""

import h5py
import pytest
from helpers import cli, shards

import rollpack
from rollpack.dataset.storage.manifest import write_manifest
from rollpack.dataset.storage.opening import open_dataset

RECIPE = """
env = { id = "CartPole-v1" }
run = { shard_mb = 1e-6, workers = 1, lanes = 1 }
sources.a = { policy = "random", episodes = 4 }
sources.b = { policy = "random", episodes = 3 }
sources.c = { policy = "random", episodes = 2 }
"""
MISSING = {(b"a", 2), (b"b", 0)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    recipe = tmp_path_factory.mktemp("unfinished") / "recipe.toml"
    recipe.write_text(RECIPE)
    folder = rollpack.collect(recipe, recipe.with_name("data")).path
    for shard in shards(folder):
        with h5py.File(shard) as file:
            [episode] = zip(file["episodes/source"], file["episodes/id"], strict=True)
        if episode in MISSING:
            shard.unlink()
    (folder / "manifest.json").unlink()
    write_manifest(folder, open_dataset(folder))
    return folder


def names(data):
    return [f"{episode.source}{episode.id}" for episode in data]


def test_each_source_ends_before_its_first_missing_id(folder):
    data, partial = rollpack.load(folder), rollpack.load(folder, partial=True)
    assert names(data) == ["a0", "a1", "c0", "c1"] and not data.complete
    assert names(partial) == ["a0", "a1", "a3", "b1", "b2", "c0", "c1"] and not partial.complete
    assert data.digest == partial[[0, 1, 5, 6]].digest


def test_a_selection_has_those_alone(folder, tmp_path):
    summary = cli("select", folder, "-o", tmp_path).stdout
    assert names(rollpack.load(tmp_path)) == ["a0", "a1", "c0", "c1"]
    assert "data was unfinished" in summary and "overrepresented" not in summary


def test_a_biased_set_says_so_for_good_and_is_not_exported(folder, tmp_path):
    partial = rollpack.load(folder, partial=True)
    saved = partial.save(tmp_path / "once").save(tmp_path / "twice")
    assert "overrepresented" in (saved.path / "README.md").read_text()
    with pytest.raises(rollpack.InputError, match="is unfinished"):
        rollpack.export(partial, tmp_path / "flat.hdf5", "d4rl")
