"""The [env] keys that set an environment up as a lab does, text observations, and reports of success."""

import shutil

import gymnasium
import h5py
import numpy as np
import pytest
from helpers import LAB, assert_same, cli, first_columns, info, resolved_for, shards
from lab_envs import rightwards

import rollpack
from rollpack.cli import printing
from rollpack.common import trees
from rollpack.dataset.storage.episode_table import UNKNOWN
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify
from rollpack.formats.export import export
from rollpack.recipes.request import read_request
from rollpack.replay.verifying import compare_with_replay
from rollpack.report.health import warnings_about
from rollpack.report.page import render_page


def walk(**overrides):
    return first_columns(rightwards, env__id="Walk-v0", **overrides)


def replayed(env, episode):
    """What an environment observes, given the episode's seed and actions, with a first axis for time."""
    seen = [env.reset(seed=episode.seed)[0], *(env.step(action)[0] for action in episode.actions)]
    return trees.fold(seen[0], lambda keys, _: np.array([trees.value_at(each, keys) for each in seen]))


def test_frame_skip_sums_rewards_and_keeps_the_tasks_own_time_limit():
    columns = walk(env__frame_skip=3)
    assert columns["observations"][:, 0].tolist() == [0, 3, 6, 9, 10]
    assert columns["rewards"].tolist() == [1 + 2 + 3, 4 + 5 + 6, 7 + 8 + 9, 10]
    assert resolved_for(rightwards, env__id="Walk-v0", env__frame_skip=3).recipe.env.max_episode_steps == 4
    for limit, frames in [(2, 6), (4, 10), (6, 18)]:
        assert walk(env__frame_skip=3, env__max_episode_steps=limit)["observations"][-1, 0] == frames


@pytest.mark.parametrize("frame_skip", [1, 3])
def test_stop_on_terminates_at_the_very_frame_of_the_goal_that_reset_was_given(frame_skip):
    columns = walk(env__stop_on="success", env__reset_options={"goal": 5}, env__frame_skip=frame_skip)
    assert columns["observations"][-1].tolist() == [5, 5]
    assert (columns["terminations"][-1], columns["truncations"][-1]) == (True, False)


def test_mujoco_leaves_the_fast_path_to_skip_frames_but_not_to_stack_them():
    assert resolved_for("random", env__id="Hopper-v4", env__frame_stack=3).collector.on_fast_path
    resolved = resolved_for("random", env__id="HalfCheetah-v4", env__frame_skip=2)
    assert not resolved.collector.on_fast_path and resolved.recipe.env.max_episode_steps == 500


def test_a_wrapper_on_mujoco_is_checked_and_gets_a_new_environment_for_each_episode():
    resolved = resolved_for("random", env__id="Hopper-v4", env__wrappers=["ClipAction"])
    assert not resolved.plans["default"].is_known_to_repeat
    simulator = resolved.collector.simulator(1)
    start, first = simulator.reset(0, 3), simulator.environment(0)
    assert_same(simulator.reset(0, 3), start)
    assert simulator.environment(0) is not first


@pytest.mark.parametrize("name", [f"{LAB}:ScaleReward", "lab_envs:ScaleReward", "lab_envs.ScaleReward"])
def test_wrappers_apply_in_order(name):
    wrappers = [{"name": name, "kwargs": {"factor": -2}}, "FlattenObservation", {"name": name, "kwargs": {"factor": 5}}]
    assert walk(env__wrappers=wrappers)["rewards"][:2].tolist() == [-10, -20]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env__wrappers": ["FlattenObservations"]}, "Did you mean FlattenObservation"),
        ({"env__wrappers": ["lab_envs:ScaleReward"]}, "lab_envs:ScaleReward failed: .*factor"),
        ({"env__wrappers": ["builtins:str"]}, "must return a Gymnasium environment"),
        ({"env__wrappers": [{"name": "X", "kwarg": {}}]}, "unknown key env.wrappers.0.kwarg. Did you mean kwargs"),
        ({"env__reset_options": {"goal": None}}, "env.reset_options: should hold only"),
        ({"env__id": "atari_pong", "env__stop_on": "success"}, "env.stop_on does not apply"),
    ],
)
def test_bad_settings_are_named(overrides, message):
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for("random", **{"env__id": "Walk-v0"} | overrides)


def test_a_dataset_cannot_run_its_wrappers_by_itself(tmp_path):
    (tmp_path / "own_wrappers.py").write_text("from lab_envs import ScaleReward")
    wrapper = {"name": f"{tmp_path}/own_wrappers.py:ScaleReward", "kwargs": {"factor": 3}}
    data = rollpack.collect(
        "random", tmp_path / "d", env="CartPole-v1", episodes=1, settings={"env.wrappers": [wrapper]}
    )
    assert "./own_wrappers.py:ScaleReward" in (data.path / "README.md").read_text().partition("runs this code")[2]
    for refused in ({}, {"trust": True}, {"imports": [LAB]}):
        with pytest.raises(rollpack.InputError, match=r"need the module .*own_wrappers.py"):
            data.make_env(**refused)
    (tmp_path / "elsewhere").mkdir()
    shutil.move(tmp_path / "own_wrappers.py", tmp_path / "elsewhere")
    shutil.copy(LAB, tmp_path / "elsewhere")
    assert (
        "all match"
        in cli("verify", data.path, "--replay", 1, "--import", tmp_path / "elsewhere/own_wrappers.py").stdout
    )


def test_the_name_of_a_task_reaches_nested_arguments(tmp_path):
    (tmp_path / "suite.toml").write_text(
        """
        policy = "random"
        tasks = ["Walk"]
        env = { id = "{name}-v0", kwargs = { label = ["of {name}"], key = "./{name}.txt" } }
        """
    )
    env = read_request(tmp_path / "suite.toml", {}).recipes["Walk"].env
    assert (env.id, env.kwargs) == ("Walk-v0", {"label": ["of Walk"], "key": str(tmp_path / "Walk.txt")})


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    def policy(observation, state, rng):
        assert type(observation["said"]) is str and observation["count"].shape == (3,)
        return len(observation["said"]) % 2, None

    settings = {"env.frame_stack": 3}
    return rollpack.collect(
        policy, tmp_path_factory.mktemp("talk"), env="Talk-v0", episodes=4, workers=1, settings=settings
    )


def test_text_is_stored_as_it_was_said_and_frames_once(talk):
    for episode in talk:
        plain = replayed(gymnasium.make("Talk-v0"), episode)
        assert episode.observations["said"].tolist() == plain["said"].tolist()
        assert episode.actions.tolist() == [len(text) % 2 for text in plain["said"][:-1]]
        assert episode.observations["count"][:4].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]
        assert_same(episode.observations["eye"][:, :, 0, 0], episode.observations["count"].astype(np.uint8))
        assert_same(replayed(talk.make_env(), episode), episode.observations)
    assert len({text for episode in talk for text in episode.observations["said"]}) == 4
    with h5py.File(shards(talk.path)[0]) as shard:
        assert (shard["observations/count"].shape, shard["observations/eye"].shape) == ((28,), (28, 32, 32))
    assert not verify(talk.path).problems and not compare_with_replay(open_dataset(talk.path), None).differences


@pytest.mark.parametrize("memory", [None, 0])
def test_text_and_stacks_are_sampled(talk, memory):
    data = rollpack.load(talk.path, memory=memory)
    batch = next(data.sampler(40, columns=["observations", "next_observations", "episode_index", "timestep"]))
    data.check(batch)
    for row, (position, step) in enumerate(zip(batch["episode_index"], batch["timestep"], strict=True)):
        for key, values in data[position].observations.items():
            assert np.array_equal(batch["observations"][key][row], values[step])
            assert np.array_equal(batch["next_observations"][key][row], values[step + 1])
    assert data.observation_statistics().mean["said"] is None and data.specs["observations"]["said"].kind == "Text"


def test_text_is_exported_and_stays_text_in_the_report(talk, tmp_path):
    export(talk.path, "d4rl", tmp_path / "flat.hdf5")
    with h5py.File(tmp_path / "flat.hdf5") as file:
        assert file["next_observations/said"].asstr()[:6].tolist() == talk[0].observations["said"][1:].tolist()
    page = render_page(open_dataset(talk.path), [], False, clips=False)
    assert "The commonest observations/said" in page and "<é>" not in page


@pytest.mark.parametrize(("word", "message"), [("x" * 25, "25 bytes"), ("x\0", "zero byte"), (7, "says text")])
def test_text_is_never_cut(word, message):
    with pytest.raises(rollpack.CollectionError, match=message):
        first_columns("random", env__id="Talk-v0", env__kwargs={"words": [word]})


LADDER = """
episodes = 30
env.id = "Walk-v0"
[sources]
far.policy = "py:walker.py:make"
near = { policy = "py:walker.py:make", kwargs.steps = 3 }
"""
WALKER = """
def make(observation_space, action_space, steps=7):
    return lambda observation, state, rng: (2 if observation[0] < steps else 1, None)
"""


@pytest.mark.parametrize("key", ["success", "is_success"])
@pytest.mark.slow
def test_success_is_shown_by_source(tmp_path, key, capsys):
    (tmp_path / f"walker_{key}.py").write_text(WALKER)
    (tmp_path / "ladder.toml").write_text(LADDER.replace("walker", f"walker_{key}"))
    data = rollpack.collect(tmp_path / "ladder.toml", tmp_path / "d", workers=1, settings={"env.kwargs.key": key})
    rates = {}
    for name, end in [("far", 7), ("near", 3)]:
        goals = np.array([np.random.default_rng(episode.seed).integers(1, 8) for episode in data.filter(source=name)])
        rates[name] = np.mean(goals <= end if key == "success" else goals == end)
    facts = info(data.path)
    assert {name: source["success_rate"] for name, source in facts["sources"].items()} == rates
    assert 0 < facts["success_rate"] == pytest.approx(np.mean(list(rates.values())))

    (data.path / "index.h5").unlink()
    stored = open_dataset(data.path)
    printing.print_summary(data.path, stored)
    printing.print_suite([printing.TaskRow("walk", stored, None, None)])
    printed = capsys.readouterr().out
    assert f"success {rates['near']:.1%}, from" in printed and f"far {rates['far']:.1%}, near" in printed
    assert f"<td>{rates['near']:.1%}</td>" in render_page(stored, [], False, clips=False)


def test_no_success_is_shown_where_none_is_reported_and_a_misspelt_stop_on_is(tmp_path):
    settings = {"env.kwargs.key": "arrived", "env.stop_on": "arived"}
    data = rollpack.collect(rightwards, tmp_path, env="Walk-v0", episodes=1, settings=settings)
    assert open_dataset(data.path).success_rate() is None
    assert any("arived, which ended no episode" in warning for warning in warnings_about(open_dataset(data.path)))


def test_success_is_no_part_of_the_digest_and_has_no_rate_if_an_episode_lacks_it(tmp_path):
    data = rollpack.collect("random", tmp_path, env="Walk-v0", episodes=20, workers=1)
    assert data.digest == "bac237c20d554a49873b53e39b1d863e56c7af5aed8ec0e6afdc81aa89bbdce3"
    stored = open_dataset(data.path)
    assert stored.success_rate() > 0
    stored.episodes["success"][0] = UNKNOWN
    assert stored.success_rate() is None


@pytest.mark.parametrize(
    ("env_id", "pixels"),
    [
        ("Hopper-v4", {"size": 24}),
        ("atari_breakout", {"size": 40}),
        pytest.param("CartPole-v1", {"size": 40}, marks=pytest.mark.current),
    ],
)
@pytest.mark.slow
def test_make_env_gives_the_stored_pixels(tmp_path, opengl, env_id, pixels):
    settings = {"record.pixels": pixels, "env.max_episode_steps": 6, "env.frame_skip": 2}
    data = rollpack.collect("random", tmp_path, env=env_id, episodes=2, workers=1, settings=settings)
    env = data.make_env(pixels=True)
    for episode in data:
        assert_same(replayed(env, episode), episode.pixels)
        assert_same(env.render(), episode.pixels[-1])
        assert env.observation_space.contains(episode.pixels[0]) and (episode.pixels[0] != episode.pixels[-1]).any()


def test_make_env_has_no_pixels_to_give_unless_they_were_recorded(hopper):
    with pytest.raises(rollpack.InputError, match=r"record\.pixels"):
        hopper.make_env(pixels=True)
