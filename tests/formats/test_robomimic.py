"""robomimic's files, as h5py writes and reads them. The tests at the end run robomimic itself."""

import importlib.util
import json
import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import h5py
import numpy as np
import pytest
from helpers import assert_same, cli, needs

import rollpack
from rollpack.formats import blocks
from rollpack.formats.foreign import rows

LENGTHS = {"demo_1": 4, "demo_9": 1, "demo_10": 5}
MASKS = {"train": ["demo_1", "demo_10"], "valid": ["demo_9"], "20_percent": ["demo_10"]}
ENV_ARGS = {"env_name": "Door", "type": 1, "env_kwargs": {"robots": ["Panda"], "control_freq": 20}}
MODEL = f"<mujoco>{'<body/>' * 10_000}</mujoco>"


@pytest.fixture(autouse=True)
def blocks_of_a_few_rows(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(rows, "_BLOCK_BYTES", 50)


def observations_of(length):
    random = np.random.default_rng(length)
    return {
        "object": random.normal(size=(length + 1, 3)),
        "agentview_depth": random.random((length + 1, 32, 32, 1), "f4"),
        "agentview_image": random.integers(256, size=(length + 1, 32, 32, 3), dtype="u1"),
        "robot0_eye_in_hand_image": random.integers(256, size=(length + 1, 32, 32, 3), dtype="u1"),
    }


def demo_of(length):
    random = np.random.default_rng(100 + length)
    demo = {
        "actions": random.uniform(-1, 1, (length, 2)),
        "states": random.normal(size=(length, 6)),
        "rewards": random.random(length),
        "dones": (np.arange(length) >= 3).astype(int),
        "actions_abs": random.normal(size=(length, 2)),
        "action_dict/gripper": random.random((length, 1), "f4"),
        "src_demo_inds": np.array([7, 3]),
    }
    for key, values in observations_of(length).items():
        demo |= {f"obs/{key}": values[:-1], f"next_obs/{key}": values[1:]}
    return demo


def without(*prefixes):
    return lambda demo: {name: values for name, values in demo.items() if not name.startswith(prefixes)}


def given_file(path, edit=dict, masks=MASKS, lang=True, **attributes):
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs.update({"env_args": json.dumps(ENV_ARGS, indent=4), "total": sum(LENGTHS.values())} | attributes)
        for name, length in LENGTHS.items():
            group = data.create_group(name)
            group.update(edit(demo_of(length)))
            group.attrs.update(num_samples=length, model_file=MODEL + name, init_state=np.full(3, 0.1))
            if lang:
                group.attrs["ep_meta"] = json.dumps({"layout_id": 3, "lang": f"open döor {length}"})
            if "action_dict" in group:
                group["action_dict"].attrs["frame"] = "world"
        for mask, demos in masks.items():
            file[f"mask/{mask}"] = np.array(demos, "S")
    return path


def imported(folder, *arguments, **options):
    folder.mkdir(exist_ok=True)
    return rollpack.import_dataset(given_file(folder / "given.hdf5", *arguments, **options), folder / "data")


def exported(data, folder):
    rollpack.export(data, folder / "export.hdf5", "robomimic")
    return contents_of(folder / "export.hdf5")


def contents_of(path):
    """Every array by its name, and every attribute as GROUP@NAME, apart from those that only rollpack reads."""
    found = {}

    def add(name, node):
        found.update({f"{name}@{key}": value for key, value in node.attrs.items()})
        if isinstance(node, h5py.Dataset):
            found[name] = node[()]

    with h5py.File(path) as file:
        file.visititems(add)
    return {name: value for name, value in found.items() if "rollpack" not in name}


def masks_in(contents):
    return {name[5:]: demos.astype(str).tolist() for name, demos in contents.items() if name.startswith("mask/")}


def in_mask(data, mask):
    return data[[mask in episode.metadata["masks"] for episode in data]]


def episode_of(length, **changes):
    return {
        "observations": np.arange(length + 1, dtype="f4")[:, None],
        "actions": np.zeros((length, 2), "f4"),
        "rewards": np.ones(length),
        "truncations": np.arange(length) == length - 1,
    } | changes


def test_a_demo_becomes_an_episode(tmp_path):
    data = imported(tmp_path)
    assert data.lengths.tolist() == list(LENGTHS.values())
    for episode in data:
        demo, seen = demo_of(episode.length), observations_of(episode.length)
        assert_same(episode.pixels, {name: seen.pop(f"{name}_image") for name in ("agentview", "robot0_eye_in_hand")})
        assert_same(episode.observations, seen)
        assert_same((episode.actions, episode.rewards), (demo["actions"], demo["rewards"]))
        assert_same(episode.sim_state, np.vstack([demo["states"], np.full(6, np.nan)]))
        further = {name: demo[name] for name in ("dones", "actions_abs")}
        assert_same(episode.infos, further | {"action_dict": {"gripper": demo["action_dict/gripper"]}})
        assert episode.has_final_observation and episode.instruction == f"open döor {episode.length}"
    assert [(each.terminations.sum(), each.truncations.sum()) for each in data] == [(1, 0), (0, 1), (1, 0)]
    assert [in_mask(data, mask).lengths.tolist() for mask in MASKS] == [[4, 5], [1], [5]]
    assert data[2].metadata["robomimic"]["attributes"]["model_file"] == MODEL + "demo_10"
    assert "robosuite/Door" in repr(data) and data._as_stored().provenance.origin.frame_rate == 20


EDITS = {
    "whole": dict,
    "raw": without("obs", "next_obs", "rewards", "dones"),
    "no next_obs": without("next_obs"),
    "part of next_obs": without("next_obs/object"),
    "no rewards or states": without("rewards", "states"),
    "only pictures": without("obs/object", "obs/agentview_depth", "next_obs"),
    "dummy states": lambda demo: demo | {"states": np.zeros(len(demo["actions"]))},
    "empty states": lambda demo: demo | {"states": np.zeros(0)},
    "a scene for each demo": lambda demo: demo | {"states": demo["states"][:, : len(demo["actions"])]},
    "nested obs": lambda demo: {name.replace("/object", "/arm/5%"): values for name, values in demo.items()},
    "LIBERO's cameras": lambda demo: {name.replace("_image", "_rgb"): values for name, values in demo.items()},
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_import_and_export_give_the_same_file(tmp_path, edit):
    data = imported(tmp_path, edit)
    assert_same(exported(data, tmp_path), contents_of(tmp_path / "given.hdf5"))
    again = rollpack.import_dataset(tmp_path / "export.hdf5", tmp_path / "again")
    assert again.digest == data.digest
    assert [each.metadata for each in again] == [each.metadata for each in data]


def test_a_raw_file_has_its_states_as_observations_and_no_rewards(tmp_path, caplog):
    episode = imported(tmp_path, EDITS["raw"])[0]
    assert_same((episode.observations[:-1], episode.sim_state[:-1]), (demo_of(4)["states"],) * 2)
    assert episode.rewards is None and not episode.has_final_observation and episode.truncations[-1]
    assert "states serve as the observations" in caplog.text


def test_narrower_states_are_filled_with_nan(tmp_path):
    states = imported(tmp_path, EDITS["a scene for each demo"])[1].sim_state
    assert_same(states[0], np.array([demo_of(1)["states"][0, 0], *[np.nan] * 4]))


def test_a_file_of_libero_has_one_instruction_which_a_join_keeps(tmp_path, caplog):
    def task(name, shift):
        def edit(demo):
            return without("next_obs")(EDITS["LIBERO's cameras"](demo)) | {"actions": demo["actions"] * shift}

        attributes = {"num_demos": 3, "macros_image_convention": "opengl", "env_args": json.dumps({"env_name": name})}
        problem = json.dumps({"language_instruction": f'"{name} it"'})
        return imported(tmp_path / name, edit, {}, lang=False, problem_info=problem, **attributes)

    lift, push = task("lift", 1), task("push", -1)
    assert (lift[0].instruction, list(lift[0].pixels)) == ("lift it", ["agentview", "robot0_eye_in_hand"])
    assert "upside down" in caplog.text
    assert_same(exported(lift, tmp_path / "lift"), contents_of(tmp_path / "lift/given.hdf5"))

    joined = exported(lift[:1].join(push[:1]), tmp_path)
    assert [json.loads(joined[f"data/demo_{row}@ep_meta"])["lang"] for row in (0, 1)] == ["lift it", "push it"]
    assert "data@problem_info" not in joined and json.loads(joined["data@env_args"])["type"] is None
    assert joined["data@num_demos"] == 2
    assert masks_in(joined) == {"lift_data_default": ["demo_0"], "push_data_default": ["demo_1"]}


def test_a_view_is_numbered_anew_and_keeps_its_masks(tmp_path):
    contents = exported(imported(tmp_path)[[2, 0]], tmp_path)
    assert masks_in(contents) == {"train": ["demo_0", "demo_1"], "20_percent": ["demo_0"]}
    assert contents["data/demo_0@model_file"] == MODEL + "demo_10" and contents["data@total"] == 9
    assert json.loads(contents["data@env_args"]) == ENV_ARGS


def test_a_converted_d4rl_file_has_a_gym_environment_and_no_final_observations(tmp_path):
    def edit(demo):
        flat = demo["obs/object"]
        return {"obs/flat": flat, "next_obs/flat": np.vstack([flat[1:], flat[-1]]), "actions": demo["actions"][:, :1]}

    env_args = {"env_name": "Pendulum-v1", "type": 2, "env_kwargs": {"g": 3}}
    data = imported(tmp_path, edit, env_args=json.dumps(env_args))
    assert data[0].observations.shape == (5, 3) and not any(each.has_final_observation for each in data)
    assert data.make_env().unwrapped.g == 3
    assert_same(exported(data, tmp_path), contents_of(tmp_path / "given.hdf5"))


def test_a_demo_may_say_whether_it_succeeded(tmp_path):
    with h5py.File(given_file(tmp_path / "given.hdf5"), "a") as file:
        for name, group in file["data"].items():
            group.attrs["success"] = name == "demo_9"
    data = rollpack.import_dataset(tmp_path / "given.hdf5", tmp_path / "data")
    assert data.filter(successful=True).lengths.tolist() == [1]


def test_a_folder_of_files_is_a_suite(tmp_path):
    (tmp_path / "given").mkdir()
    for task in ("can", "lift"):
        given_file(tmp_path / f"given/{task}.hdf5", EDITS["raw"])
    assert list(rollpack.import_dataset(tmp_path / "given", tmp_path / "suite")) == ["can", "lift"]
    with pytest.raises(rollpack.InputError, match="must name a folder"):
        rollpack.export(tmp_path / "suite", tmp_path / "all.hdf5", "robomimic")
    rollpack.export(tmp_path / "suite", tmp_path / "export", "robomimic")
    assert_same(contents_of(tmp_path / "export/lift.hdf5"), contents_of(tmp_path / "given/lift.hdf5"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without("actions"), "demo_1 lacks the array actions"),
        (without("obs", "next_obs", "states"), "demo_1 has neither obs nor states"),
        (lambda demo: {name: values[:0] for name, values in demo.items()}, "demo_1 has no steps"),
        (lambda demo: demo | {"rewards": np.ones(4)}, r"demo_9 has rewards of shape \(4,\), where there are 1 actions"),
        (lambda demo: demo | {"next_obs/object": demo["obs/object"]}, "demo_1 has next_obs/object, which is not obs/"),
        (lambda demo: demo | {"states": h5py.ExternalLink("other.hdf5", "x")}, "demo_1 has states as a link"),
    ],
)
def test_a_faulty_demo_is_refused(tmp_path, edit, message):
    with pytest.raises(rollpack.InputError, match=message):
        imported(tmp_path, edit)
    assert [path.name for path in tmp_path.iterdir()] == ["given.hdf5"]


def test_a_mask_of_numbers_is_refused(tmp_path):
    with h5py.File(given_file(tmp_path / "given.hdf5"), "a") as file:
        file["mask/best"] = [0, 2]
    with pytest.raises(rollpack.InputError, match="mask/best, which is not a list of the names of demos"):
        rollpack.import_dataset(tmp_path / "given.hdf5", tmp_path / "data")


@pytest.mark.parametrize(("has_final", "cameras"), [(True, None), (False, ["top", "wrist/1"])])
def test_every_kind_of_column_and_of_ending_comes_back(tmp_path, has_final, cameras):
    def episode(length):
        random, is_last = np.random.default_rng(length), np.arange(length) == length - 1
        states = length + (has_final or length == 3)
        pictures = random.integers(256, size=(2, states, 40, 40, 3), dtype="u1")
        return episode_of(
            length,
            observations={"arm/5%": random.normal(size=(states, 2)), "cue": (["gö"] * states, np.arange(states))},
            terminations=is_last & (length > 2),
            truncations=is_last & (length < 4),
            log_probs=random.normal(size=length).astype("f4"),
            pixels=dict(zip(cameras, pictures, strict=True)) if cameras else pictures[0],
            sim_state=random.normal(size=(states, 5)),
            infos=[{"hint": "gö", "dones": np.float32([1, 2])}] * (length - 1) + [{"episode": {"l": length}}],
            variation={"kwargs.g": length / 2},
            source="robot" if length % 2 else "human",
            seed=2**63 + length if length > 2 else None,
            metadata={"operator": length, "instruction": f"task {length}"},
        )

    data = rollpack.write([episode(length) for length in (3, 1, 2, 5)], tmp_path / "data")
    contents = exported(data, tmp_path)
    keys = {"arm.5%", "cue.0", "cue.1", *(["top_image", "wrist.1_image"] if cameras else ["camera_image"])}
    assert {name.split("/", 3)[3] for name in contents if name.startswith("data/demo_0/obs/")} == keys
    # A row that only fills the place of a final observation must not reach robomimic.
    assert any("next_obs" in name for name in contents) == has_final
    assert [contents[f"data/demo_{row}/dones"].sum() for row in range(4)] == [1, 0, 0, 1]
    assert json.loads(contents["data/demo_3@ep_meta"]) == {"lang": "task 5"}

    again = rollpack.import_dataset(tmp_path / "export.hdf5", tmp_path / "again")
    for found, expected in zip(again, data, strict=True):
        for name in ("source", "seed", "has_final_observation", "variation"):
            assert getattr(found, name) == getattr(expected, name)
        assert found.metadata.items() > expected.metadata.items()
        for name in ("observations", "terminations", "truncations", "log_probs", "pixels", "sim_state", "infos"):
            assert_same(getattr(found, name), getattr(expected, name))
    assert again.digest == data.digest


def test_an_export_that_has_been_edited_is_read_as_it_is_now(tmp_path):
    data = rollpack.write([episode_of(2, sim_state=np.ones((3, 4)))], tmp_path / "data")
    exported(data, tmp_path)
    with h5py.File(tmp_path / "export.hdf5", "a") as file:
        del file["data/demo_0/next_obs"]
        file["data/demo_0/actions_abs"] = np.ones((2, 2))
    added = rollpack.import_dataset(tmp_path / "export.hdf5", tmp_path / "added")[0]
    assert not added.has_final_observation and list(added.infos) == ["actions_abs"]
    with h5py.File(tmp_path / "export.hdf5", "a") as file:
        del file["data/demo_0/states"]
    assert rollpack.import_dataset(tmp_path / "export.hdf5", tmp_path / "deleted")[0].sim_state is None


def test_a_tenth_of_each_source_is_for_validation(tmp_path):
    sources = ["expert"] * 12 + ["noisy"] * 2
    masks = masks_in(
        exported(rollpack.write([episode_of(1, source=each) for each in sources], tmp_path / "a"), tmp_path)
    )
    names = [f"demo_{row}" for row in range(14)]
    valid = ["demo_1", "demo_11", "demo_13"]
    train = [name for name in names if name not in valid]
    assert masks == {"expert": names[:12], "noisy": names[12:], "valid": valid, "train": train}


def test_sources_that_are_splits_already_are_not_split_again(tmp_path):
    data = rollpack.write([episode_of(1, source=each) for each in ("train", "train", "test")], tmp_path / "data")
    assert masks_in(exported(data, tmp_path)) == {"train": ["demo_0", "demo_1"], "test": ["demo_2"]}


def pendulum(folder, **settings):
    settings = {"env.max_episode_steps": 6, "env.kwargs.g": 3} | settings
    return rollpack.collect("random", folder / "data", env="Pendulum-v1", episodes=3, workers=1, settings=settings)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"env.frame_skip": 2}])
def test_only_an_environment_that_gym_makes_as_it_was_gets_its_type(tmp_path, caplog, settings):
    data = pendulum(tmp_path, **settings)
    made = {"type": None, "env_kwargs": {}} if settings else {"type": 2, "env_kwargs": {"g": 3, "max_episode_steps": 6}}
    assert json.loads(exported(data, tmp_path)["data@env_args"]) == {"env_name": "Pendulum-v1", **made}
    assert ("robomimic cannot make Pendulum-v1" in caplog.text) == bool(settings)
    assert "policies stay within -1 and 1" in caplog.text
    again = rollpack.import_dataset(tmp_path / "export.hdf5", tmp_path / "again")
    assert (again.digest, again.specs["actions"]) == (data.digest, data.specs["actions"])
    assert again.make_env().unwrapped.g == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": [0, 1]}, "one vector of numbers, and this dataset has Discrete"),
        ({"actions": {"arm": np.ones((2, 1))}}, "one vector of numbers"),
        ({"observations": {"a.b": np.ones(3), "a": {"b": np.ones(3)}}}, "would both be robomimic's obs/a.b"),
        ({"metadata": {"masks": "train"}}, "masks must be a list of names"),
        ({"metadata": {"robomimic": 1}}, "robomimic is not what an import puts there"),
    ],
)
def test_what_robomimic_cannot_hold_is_refused(tmp_path, changes, message):
    data = rollpack.write([episode_of(2, **changes)], tmp_path / "data")
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.export(data, tmp_path / "export.hdf5", "robomimic")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.slow
def test_a_demo_that_is_larger_than_a_cap_on_memory(tmp_path):
    length, picture = 550, (512, 512, 3)  # That makes 430 MB in obs, and as much in next_obs.
    with h5py.File(tmp_path / "given.hdf5", "w") as file:
        demo = file.create_group("data/demo_0")
        demo.update({"actions": np.zeros((length, 2)), "obs/time": np.arange(length)})
        demo["next_obs/time"] = np.arange(length) + 1
        for name in ("obs", "next_obs"):
            demo.create_dataset(f"{name}/top_image", (length, *picture), "u1", chunks=(1, *picture), fillvalue=7)
    capped = {"prefix": ["prlimit", "--data=400000000"], "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"}}
    cli("import", tmp_path / "given.hdf5", "-o", tmp_path / "data", "--compression", "zstd", **capped)
    cli("export", tmp_path / "data", "--to", "robomimic", "-o", tmp_path / "export.hdf5", **capped)
    with h5py.File(tmp_path / "export.hdf5") as file:
        assert (file["data/demo_0/next_obs/top_image"][length - 1] == 7).all()


@pytest.fixture(scope="module")
def robomimic():
    needs(importlib.util.find_spec("robomimic"), "robomimic")
    # robomimic imports torchvision for its image encoders, which no test here uses. It is not installed.
    absent = ["torchvision", "torchvision.transforms", "torchvision.transforms.functional"]
    with pytest.MonkeyPatch.context() as patch:
        for name in absent:
            patch.setitem(sys.modules, name, MagicMock())
        from robomimic.scripts import split_train_val
        from robomimic.utils import dataset, env_utils, file_utils, obs_utils

    modalities = {"low_dim": ["flat", "object"], "rgb": ["agentview_image"]}
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": modalities})
    return SimpleNamespace(dataset=dataset, envs=env_utils, files=file_utils, split=split_train_val)


@pytest.mark.peers
@pytest.mark.parametrize("cache", [None, "all"])
def test_robomimic_loads_an_imported_files_export_as_it_does_the_file(robomimic, tmp_path, cache):
    exported(imported(tmp_path), tmp_path)
    keys = ["object", "agentview_image"]

    def as_robomimic_sees(path):
        options = {"seq_length": 2, "hdf5_cache_mode": cache, "filter_by_attribute": "train"}
        samples = robomimic.dataset.SequenceDataset(path, keys, ["actions", "rewards", "dones", "states"], **options)
        shapes = robomimic.files.get_shape_metadata_from_dataset(path, keys)
        return robomimic.files.get_env_metadata_from_dataset(path), shapes, tuple(samples[row] for row in range(9))

    found, expected = (as_robomimic_sees(tmp_path / name) for name in ("export.hdf5", "given.hdf5"))
    assert found[:2] == expected[:2]
    assert_same(found[2], expected[2])


@pytest.mark.peers
def test_robomimic_loads_and_splits_a_collected_dataset_and_makes_its_environment(robomimic, tmp_path):
    data, path = pendulum(tmp_path), tmp_path / "export.hdf5"
    exported(data, tmp_path)
    samples = robomimic.dataset.SequenceDataset(path, ["flat"], ["actions", "rewards"], filter_by_attribute="valid")
    episode, whole = data[1], samples.get_trajectory_at_index(0)
    assert len(samples) == 6
    assert_same(
        (whole["obs"]["flat"], whole["next_obs"]["flat"]), (episode.observations[:-1], episode.observations[1:])
    )
    assert_same((whole["actions"], whole["rewards"]), (episode.actions, episode.rewards))
    samples.close_and_delete_hdf5_handle()

    shapes = robomimic.files.get_shape_metadata_from_dataset(path)
    assert (shapes["ac_dim"], shapes["all_shapes"]) == (1, {"flat": [3]})
    env = robomimic.envs.create_env_from_metadata(robomimic.files.get_env_metadata_from_dataset(path)).env
    assert (env.unwrapped.g, env.spec.max_episode_steps) == (3, 6)

    robomimic.split.split_train_val_from_hdf5(path, val_ratio=0.7)
    valid = in_mask(rollpack.import_dataset(path, tmp_path / "again"), "valid")
    assert [f"demo_{each.id}" for each in valid] == sorted(robomimic.files.get_demos_for_filter_key(path, "valid"))
    assert len(valid) == 2
