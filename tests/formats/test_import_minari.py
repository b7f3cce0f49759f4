"""Datasets that Minari itself has written, compared with what Minari itself reads."""

import json
import os
import shutil
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, cli, info

import rollpack
from rollpack.common.trees import map_leaves
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify

OLD = Path(__file__).with_name("old_minari")


class Workshop(gymnasium.Env):
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (32, 40, 3), np.uint8),
        pair=spaces.Tuple([spaces.Box(-9, 9, (2, 2), np.float64), spaces.Discrete(3, start=-1)]),
        lights=spaces.MultiBinary(2),
        order=spaces.Text(8),
    )
    action_space = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), tool=spaces.MultiDiscrete([2, 3]))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed % 1000)
        self.left = 3 + seed % 4
        return self.observation_space.sample(), self.info()

    def step(self, action):
        self.left -= 1
        return self.observation_space.sample(), self.left / 3, self.left == 0, False, self.info()

    def info(self):
        return {"success": self.left == 1, "joints": np.full((2, 2), self.left, "f4")}


gymnasium.register("Workshop-v0", f"{__name__}:Workshop", max_episode_steps=5)


@pytest.fixture
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


def collected_by_minari(env, seeds, **options):
    import minari

    collector = minari.DataCollector(env, record_infos=True, **options)
    collector.action_space.seed(0)
    for seed in seeds:
        collector.reset(seed=seed, options={"hint": 3})
        while not any(collector.step(collector.action_space.sample())[2:4]):
            pass
    return collector.create_dataset("lab/made-v0", author="A lab", ref_min_score=1.0, ref_max_score=5.0)


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("jpeg", [True, False])
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_every_storage(minari_root, tmp_path, storage, jpeg):
    seeds = [2**64 - 4, 1, 3]
    theirs = collected_by_minari(gymnasium.make("Workshop-v0"), seeds, data_format=storage, jpeg_encoding=jpeg)
    data = rollpack.import_dataset(minari_root / "lab/made-v0", tmp_path / "data")
    assert [each.seed for each in data] == seeds and not verify(data.path).problems
    for ours, other in zip(data, theirs.iterate_episodes(), strict=True):
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            assert_same(getattr(ours, name), map_leaves(np.asarray, getattr(other, name)))
        assert_same(ours.infos, {key: values[1:] for key, values in other.infos.items()})
        reset_info = {key: values[0].tolist() for key, values in other.infos.items()}
        assert ours.metadata == {"options": {"hint": 3}, "reset_info": reset_info} and ours.log_probs is None
    assert [each.id for each in data.filter(successful=True)] == [0, 1, 2] and data.normalized_score(3) == 50
    card = (data.path / "README.md").read_text()
    assert "authors: A lab" in card and ("as JPEG" in card) == jpeg


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_back_to_minari_with_the_reset_and_the_environment(minari_root, tmp_path):
    import minari

    env = gymnasium.wrappers.TimeAwareObservation(gymnasium.make("Pendulum-v1", g=3.0, max_episode_steps=4))
    theirs = collected_by_minari(env, [5, 6])
    data = rollpack.import_dataset(minari_root / "lab", tmp_path / "data")
    ours = data.make_env(trust=True)
    ours.reset(seed=6)
    assert_same([ours.step(action)[0] for action in data[1].actions][-1], data[1].observations[-1])

    rollpack.export(data[::-1], minari_root / "back-v0")
    back = minari.load_dataset("back-v0")
    assert_same(back[0].observations, theirs[1].observations)
    assert back.storage.metadata["author"] == {"A lab"} and back.recover_environment().unwrapped.g == 3.0
    [facts] = back.storage.get_episode_metadata([0])
    assert (facts["seed"], facts["options"]) == (6, {"hint": 3})


@pytest.mark.parametrize("folder", sorted(OLD.glob("*-v0")), ids=lambda folder: folder.name)
def test_old_versions(folder, tmp_path):
    data = rollpack.import_dataset(folder, tmp_path)
    assert [(each.seed, each.terminations[-1], each.truncations[-1]) for each in data] == [(1, 1, 0), (2, 0, 1)]
    env = data.make_env()
    for episode in data:
        seen = [env.reset(seed=episode.seed)[0], *(env.step(action)[0] for action in episode.actions)]
        np.testing.assert_allclose(episode.observations, seen, atol=1e-6)
    assert "authors: The rollpack tests" in (tmp_path / "README.md").read_text()


@pytest.mark.current
def test_a_public_dataset(tmp_path):
    import minari

    folder = os.environ.get("ROLLPACK_PUBLIC_DATASETS")
    if not folder:
        pytest.skip("ROLLPACK_PUBLIC_DATASETS is not set")
    source = Path(folder, "AgileRL/human-v2")
    assert "Rodrigo de Lazcano" in cli("import", source, "-o", tmp_path / "door").stdout
    data = rollpack.load(tmp_path / "door")
    assert (len(data), data.total_steps, info(data.path)["success_rate"]) == (25, 6729, 8 / 25)
    assert data.normalized_score([-45.80706024169922, 2940.578369140625]).tolist() == [0, 100]
    for ours, theirs in zip(data, minari.MinariDataset(source / "data"), strict=True):
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            assert_same(getattr(ours, name), getattr(theirs, name))
        assert_same(ours.infos, {key: values[1:] for key, values in theirs.infos.items()})
    rollpack.export(data, tmp_path / "door-v0")
    with h5py.File(source / "data/main_data.hdf5") as file, h5py.File(tmp_path / "door-v0/data/main_data.hdf5") as back:
        for episode in data:
            group = file[f"episode_{episode.id}"]
            assert episode.seed == group.attrs["seed"]
            assert_same(back[group.name]["infos/success"][:], group["infos/success"][:])
            key = "options/initial_state_dict/qpos"
            assert back[group.name].attrs[key].tolist() == group.attrs[key].tolist()
    assert data.make_env(imports=["gymnasium_robotics"]).reset(seed=0)[0].shape == (39,)


@pytest.mark.parametrize("name", ["hopper", "breakout"])
def test_an_export_comes_back_with_its_digest_and_its_environment(name, request, tmp_path):
    original = request.getfixturevalue(name)
    rollpack.export(original, tmp_path / "x-v0")
    data = rollpack.import_dataset(tmp_path / "x-v0", tmp_path / "data", compression="zstd")
    assert data.digest == original.digest and data[1].metadata == {}
    assert_same(data.make_env().reset(seed=data[1].seed)[0], original[1].observations[0])


@pytest.fixture
def edited(tmp_path):
    """A dataset of Minari's, and a function that changes one of its episodes."""
    folder = shutil.copytree(OLD / "minari-0_4_3-v0", tmp_path / "source")

    def edit(number, **arrays):
        with h5py.File(folder / "data/main_data.hdf5", "a") as file:
            group = file[f"episode_{number}"]
            for name, change in arrays.items():
                values = change(group.pop(name)[:] if name in group else None)
                if values is not None:
                    group[name] = values
        return folder

    return edit


def test_what_only_a_later_episode_shows_is_kept_too(edited, tmp_path):
    edited(0, **{"infos/note": lambda _: ["short"] * 10})
    changes = {"infos/note": lambda _: ["long" * 300] * 12, "infos/extra": lambda _: np.arange(12)}
    data = rollpack.import_dataset(
        edited(1, observations=lambda values: values + np.float64(1e-12), **changes), tmp_path / "data"
    )
    with h5py.File(tmp_path / "source/data/main_data.hdf5") as file:
        for episode in data:
            assert episode.observations.tolist() == file[f"episode_{episode.id}/observations"][:].tolist()
    assert data[1].infos["note"][0] == "long" * 300 and data[1].infos["extra"].tolist() == list(range(12))
    assert not data[0].infos["_extra"].any() and not verify(data.path).problems


def test_stacks_that_do_not_overlap_are_stored_whole(breakout, tmp_path):
    rollpack.export(breakout[:2], tmp_path / "x-v0")
    with h5py.File(tmp_path / "x-v0/data/main_data.hdf5", "a") as file:
        file["episode_1/observations"][20, 0, 0, 0] = 99
        expected = file["episode_1/observations"][:]
    data = rollpack.import_dataset(tmp_path / "x-v0", tmp_path / "data")
    assert_same(data[1].observations, expected)
    assert not open_dataset(data.path).layout.columns["observations"].stack


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": lambda _: None}, "episode 1 lacks actions"),
        ({"actions": lambda values: values[1:]}, "episode 1 has 11 rows of actions"),
        ({"actions": lambda values: values + 5}, "episode 1 has actions outside the bounds"),
        ({"rewards": lambda values: values[1:]}, "episode 1 has 11 rewards, but its total_steps is 12"),
        ({"observations": lambda values: values[:, :2]}, "episode 1 has observations as float32"),
        ({"terminations": lambda values: ~values}, "episode 1 has terminations set at step 0"),
    ],
)
def test_a_malformed_episode(edited, tmp_path, changes, message):
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.import_dataset(edited(1, **changes), tmp_path / "data")
    assert os.listdir(tmp_path) == ["source"]


def test_a_file_among_the_arguments_of_the_environment_is_named_without_its_folder(edited, tmp_path):
    folder = edited(0)
    spec = {"id": "Arm-v0", "kwargs": {"xml_file": str(tmp_path / "alice/arm.xml"), "body": "/World/arm/tip"}}
    (folder / "data/metadata.json").write_text(json.dumps({"env_spec": json.dumps(spec)}))
    data = rollpack.import_dataset(folder, tmp_path / "data")
    recorded = open_dataset(data.path).provenance.env_table["kwargs"]
    assert recorded == {"xml_file": "./arm.xml", "body": "/World/arm/tip"}
    assert not [path for path in data.path.rglob("*") if path.is_file() and b"alice" in path.read_bytes()]


def test_a_missing_episode_and_a_module_that_must_not_be_imported(edited, tmp_path, monkeypatch):
    folder = edited(0)
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = {"id": "trap:Trap-v0", "entry_point": "trap:Trap", "kwargs": {}}
    (folder / "data/metadata.json").write_text(json.dumps({"env_spec": json.dumps(spec), "total_episodes": 3}))
    with pytest.raises(rollpack.InputError, match="episode 2 is missing"):
        rollpack.import_dataset(folder, tmp_path / "data")
    (folder / "data/metadata.json").write_text(json.dumps({"env_spec": json.dumps(spec)}))
    data = rollpack.import_dataset(folder, tmp_path / "data")
    with pytest.raises(rollpack.InputError, match="needs the module trap, and a dataset may not import one"):
        data.make_env()
