"""Flat files, written with h5py in the forms that D4RL's have."""

import os

import h5py
import numpy as np
import pytest
from helpers import assert_same, cli

import rollpack
from rollpack.dataset.storage.opening import open_dataset
from rollpack.formats.foreign import rows

# Each is a length, and whether the episode terminates. The time limit is 6, and the last episode is simply cut off.
EPISODES = [(6, False), (3, True), (6, True), (6, False), (1, True), (4, False)]


def true_episodes():
    random = np.random.default_rng(0)
    return [
        {
            "observations": random.normal(size=(length + 1, 11)).astype("f4"),
            "actions": random.uniform(-1, 1, (length, 3)).astype("f4"),
            "rewards": random.normal(size=length).astype("f4"),
            "terminals": (np.arange(length) == length - 1) & terminated,
            "timeouts": (np.arange(length) == 5) & (not terminated),
            "infos/qpos": random.normal(size=(length, 6)),
            "infos/action_log_probs": random.normal(size=length).astype("f4"),
        }
        for length, terminated in EPISODES
    ]


def flat_file(path, without=(), **changes):
    episodes = true_episodes()
    arrays = {key: np.concatenate([each[key] for each in episodes]) for key in episodes[0]}
    arrays["observations"] = np.concatenate([each["observations"][:-1] for each in episodes])
    arrays["next_observations"] = np.concatenate([each["observations"][1:] for each in episodes])
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            if key not in without:
                file.create_dataset(key, data=changes.get(key, lambda same: same)(values), compression="gzip")
        file["metadata/algorithm"] = np.bytes_("SAC")
        file["metadata/policy/fc0/weight"] = np.zeros((4, 11))
    return path


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(rows, "_BLOCK_BYTES", 200)


def assert_without_finals(data):
    for found, true, (_, terminated) in zip(data, true_episodes(), EPISODES, strict=True):
        assert not found.has_final_observation
        assert_same(found.observations[:-1], true["observations"][:-1])
        assert_same(found.observations[-1], true["observations"][-2])
        assert_same((found.actions, found.rewards), (true["actions"], true["rewards"]))
        assert (found.terminations[-1], found.truncations[-1]) == (terminated, not terminated)


@pytest.mark.parametrize("without", [(), ("timeouts",)])
def test_with_next_observations_every_step_is_kept(tmp_path, without):
    data = rollpack.import_dataset(flat_file(tmp_path / "any name", without), tmp_path / "data")
    for found, true, (_, terminated) in zip(data, true_episodes(), EPISODES, strict=True):
        for name in ("observations", "actions", "rewards"):
            assert_same(getattr(found, name), true[name])
        assert_same((found.infos, found.log_probs), ({"qpos": true["infos/qpos"]}, true["infos/action_log_probs"]))
        assert (found.terminations[-1], found.truncations[-1], found.seed) == (terminated, not terminated, None)
    assert "Its algorithm is SAC" in (data.path / "README.md").read_text()


@pytest.mark.parametrize("without", [("next_observations",), ("next_observations", "timeouts")])
def test_without_them_no_observation_is_borrowed(tmp_path, without):
    old_forms = {"rewards": lambda values: values[:, None], "terminals": lambda values: values.astype("f4")}
    flat = flat_file(tmp_path / "flat.hdf5", without, **old_forms)
    assert_without_finals(rollpack.import_dataset(flat, tmp_path / "data", max_episode_steps=6))


def test_next_observations_that_were_borrowed_from_the_next_episode_are_not_used(tmp_path, caplog):
    observations = np.concatenate([each["observations"][:-1] for each in true_episodes()])
    flat = flat_file(tmp_path / "flat.hdf5", next_observations=lambda _: np.roll(observations, -1, axis=0))
    assert_without_finals(rollpack.import_dataset(flat, tmp_path / "data"))
    assert "only observations moved up a row" in caplog.text


def test_borrowed_observations_are_told_from_true_ones_at_each_end(tmp_path):
    """As in D4RL's qlearning_dataset, which has no timeouts, and borrows only after a terminal."""
    episodes = true_episodes()
    for episode, following, (_, terminated) in zip(episodes, episodes[1:], EPISODES, strict=False):
        if terminated:
            episode["observations"][-1] = following["observations"][0]
    mixed = np.concatenate([each["observations"][1:] for each in episodes])
    flat = flat_file(tmp_path / "flat.hdf5", ["timeouts"], next_observations=lambda _: mixed)
    data = rollpack.import_dataset(flat, tmp_path / "data")
    for found, true, (_, terminated) in zip(data[:-1], episodes, EPISODES, strict=False):
        assert_same(found.rewards, true["rewards"])
        assert_same(found.observations[-1], true["observations"][-2 if terminated else -1])


def test_next_observations_of_fewer_bits_make_no_jumps(tmp_path):
    flat = flat_file(tmp_path / "flat.hdf5", observations=lambda values: values.astype("f8") * (1 + 1e-12))
    assert rollpack.import_dataset(flat, tmp_path / "data").lengths.tolist() == [length for length, _ in EPISODES]


def test_terminals_in_a_row_get_a_note(tmp_path, caplog):
    flat = flat_file(tmp_path / "flat.hdf5", terminals=lambda flags: flags | np.isin(np.arange(26), (6, 7)))
    assert rollpack.import_dataset(flat, tmp_path / "data").lengths.tolist()[:4] == [6, 1, 1, 1]
    assert "2 episodes began with a terminal step, right after another" in caplog.text


@pytest.mark.slow
def test_the_environment_gives_the_time_limit_the_bounds_and_a_join(tmp_path, hopper):
    with h5py.File(tmp_path / "flat.hdf5", "w") as file:
        file.update(observations=np.ones((2500, 11)), actions=np.zeros((2500, 3), "f4"), rewards=np.ones(2500))
        file["terminals"] = np.arange(2500) == 99
    error = cli("import", tmp_path / "flat.hdf5", "-o", tmp_path / "data", status=2).stderr
    assert "2,400 steps in a row without a terminal" in error and "--max-episode-steps" in error
    summary = cli("import", tmp_path / "flat.hdf5", "-o", tmp_path / "data", "--env", "mujoco_hopper").stdout
    assert "2 episodes got a truncation at the time limit" in summary
    data = rollpack.load(tmp_path / "data")
    assert (
        data.lengths.tolist() == [100, 1000, 1000, 400]
        and open_dataset(data.path).layout.action_space.high.tolist() == [1] * 3
    )
    assert data.make_env().reset(seed=0)[0].dtype == np.float64 and data.normalized_score(3234.3) == pytest.approx(100)

    mixed = hopper[:2].join(data[:1]).save(tmp_path / "mixed")
    assert_same(mixed[0].observations, hopper[0].observations.astype("f8"))
    assert_same(
        next(mixed.sampler(8, where="last", source_weights=dict(zip(mixed.sources, [0, 1], strict=True))))["rewards"],
        np.ones(8),
    )
    report = cli("verify", mixed.path, "--replay", "all").stdout
    assert "sound" in report and "Replayed 2 episodes: all match" in report and "were not collected" in report
    assert "did not collect it" in cli("video", mixed.path, "--episode", 2, "-o", tmp_path / "a.mp4", status=2).stderr


LAST = np.isin(np.arange(12), (2, 6, 11))
FELL = np.arange(12) == 6


def file_with(path, **arrays):
    """Its episodes have 3, 4 and 5 steps. Each gets a reward on its last, and the second terminates."""
    with h5py.File(path, "w") as file:
        file.update({"observations": np.arange(12.0)[:, None], "actions": np.zeros((12, 1)), "rewards": LAST * 1.0})
        file.update(arrays)
    return path


@pytest.mark.parametrize(
    "flags",
    [
        {"terminals": FELL, "episode_terminals": LAST.astype("f4"), "discrete_action": False, "version": "1.0"},
        {"terminals": FELL | np.roll(FELL, -1), "episode_terminals": LAST},
        {"terminals": FELL, "truncations": LAST & ~FELL},
        {"terminated": FELL[:, None], "truncated": (LAST & ~FELL)[:, None]},
        {"dones": LAST, "timeouts": LAST & ~FELL},
        {"dones": LAST, "infos/TimeLimit.truncated": LAST & ~FELL},
        {"terminals": FELL, "Done": LAST},
        {"is_terminal": FELL, "is_first": np.roll(LAST, 1), "is_last": LAST},
        {"terminations": FELL, "episode_starts": np.roll(LAST, 1)},
        {"terminals": FELL, "timesteps": np.r_[0:3, 0:4, 0:5]},
        {"terminals": FELL, "episode_id": np.repeat([7, 3, 7], [3, 4, 5])},
    ],
    ids="+".join,
)
def test_each_usual_spelling_of_the_flags(tmp_path, flags):
    data = rollpack.import_dataset(file_with(tmp_path / "flat.h5", **flags), tmp_path / "data")
    assert (data.lengths.tolist(), data.returns.tolist()) == ([3, 4, 5], [1, 1, 1])
    assert [(each.terminations[-1], each.truncations[-1]) for each in data] == [(0, 1), (1, 0), (0, 1)]
    assert data[0].infos.keys() <= {"TimeLimit.truncated", "episode_id", "timesteps"}


def test_dones_alone_need_the_time_limit_to_tell_how_an_episode_ended(tmp_path):
    flat = file_with(tmp_path / "flat.h5", dones=LAST)
    with pytest.raises(rollpack.InputError, match=r"not whether they terminated.*--max-episode-steps"):
        rollpack.import_dataset(flat, tmp_path / "data")
    data = rollpack.import_dataset(flat, tmp_path / "data", max_episode_steps=5)
    assert [(len(each), each.terminations[-1]) for each in data] == [(3, True), (4, True), (5, False)]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"resets": LAST}, "has the flags resets, which rollpack does not know.*rename them"),
        ({"masks": 1.0 - LAST}, "has the flags masks"),
        ({"extra/over": LAST.astype("u1")}, "has the flags extra/over"),
        ({"episode_ends": [3, 7, 12]}, "has episode_ends of shape .* replace it with a flag for each step"),
        ({"timeouts": LAST, "truncations": FELL}, "has timeouts and truncations, which should mean the same"),
        ({"episode_terminals": LAST & ~FELL}, "has a terminal at row 6, where its other flags say"),
    ],
)
def test_flags_that_are_not_understood_are_refused(tmp_path, arrays, message):
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.import_dataset(file_with(tmp_path / "flat.h5", terminals=FELL, **arrays), tmp_path / "data")
    assert os.listdir(tmp_path) == ["flat.h5"]


@pytest.mark.parametrize(
    ("name", "values"), [("infos", np.ones((12, 2))), ("infos/touching", FELL), ("costs", FELL * 1.0)]
)
def test_other_columns_become_infos(tmp_path, name, values):
    data = rollpack.import_dataset(file_with(tmp_path / "flat.h5", terminals=LAST, **{name: values}), tmp_path / "data")
    assert_same(data[1].infos, {name.rpartition("/")[2]: values[3:7]})


def test_a_long_episode_needs_no_time_limit_where_next_observations_show_it_unbroken(tmp_path):
    states = np.arange(1501.0)[:, None]
    with h5py.File(tmp_path / "flat.h5", "w") as file:
        file.update(observations=states[:-1], next_observations=states[1:], actions=states[1:], rewards=states[1:])
        file["terminals"] = np.arange(1500) == 1499
    [found] = rollpack.import_dataset(tmp_path / "flat.h5", tmp_path / "data")
    assert_same(found.observations, states)
    with h5py.File(tmp_path / "flat.h5", "a") as file:
        file["next_observations"][-1] = states[0]  # Now they are only the observations, rolled up a row.
    with pytest.raises(rollpack.InputError, match="1,500 steps in a row without a terminal"):
        rollpack.import_dataset(tmp_path / "flat.h5", tmp_path / "rolled")


@pytest.mark.parametrize("mode", ["r", "a"])
def test_a_file_that_the_caller_has_open(tmp_path, mode):
    with h5py.File(file_with(tmp_path / "flat.h5", terminals=LAST), mode) as file:
        assert len(rollpack.import_dataset(tmp_path / "flat.h5", tmp_path / "data")) == 3
        assert file["rewards"][2] == 1


def test_the_dataset_names_no_folder_of_this_machine(tmp_path):
    home = tmp_path / "alice"
    home.mkdir()
    (home / "flat_file_envs.py").write_text("")
    flat = flat_file(home / "flat.hdf5")
    data = rollpack.import_dataset(flat, home / "data", env="Hopper-v4", imports=[home / "flat_file_envs.py"])
    assert open_dataset(data.path).provenance.imports == ("flat_file_envs.py",)
    assert not [path for path in data.path.rglob("*") if path.is_file() and b"alice" in path.read_bytes()]


def with_a_nan(values):
    return np.where(np.arange(len(values)) == 7, np.nan, values.T).T


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"without": ["terminals"]}, "the file lacks terminals"),
        ({"actions": lambda values: values[1:]}, r"has actions of shape \(25, 3\), where there are 26 rewards"),
        ({"next_observations": lambda values: values[:, 1:]}, "next_observations of another shape"),
        ({"terminals": lambda values: values * 3}, "terminals that are not one flag"),
        ({"rewards": with_a_nan}, r"episode 1 \(rows 6 to 8\) has rewards that are NaN or infinite, first at step 1"),
        ({"actions": with_a_nan}, r"episode 1 \(rows 6 to 8\) has actions that are NaN"),
    ],
)
def test_a_malformed_file(tmp_path, options, message):
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.import_dataset(flat_file(tmp_path / "flat.hdf5", **options), tmp_path / "data")
    assert os.listdir(tmp_path) == ["flat.hdf5"]


def test_a_file_leads_to_no_other(tmp_path):
    with h5py.File(flat_file(tmp_path / "flat.hdf5", without=["actions"]), "a") as file:
        file["actions"] = h5py.ExternalLink(flat_file(tmp_path / "private.hdf5"), "actions")
    with pytest.raises(rollpack.InputError, match="has actions as a link"):
        rollpack.import_dataset(tmp_path / "flat.hdf5", tmp_path / "data")


def test_what_is_of_no_known_format(tmp_path, hopper):
    (tmp_path / "notes.txt").write_text("PK and more")
    (tmp_path / "pointer.hdf5").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "half.hdf5").write_bytes(flat_file(tmp_path / "half.hdf5").read_bytes()[:3000])
    for path, message in [
        (tmp_path / "notes.txt", "neither a thin file nor"),
        (tmp_path / "pointer.hdf5", "Git LFS pointer"),
        (tmp_path / "half.hdf5", "truncated file"),
        (tmp_path / "nothing", "does not exist"),
        (hopper.path, "a rollpack dataset already"),
    ]:
        with pytest.raises(rollpack.InputError, match=message):
            rollpack.import_dataset(path, tmp_path / "data")


def test_a_folder_of_files_becomes_a_suite(tmp_path):
    (tmp_path / "files").mkdir()
    for name in ("medium", "expert"):
        flat_file(tmp_path / "files" / f"{name}.hdf5")
    suite = rollpack.import_dataset(tmp_path / "files", tmp_path / "suite")
    assert {task: data.total_steps for task, data in suite.items()} == {"expert": 26, "medium": 26}


def test_actions_have_the_bounds_of_their_space_only_if_they_keep_to_them(tmp_path):
    for scale, high in ((1, [1, 1, 1]), (3, None)):
        flat = flat_file(tmp_path / "flat.hdf5", actions=lambda values: values * scale)  # noqa: B023
        data = rollpack.import_dataset(flat, tmp_path / f"times {scale}", env="Hopper-v4")
        assert np.array(data.specs["actions"].high).tolist() == high
        assert "sound" in cli("verify", data.path).stdout


def test_the_data_of_a_retired_version_is_not_recorded_as_the_newer_one(tmp_path):
    with h5py.File(tmp_path / "flat.hdf5", "w") as file:
        file.update(observations=np.ones((9, 23)), actions=np.zeros((9, 7)), rewards=np.ones(9), terminals=np.zeros(9))
    data = rollpack.import_dataset(tmp_path / "flat.hdf5", tmp_path / "data", env="Pusher-v4")
    assert open_dataset(data.path).provenance.env_id == "Pusher-v4"
