"""Each export, opened by its real consumer."""

import os
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import toy_envs  # noqa: F401 - registers them
from helpers import assert_same, cli, shards

import rollpack
from rollpack.common.trees import map_leaves
from rollpack.formats import blocks
from rollpack.formats.export import export


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """A suite with both kinds of ending, in vectors, stacks and nests."""
    folder = tmp_path_factory.mktemp("suite")
    found = {
        "walker": rollpack.collect(
            "random", folder / "walker", env="mujoco_walker", episodes=20, settings={"env.max_episode_steps": 18}
        ),
        "kungfu": rollpack.collect(
            "random", folder / "kungfu", env="atari_kongfumaster", episodes=2, settings={"env.max_episode_steps": 40}
        ),
    }
    assert {bool(episode.terminations[-1]) for episode in found["walker"]} == {True, False}
    options = {"record.infos": ["trail"], "env.kwargs": {"plain_keys": True}}
    return found | {
        "nested": rollpack.collect(
            "random", tmp_path_factory.mktemp("n"), env="Nested-v0", episodes=3, settings=options
        )
    }


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 2000)


@pytest.mark.parametrize("name", ["walker", "kungfu"])
def test_d4rl(sets, tmp_path, name):
    export(sets[name].path, "d4rl", tmp_path / "flat.hdf5")
    expected = {
        "observations": lambda episode: episode.observations[:-1],
        "next_observations": lambda episode: episode.observations[1:],
        "actions": lambda episode: episode.actions,
        "rewards": lambda episode: episode.rewards,
        "terminals": lambda episode: episode.terminations,
        "timeouts": lambda episode: episode.truncations & ~episode.terminations,
        "infos/action_log_probs": lambda episode: episode.log_probs,
    }
    with h5py.File(tmp_path / "flat.hdf5") as file:
        for key, column in expected.items():
            assert_same(file[key][:], np.concatenate([column(episode) for episode in sets[name]]))


def test_an_export_appears_whole_or_not_at_all(hopper, tmp_path):
    folder = shutil.copytree(hopper.path, tmp_path / "data")
    assert "like hopper-v0" in cli("export", folder, "--to", "minari", "-o", tmp_path / "hopper", status=2).stderr
    assert "exists" in cli("export", folder, "--to", "d4rl", "-o", folder, status=2).stderr
    last = shards(folder)[-1]
    last.write_bytes(last.read_bytes()[:-1] + b"?")
    assert "altered" in cli("export", folder, "--to", "minari", "-o", tmp_path / "hopper-v0", status=1).stderr
    assert os.listdir(tmp_path) == ["data"]


@pytest.mark.current
def test_a_missing_extra_gets_the_install_command(hopper, tmp_path):
    assert "pip install '.[rlds]'" in cli("export", hopper.path, "--to", "rlds", "-o", tmp_path / "x", status=2).stderr


@pytest.fixture
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


@pytest.mark.peers
@pytest.mark.parametrize("name", ["walker", "kungfu", "nested"])
def test_minari(sets, minari_root, name):
    import minari

    data = sets[name]
    export(data.path, "minari", minari_root / f"{name}-v0")
    loaded = minari.load_dataset(f"{name}-v0")
    assert (loaded.total_episodes, loaded.total_steps) == (len(data), data.total_steps)
    assert f"{name}-v0" in minari.list_local_datasets()
    for theirs, ours in zip(loaded.iterate_episodes(), data, strict=True):
        for column in ("observations", "actions", "rewards", "terminations", "truncations"):
            assert_same(getattr(theirs, column), getattr(ours, column))
        assert_same(theirs.infos["log_probs"][1:], ours.log_probs)
        assert loaded.observation_space.contains(map_leaves(lambda column: column[0], theirs.observations))
        assert loaded.action_space.contains(map_leaves(lambda column: column[0], theirs.actions))
    if name != "nested":
        env, episode = loaded.recover_environment(), data[1]
        env.reset(seed=next(iter(loaded.storage.get_episode_metadata([1])))["seed"])
        observation, _, terminated, truncated, _ = [env.step(action) for action in episode.actions][-1]
        assert_same(observation.astype(episode.observations.dtype), episode.observations[-1])
        assert (terminated, truncated) == (episode.terminations[-1], episode.truncations[-1])
        expert = {"walker": 4592.3, "kungfu": 22736.3}[name]
        assert minari.get_normalized_score(loaded, np.array([expert])) == pytest.approx(1)


@pytest.mark.peers
def test_d3rlpy_trains_from_it_and_torchrl_loads_it(sets, minari_root, tmp_path, monkeypatch):
    import d3rlpy
    from tensordict import TensorDict
    from torchrl.data.datasets import MinariExperienceReplay

    monkeypatch.chdir(tmp_path)
    data = sets["walker"]
    export(data.path.parent, "minari", minari_root / "lab")
    buffer, _ = d3rlpy.datasets.get_minari("lab/walker-v0")
    assert_same(buffer.episodes[3].actions, data[3].actions)
    learner = d3rlpy.algos.BCConfig().create()
    history = learner.fit(
        buffer,
        n_steps=40,
        n_steps_per_epoch=10,
        show_progress=False,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    )
    assert history[-1][1]["loss"] < history[0][1]["loss"]

    # TorchRL fills a table and then keeps only its shape, so any Minari dataset, Minari's own too, comes out as zeros.
    monkeypatch.setattr(TensorDict, "memmap_like", TensorDict.memmap)
    replay = MinariExperienceReplay("lab/walker-v0", 4, root=tmp_path / "torchrl", load_from_local_minari=True)[:]
    assert_same(replay["next", "observation"].numpy(), np.concatenate([episode.observations[1:] for episode in data]))
    assert_same(replay["next", "terminated"].numpy()[:, 0], np.concatenate([episode.terminations for episode in data]))


@pytest.mark.peers
def test_jat(sets, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    export(sets["walker"].path.parent, "jat", tmp_path / "jat")
    walker = datasets.load_dataset(str(tmp_path / "jat"), "mujoco-walker", cache_dir=tmp_path / "cache")
    assert (len(walker["train"]), len(walker["test"])) == (18, 2)
    for row, episode in zip(
        [*walker["train"], *walker["test"]], sets["walker"][[*range(9), *range(10, 19), 9, 19]], strict=True
    ):
        columns = {"continuous_observations": episode.observations[:-1], "continuous_actions": episode.actions}
        assert row == {name: values.tolist() for name, values in {**columns, "rewards": episode.rewards}.items()}

    kungfu = datasets.load_dataset(str(tmp_path / "jat"), "atari-kungfumaster", cache_dir=tmp_path / "cache")
    for row, episode in zip([*kungfu["train"], *kungfu["test"]], sets["kungfu"], strict=True):
        assert_same(np.stack(row.pop("image_observations")), episode.observations[:-1].transpose(0, 2, 3, 1))
        assert row == {"discrete_actions": episode.actions.tolist(), "rewards": episode.rewards.tolist()}


READ_RLDS = """
import pickle, sys
import tensorflow_datasets as tfds
tfds.core.utils.gcs_utils._is_gcs_disabled = True
episodes = tfds.builder_from_directory(sys.argv[1]).as_dataset(split="train")
found = {int(each["episode_id"]): next(each["steps"].batch(10_000).as_numpy_iterator()) for each in episodes}
pickle.dump(found, open(sys.argv[2], "wb"))
"""


def without_tuples(tree):
    if isinstance(tree, dict | tuple):
        return {
            str(key): without_tuples(child)
            for key, child in (tree.items() if isinstance(tree, dict) else enumerate(tree))
        }
    return tree


@pytest.mark.peers
@pytest.mark.parametrize("name", ["walker", "kungfu", "nested"])
def test_rlds(sets, tmp_path, name):
    """In processes of their own, since TensorFlow and torch do not always get along in one."""
    assert cli("export", sets[name].path, "--to", "rlds", "-o", tmp_path / "rlds").stderr == ""
    subprocess.run([sys.executable, "-c", READ_RLDS, tmp_path / "rlds", tmp_path / "steps"], check=True)
    found = pickle.loads((tmp_path / "steps").read_bytes())
    assert len(found) == len(sets[name])
    for episode in sets[name]:
        steps, length, terminated = found[episode.id], len(episode), bool(episode.terminations[-1])
        assert_same(steps["observation"], without_tuples(episode.observations))
        assert_same(map_leaves(lambda column: column[:-1], steps["action"]), without_tuples(episode.actions))
        assert steps["reward"].tolist() == [*episode.rewards.tolist(), 0]
        assert steps["is_first"].tolist() == steps["is_last"].tolist()[::-1] == [True] + [False] * length
        assert steps["is_terminal"].tolist() == [False] * length + [terminated]
        assert steps["discount"][:-1].tolist() == [1] * (length - 1) + [not terminated]


@pytest.mark.peers
def test_a_minari_namespace(sets, minari_root):
    import minari

    export(sets["walker"].path, "minari", minari_root / "lab/walker-v0")
    with pytest.raises(rollpack.InputError, match="Minari needs a name"):
        export(sets["walker"].path.parent, "minari", minari_root / "my.suite")
    assert list(minari.list_local_datasets()) == ["lab/walker-v0"]


@pytest.mark.peers
def test_missions_reach_every_consumer(tmp_path, minari_root, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets
    import minari

    data = rollpack.collect("expert", tmp_path / "data", env="babyai_pickup_loc", episodes=2, workers=1)
    episode, seen = data[0], data[0].observations
    missions = seen["mission"].tolist()

    export(data.path, "jat", tmp_path / "jat")
    [row] = datasets.load_dataset(str(tmp_path / "jat"), "babyai-pickup-loc", cache_dir=tmp_path / "cache")["train"]
    grids = [[direction, *image.ravel()] for direction, image in zip(seen["direction"], seen["image"], strict=True)]
    assert row == {
        "text_observations": missions[:-1],
        "discrete_observations": grids[:-1],
        "discrete_actions": episode.actions.tolist(),
        "rewards": episode.rewards.tolist(),
    }

    export(data.path, "minari", minari_root / "pickup-v0")
    loaded = minari.load_dataset("pickup-v0")
    assert list(loaded[0].observations["mission"]) == missions
    assert loaded.recover_environment().reset(seed=episode.seed)[0]["mission"] == missions[0]

    cli("export", data.path, "--to", "rlds", "-o", tmp_path / "rlds")
    subprocess.run([sys.executable, "-c", READ_RLDS, tmp_path / "rlds", tmp_path / "steps"], check=True)
    steps = pickle.loads((tmp_path / "steps").read_bytes())[0]
    assert [text.decode() for text in steps["observation"]["mission"]] == missions


RECOVER = """
import sys, minari
data = minari.load_dataset("maze-v0")
env, episode, [facts] = data.recover_environment(), data[1], data.storage.get_episode_metadata([1])
_, info = env.reset(seed=facts["seed"])
seen, *_, truncated, _ = [env.step(action) for action in episode.actions][-1]
assert truncated and (seen["observation"].astype("f4") == episode.observations["observation"][-1]).all()
assert episode.infos["_success"][0] and episode.infos["success"][0] == info["success"]
"""


@pytest.mark.current
@pytest.mark.slow
def test_minari_recovers_an_environment_of_another_package(tmp_path, minari_root):
    settings = ["env.max_episode_steps=7", "env.kwargs.reward_type=dense", "record.infos=true"]
    job = ["random", "--env", "gymnasium_robotics:PointMaze_UMaze-v3", "--episodes", 2, "--workers", 1]
    cli("collect", *job, *(word for setting in settings for word in ("--set", setting)), "-o", tmp_path / "maze")
    assert cli("export", tmp_path / "maze", "--to", "minari", "-o", minari_root / "maze-v0").stderr == ""
    subprocess.run([sys.executable, "-c", RECOVER], check=True)


def test_minari_gets_the_info_of_the_reset(tmp_path):
    data = rollpack.collect(
        "random", tmp_path / "data", env="Taxi", episodes=2, workers=1, settings={"record.infos": True}
    )
    _, info = data.make_env().reset(seed=data[1].seed)
    assert data[1].metadata == {"reset_info": {"prob": info["prob"], "action_mask": info["action_mask"].tolist()}}
    export(data.path, "minari", tmp_path / "taxi-v0")
    with h5py.File(tmp_path / "taxi-v0/data/main_data.hdf5") as file:
        infos = file["episode_1/infos"]
        assert_same(infos["action_mask"][:], np.concatenate([[info["action_mask"]], data[1].infos["action_mask"]]))
        assert infos["_action_mask"][:].all() and np.isnan(infos["log_probs"][0])
    again = rollpack.import_dataset(tmp_path / "taxi-v0", tmp_path / "again")
    assert (again.digest, again[1].metadata) == (data.digest, data[1].metadata)


@pytest.mark.current
def test_minari_keeps_metadata_of_any_size(tmp_path, minari_root):
    import minari

    metadata = {"log": "x" * 70_000, "options": {"map": list(range(10_000))}, "reset_info": {"mass": 2.5, "speed": 0}}
    steps = {"observations": [[0.0], [1.0]], "actions": [0.5], "rewards": [1.0], "terminations": [True]}
    data = rollpack.write([steps | {"infos": {"speed": [3]}, "metadata": metadata}], tmp_path / "data")
    rollpack.export(data, minari_root / "large-v0")
    [facts] = minari.load_dataset("large-v0").storage.get_episode_metadata([0])
    assert facts["options"]["map"].tolist() == metadata["options"]["map"]
    assert rollpack.import_dataset(minari_root / "large-v0", tmp_path / "again")[0].metadata == metadata
