"""An export, imported again, has the digest of the original, and so all of its arrays."""

import h5py
import numpy as np
import pytest
from helpers import assert_same, cli

import rollpack
from rollpack.formats import jat

FORMATS = ["minari", "d4rl", pytest.param("rlds", marks=pytest.mark.peers)]


def through(to, data, folder):
    """In processes of their own, since TensorFlow and torch do not always get along in one."""
    cli("export", data.path, "--to", to, "-o", folder / "export-v0")
    cli("import", folder / "export-v0", "-o", folder / "again")
    return rollpack.load(folder / "again")


def episode_of_every_kind_of_column(length, key):
    random, is_last = np.random.default_rng(length), np.arange(length) == length - 1
    return {
        "observations": {key: random.normal(size=(length + 1, 2)), "task": ["gö"] * (length + 1)},
        "actions": random.normal(size=(length, 2)).astype("f4"),
        "rewards": random.normal(size=length),
        "terminations": is_last & (length > 2),
        "truncations": is_last & (length < 4),
        "log_probs": random.normal(size=length).astype("f4"),
        "pixels": random.integers(256, size=(length + 1, 40, 40, 3), dtype="u1"),
        "sim_state": random.normal(size=(length + 1, 5)),
        "infos": [{"hint": "left", "forces": np.float32([1, 2])}] * (length - 1) + [{"episode": {"l": length}}],
        "source": "robot" if length % 2 else "human",
        "seed": 2**63 + length if length > 2 else None,
        "metadata": {"operator": length},
    }


@pytest.mark.parametrize("to", FORMATS)
def test_every_kind_of_column_and_of_ending(tmp_path, to):
    key = "arm" if to == "minari" else "arm/5%"  # The export to Minari refuses such a key.
    data = rollpack.write([episode_of_every_kind_of_column(length, key) for length in (3, 2, 5)], tmp_path / "data")
    again = through(to, data, tmp_path)
    for found, expected in zip(again, data, strict=True):
        assert (found.source, found.seed, found.metadata) == (expected.source, expected.seed, expected.metadata)
        for name in ("observations", "truncations", "log_probs", "pixels", "sim_state", "infos"):
            assert_same(getattr(found, name), getattr(expected, name))
    assert again.digest == data.digest


@pytest.mark.parametrize("to", [*FORMATS, "ogbench"])
def test_several_cameras_and_instructions(tmp_path, to):
    episodes = [episode_of_every_kind_of_column(length, "arm") for length in (3, 5)]
    for each in episodes:
        each["observations"] = each["observations"]["arm"]
        each["pixels"] = {"front": each["pixels"], "arm" if to == "minari" else "arm/5%": each["pixels"][:, ::2]}
        each["instruction"] = f"Wave {len(each['rewards'])} times, Zoë."
    data = rollpack.write(episodes, tmp_path / "data")
    assert_same(data[1].pixels, episodes[1]["pixels"])
    target = tmp_path / ("export.npz" if to == "ogbench" else "export-v0")
    cli("export", data.path, "--to", to, "-o", target)
    cli("import", target, "-o", tmp_path / "again")
    again = rollpack.load(tmp_path / "again")
    assert again.digest == data.digest
    assert again.instructions.tolist() == ["Wave 3 times, Zoë.", "Wave 5 times, Zoë."]


@pytest.mark.parametrize("to", FORMATS[1:])
def test_a_collected_dataset_keeps_its_digest_and_its_specs(tmp_path, to):
    settings = {"env.max_episode_steps": 30, "record.infos": True, "record.sim_state": True}
    data = rollpack.collect("random", tmp_path / "data", env="mujoco_hopper", episodes=6, workers=1, settings=settings)
    again = through(to, data, tmp_path)
    assert again.digest == data.digest and again.specs["actions"] == data.specs["actions"]
    assert [each.metadata for each in again] == [each.metadata for each in data]


def test_a_flat_file_that_has_been_cut_since_gets_no_facts_of_other_episodes(tmp_path, hopper):
    rollpack.export(hopper, tmp_path / "flat.hdf5", "d4rl")
    with h5py.File(tmp_path / "flat.hdf5", "a") as file:
        for name in (*(file.keys() - {"infos", "metadata"}), *(f"infos/{key}" for key in file["infos"])):
            rest = file[name][hopper.lengths[0] :]
            del file[name]
            file[name] = rest
    again = rollpack.import_dataset(tmp_path / "flat.hdf5", tmp_path / "again")
    assert [each.seed for each in again] == [None] * (len(hopper) - 1)
    assert_same(again[0].observations, hopper[1].observations)


@pytest.mark.peers
@pytest.mark.parametrize("file_bytes", [1, 2**29])
def test_jat_gives_back_every_step_unrounded_and_how_each_episode_ended(tmp_path, monkeypatch, file_bytes):
    monkeypatch.setattr(jat, "_ROW_GROUP_BYTES", 1)
    monkeypatch.setattr(jat, "_FILE_BYTES", file_bytes)
    ends = [(4, False), (6, True), (4, False), (4, True), (6, True), (6, False), (4, True)]
    given = [
        {"observations": np.full((length + 1, 2), 0.1), "actions": [1] * length, "rewards": np.ones(length, "f4")}
        | {"terminations" if terminated else "truncations": np.arange(length) == length - 1}
        for length, terminated in ends
    ]
    rollpack.export(rollpack.write(given, tmp_path / "data"), tmp_path / "jat", "jat")
    again = rollpack.import_dataset(tmp_path / "jat", tmp_path / "again")
    assert [(len(each), each.terminations[-1]) for each in again] == ends
    assert_same(again[0].observations[:-1], given[0]["observations"][:-1])
