"""Environments that a function makes: single ones, and vector ones that can or cannot seed each episode."""

import functools
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import countdowns
import gymnasium
import numpy as np
import pytest
from helpers import cli, first_episodes, is_reproducible, resolved_for, shards

import rollpack
from rollpack.collectors.trace import Trace

FILE = countdowns.__file__


def resolved(name, **kwargs):
    settings = {key: kwargs.pop(key) for key in list(kwargs) if "__" in key}
    return resolved_for("random", env__id=f"py:{FILE}:{name}", env__kwargs=kwargs, **settings)


def episodes_of(recipe, count):
    return first_episodes(recipe, count, lanes=recipe.plans["default"].lanes)


def assert_whole(observations, actions, rewards, terminations):
    assert observations[0, 0] in (countdowns.SHORT, countdowns.LONG)
    assert observations[:, 0].tolist() == list(range(len(actions), -1, -1))
    assert len(set(observations[:, 1])) == 1
    assert observations[1:, 2].tolist() == actions.tolist()
    assert (rewards == 1).all() and terminations[-1]


def assert_all_whole(episodes):
    for episode in episodes:
        assert_whole(*(episode.arrays[path] for path in ("observations", "actions", "rewards", "terminations")))


@pytest.mark.slow
def test_a_file_is_kept_and_runs_only_when_the_user_names_it(tmp_path):
    shutil.copy(FILE, tmp_path / "my_envs.py")
    flags = ["--env", "py:my_envs.py:single", "--set", "env.kwargs.reward=2.5", "--workers", 1, "-o", "data"]
    cli("collect", "random", *flags, "--episodes", 3, cwd=tmp_path)
    data = rollpack.load(tmp_path / "data")
    assert (data[0].rewards == 2.5).all() and is_reproducible(data)
    assert (data.path / "policies/code/my_envs.py").read_text() == Path(FILE).read_text()
    assert str(tmp_path) not in (data.path / "recipe.toml").read_text()
    with pytest.raises(rollpack.InputError, match=r"needs the module .*my_envs\.py.*--import"):
        data.make_env()
    cli("verify", "data", "--replay", 3, "--import", "my_envs.py", cwd=tmp_path)

    (tmp_path / "my_envs.py").write_text(Path(FILE).read_text().replace("2, 40", "3, 40"))
    assert (
        "my_envs.py has been edited" in cli("collect", "random", *flags, "--episodes", 5, cwd=tmp_path, status=2).stderr
    )
    cli("collect", "data/recipe.toml", "-o", "data", "--episodes", 9, cwd=tmp_path)
    assert {len(episode) for episode in rollpack.load(tmp_path / "data")} == {countdowns.SHORT, countdowns.LONG}


def test_a_dataset_cannot_call_a_function_of_its_choice(tmp_path):
    from rollpack.dataset.schema.origin import Origin
    from rollpack.replay.environment import RecordedEnvironment

    origin = Origin.from_json({**Origin("arrays").to_json(), "environment": {"id": "py:os:getcwd"}})
    with pytest.raises(rollpack.InputError, match="py:os:getcwd needs the module os"):
        RecordedEnvironment.of_origin(origin, (), trust=True).make_env()


def test_a_function_in_python_gives_the_episodes_of_its_id(tmp_path):
    options = {"episodes": 4, "workers": 1}
    data = rollpack.collect("random", tmp_path, env=lambda: gymnasium.make("CartPole-v1"), **options)
    expected = first_episodes(resolved_for("random", env__id="CartPole-v1"), 4)
    for episode, other in zip(data, expected, strict=True):
        np.testing.assert_array_equal(episode.observations, other.arrays["observations"])
    np.testing.assert_array_equal(data.make_env().reset(seed=data[1].seed)[0], data[1].observations[0])
    with pytest.raises(rollpack.InputError, match=r"env\.id"):
        rollpack.collect("random", tmp_path, env=lambda: gymnasium.make("CartPole-v0"), **options)


def test_a_value_that_the_workers_would_miss_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(countdowns, "REWARD", 2.0)
    with pytest.raises(rollpack.RollpackError, match="another environment in a worker than in your script"):
        rollpack.collect("random", tmp_path, env=countdowns.with_shared_reward, episodes=1, workers=1)
    assert not shards(tmp_path)


def test_what_a_function_holds_is_part_of_its_id():
    from rollpack.recipes.env_functions import id_of_function

    def with_reward(reward):
        return lambda: countdowns.single(reward)

    partials = [functools.partial(countdowns.single, reward) for reward in (1, 2, 1)]
    for first, second, third in (map(id_of_function, partials), map(id_of_function, map(with_reward, (1, 2, 1)))):
        assert first == third != second
    assert id_of_function(countdowns.single) == "py:countdowns:single"


@pytest.mark.slow
def test_a_script_may_move_and_raise_its_budget_but_not_change_its_function(tmp_path):
    def run(name, reward, episodes):
        lines = [
            "import rollpack, countdowns",
            *["#"] * episodes,
            "def make():",
            f"    return countdowns.single({reward})",
        ]
        lines.append(f"rollpack.collect('random', 'data', env=make, episodes={episodes}, workers=1)")
        (tmp_path / name).write_text("\n".join(lines))
        return subprocess.run([sys.executable, name], cwd=tmp_path, capture_output=True, text=True)

    shutil.copy(FILE, tmp_path)
    assert run("first.py", 1, 2).returncode == run("second.py", 1, 4).returncode == 0
    assert "InputError" in run("second.py", 2, 6).stderr
    data = rollpack.load(tmp_path / "data")
    assert len(data) == 4 and "countdowns.single(1)" in (data.path / "policies/code/__main__.txt").read_text()
    with pytest.raises(rollpack.InputError, match="was a function in Python"):
        data.make_env()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (countdowns.Countdown(), "Pass a function that makes one"),
        (functools.partial(lambda env: env, countdowns.Countdown()), "returns the same environment at each call"),
        (7, "`env` is an id, or a function"),
        (lambda: None, "must return an environment, not None"),
        (lambda: 1 / 0, "Cannot make object:function-.*ZeroDivisionError"),
        (f"py:{FILE}", "not of the form py:FILE.py:NAME"),
        (f"py:{FILE}:singel", "has no function singel. Did you mean single"),
        ("py:absent.py:make", "there is no such file"),
        (functools.partial(countdowns.arrays, fixed_seed=7), "seeds itself.*an argument `seed`"),
    ],
)
def test_bad_functions_are_refused_before_anything_is_written(env, message, tmp_path):
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.collect("random", tmp_path / "data", env=env, episodes=1)
    assert not (tmp_path / "data").exists()


@pytest.mark.current
def test_pictures_need_a_function_that_can_draw():
    from rollpack.recipes.env_functions import id_of_function

    def shape_with(function):
        recipe = resolved_for("random", env__id=id_of_function(function), record__pixels=True)
        return recipe.header.layout.columns["pixels"].shape

    assert shape_with(lambda render_mode=None: gymnasium.make("CartPole-v1", render_mode=render_mode)) == (400, 600, 3)
    assert shape_with(lambda: gymnasium.make("CartPole-v1", render_mode="rgb_array")) == (400, 600, 3)
    with pytest.raises(rollpack.InputError, match="needs an argument `render_mode`"):
        shape_with(lambda: gymnasium.make("CartPole-v1"))


@pytest.mark.current
@pytest.mark.parametrize(
    "kwargs",
    [{"mode": "NextStep"}, {"mode": "SameStep"}, {"mode": "Disabled"}, {"size": 1}, {"asynchronous": True}],
    ids=str,
)
def test_a_vector_that_seeds_each_episode_gives_those_of_a_single_environment(kwargs):
    settings = {"record__infos": True, "env__frame_stack": 2, "env__max_episode_steps": 30}
    recipe = resolved("vector", **kwargs, **settings)
    assert recipe.not_reproducible is None
    found, expected = episodes_of(recipe, 12), first_episodes(resolved("single", **settings), 12)
    assert [(each.digest, each.success) for each in found] == [(each.digest, each.success) for each in expected]
    assert {each.success for each in found} == {0, 1}
    with closing(recipe.collector.make_env()) as env:
        np.testing.assert_array_equal(env.reset(seed=found[5].seed)[0][-1], found[5].arrays["observations"][0])


@pytest.mark.current
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_that_lists_its_infos(mode):
    found = episodes_of(resolved("listing_infos", mode=mode, record__infos=True), 6)
    expected = first_episodes(resolved("single", record__infos=True), 6)
    assert [each.digest for each in found] == [each.digest for each in expected]


def test_rows_that_differ_make_as_many_episodes_each():
    lengths = [episode.length for episode in episodes_of(resolved("with_limits", limits=[200, 60, 200]), 12)]
    assert sorted(lengths) == [60] * 4 + [200] * 8


UNSEEDED = {
    "next step": ("arrays", {}),
    "same step": ("arrays", {"same_step": "with final"}),
    "seeded when made": ("arrays_seeded_when_made", {}),
    "global generator": ("vector", {"size": 16, "source": "global"}),
    "VecEnv": pytest.param("vec_env", {}, marks=pytest.mark.current),
}


@pytest.mark.parametrize(("name", "kwargs"), UNSEEDED.values(), ids=UNSEEDED)
def test_any_other_vector_gives_whole_episodes_that_never_repeat_and_are_as_often_long_as_short(name, kwargs):
    recipe = resolved(name, **kwargs)
    assert "cannot seed each episode" in recipe.not_reproducible
    # A budget of one batch is where taking the first episodes to end would give short ones alone.
    episodes = [episode for _ in range(12) for episode in episodes_of(recipe, 16)] + episodes_of(recipe, 40)
    assert_all_whole(episodes)
    assert len({episode.arrays["observations"][0, 1] for episode in episodes}) >= len(episodes) - 1
    assert 0.3 < np.mean([episode.length == countdowns.LONG for episode in episodes]) < 0.7


def test_an_interrupted_round_gives_none_of_its_short_episodes():
    plan = resolved("arrays", size=64).plans["default"]
    with closing(plan.rollout(Trace.for_lanes(64))) as rollout:
        counts = [len(finished) for finished in rollout.play(map(plan.start_of, range(64)))]
    assert counts == [0] * (countdowns.LONG - 1) + [64]


def test_a_round_is_never_split_between_shards(tmp_path):
    rollpack.collect(
        "random", tmp_path, env=countdowns.arrays, episodes=32, workers=1, settings={"run.shard_mb": 0.0001}
    )
    assert [path.name[:9] for path in shards(tmp_path)] == ["000000000", "000000016", "not-repro"]


@pytest.mark.slow
def test_a_dataset_in_rounds_says_so_and_grows_under_any_budget(tmp_path):
    data = rollpack.collect("random", tmp_path, env=countdowns.arrays, episodes=40, workers=2)
    data = rollpack.collect("random", tmp_path, env=countdowns.arrays, steps=3000, workers=2)
    assert is_reproducible(data) is False and {episode.seed for episode in data} == {None}
    assert 3000 <= data.lengths.sum() < 3000 + data.lengths[-1]
    for episode in data:
        assert_whole(episode.observations, episode.actions, episode.rewards, episode.terminations)
    assert len({episode.observations[0, 1] for episode in data}) >= len(data) - 1
    assert "cannot be replayed" in cli("verify", tmp_path, "--replay", 3, "--import", FILE, status=2).stderr


def test_a_vector_that_loses_its_final_observations_is_stopped():
    with pytest.raises(rollpack.CollectionError, match="the final observation is lost"):
        episodes_of(resolved("arrays", size=64, same_step="without"), 64)


@pytest.mark.parametrize("key", [{"env__frame_skip": 2}, {"record__pixels": True}, {"env__stop_on": "left"}], ids=str)
def test_keys_for_single_environments_are_refused_for_a_vector(key):
    with pytest.raises(rollpack.InputError, match="cannot apply to a vector environment"):
        resolved("arrays", **key)


@pytest.mark.current
def test_a_vector_that_still_learns_to_normalise_is_refused():
    with pytest.raises(rollpack.InputError, match="VecNormalize learns"):
        resolved("vec_env", normalised=True)
