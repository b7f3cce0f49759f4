"""Round trips between rollpack and LeRobot's format, in both directions."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import assert_same
from robot_demos import FPS, JOINTS, TASKS

import rollpack

pytestmark = pytest.mark.current

FROZEN = Path(__file__).parent / "frozen"


def round_trip(data, folder, **options):
    rollpack.export(data, folder / "export", "lerobot", codec="lossless", **options)
    return rollpack.import_dataset(folder / "export", folder / "back")


def assert_same_but_for_final_observations(back, data):
    for ours, theirs in zip(back, data, strict=True):
        for name in ("source", "seed", "actions", "rewards", "log_probs", "terminations", "truncations"):
            assert_same(getattr(ours, name), getattr(theirs, name))
        # An export leaves out the masks that are always true.
        assert_same(ours.infos, {key: values for key, values in theirs.infos.items() if not key.startswith("_")})
        assert not ours.has_final_observation
        for name in ("observations", "pixels", "sim_state"):
            assert_same(without_last(getattr(ours, name)), without_last(getattr(theirs, name)))


def without_last(values):
    if isinstance(values, dict):
        return {key: without_last(each) for key, each in values.items()}
    return None if values is None else values[:-1]


def test_a_collected_dataset(hopper, tmp_path):
    back = round_trip(hopper, tmp_path)
    assert_same_but_for_final_observations(back, hopper)
    assert back._as_stored().layout.has_spaces_of(hopper._as_stored().layout)


def test_nested_observations_cameras_endings_and_success(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [
        {
            "observations": {"arm": {"a/b": rng.random((4, 1))}, "goal": rng.random((4, 2, 2))},
            "actions": rng.integers(0, 3, 3),
            "rewards": rng.random(3),
            "terminations": [False, False, terminated],
            "truncations": [False, False, truncated],
            "pixels": {name: rng.integers(0, 256, (4, 16, 16, 3), np.uint8) for name in ("top", "left.wrist")},
            "infos": {"is_success": [False, True, terminated], "cost": rng.random(3)},
            "instruction": f"Stack {terminated + truncated}.",
        }
        for terminated, truncated in [(True, False), (False, True), (True, True)]
    ]
    data = rollpack.write(episodes, tmp_path / "data")
    back = round_trip(data, tmp_path, fps=12.5)
    assert_same_but_for_final_observations(back, data)
    assert [episode.instruction for episode in back] == ["Stack 1.", "Stack 1.", "Stack 2."]
    assert_same(back._as_stored().episodes["success"], data._as_stored().episodes["success"])


def test_the_tasks_of_a_suite_become_sources(tmp_path):
    for task in ("left", "right"):
        rollpack.import_dataset(FROZEN / "v2.1", tmp_path / "suite" / task)
    back = round_trip(tmp_path / "suite", tmp_path)
    wanted = [(task, sentence) for task in ("left", "right") for sentence in TASKS]
    assert [(episode.source, episode.instruction) for episode in back] == wanted


def test_a_robot_keeps_the_names_of_its_features_and_joints(tmp_path):
    source = tmp_path / "source"
    for path in filter(Path.is_file, (FROZEN / "v2.1").rglob("*")):
        copy = Path(str(source / path.relative_to(FROZEN / "v2.1")).replace("images.top", "image"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        content = path.read_bytes()
        copy.write_bytes(content.replace(b"images.top", b"image") if path.name == "info.json" else content)
    data = rollpack.import_dataset(source, tmp_path / "data")
    assert data[0].pixels.keys() == {"image", "wrist"}
    assert round_trip(data, tmp_path).digest == data.digest

    before, after = (json.loads((tmp_path / name / "meta/info.json").read_text()) for name in ("source", "export"))
    assert after["features"].keys() == before["features"].keys()
    assert after["features"]["action"]["names"] == after["features"]["observation.state"]["names"] == JOINTS
    assert (after["robot_type"], after["fps"]) == ("arm", FPS)


def test_a_join_keeps_the_names_that_its_parts_agree_on(tmp_path):
    data = rollpack.import_dataset(FROZEN / "v2.1", tmp_path / "data")
    fewer = round_trip(data[:1].select(["observations", "actions", "terminations", "truncations"]), tmp_path)
    rollpack.export(data[1:].join(fewer), tmp_path / "joined", "lerobot")
    info = json.loads((tmp_path / "joined/meta/info.json").read_text())
    assert (info["robot_type"], info["features"]["action"]["names"]) == ("arm", JOINTS)


def test_robomimic_gets_no_next_obs_once_the_final_observation_is_lost(hopper, tmp_path):
    rollpack.export(hopper[:1], tmp_path / "first.hdf5", "robomimic")
    back = round_trip(rollpack.import_dataset(tmp_path / "first.hdf5", tmp_path / "data"), tmp_path)
    rollpack.export(back, tmp_path / "second.hdf5", "robomimic")
    with h5py.File(tmp_path / "first.hdf5") as first, h5py.File(tmp_path / "second.hdf5") as second:
        assert "next_obs" in first["data/demo_0"] and "next_obs" not in second["data/demo_0"]


def test_the_frame_rate_survives_another_format_and_a_new_one_replaces_it(tmp_path):
    rollpack.export(rollpack.import_dataset(FROZEN / "v2.1", tmp_path / "data"), tmp_path / "demos.hdf5", "robomimic")
    data = rollpack.import_dataset(tmp_path / "demos.hdf5", tmp_path / "demos")
    for name, fps in {"same": None, "slower": 3}.items():
        assert round_trip(data, tmp_path / name, fps=fps)._as_stored().provenance.origin.frame_rate == (fps or FPS)


def test_the_draws_of_a_varied_environment(tmp_path):
    settings = {"env.vary.kwargs.g": {"uniform": [5, 9]}, "env.max_episode_steps": 3}
    data = rollpack.collect("random", tmp_path / "data", env="Pendulum-v1", episodes=2, workers=1, settings=settings)
    for ours, theirs in zip(round_trip(data, tmp_path), data, strict=True):
        assert ours.variation == theirs.variation != {}
        assert_same(ours.actions, theirs.actions)
