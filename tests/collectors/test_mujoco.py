import re
import warnings

import gymnasium
import mujoco
import numpy as np
import pytest
from helpers import OLD_GYMNASIUM, cli, first_episodes, resolved_for

import rollpack
from rollpack import InputError
from rollpack.collectors.mujoco import TASKS as MUJOCO_TASKS
from rollpack.envs.mujoco import tasks as mujoco_tasks
from rollpack.envs.mujoco.camera import Driver, find_driver

V4 = list(MUJOCO_TASKS.values())
V5 = [each[:-1] + "5" for each in V4]
RUNNABLE = sorted(set(V4) - {"Swimmer-v4"} if OLD_GYMNASIUM else {*V4, *V5} - {"Pusher-v4"})

# Its first action is 1 once the clock has timed a step.
CLOCK_READER = """
class Reader:
    def begin_episode(self, env):
        return env.unwrapped.data

    def __call__(self, observation, data, rng):
        return [float(data.timer[0].duration > 0), 0, 0], data


def make(observation_space, action_space):
    return Reader()
"""


def stock(env_id, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return gymnasium.make(env_id, **options)


def assert_replays(env, seed, columns):
    observation = env.reset(seed=seed)[0]
    for step, action in enumerate(columns["actions"]):
        np.testing.assert_array_equal(observation.astype(np.float32), columns["observations"][step])
        observation, reward, terminated, truncated, _ = env.step(action)
        assert (terminated, truncated) == (columns["terminations"][step], columns["truncations"][step])
        assert abs(reward - float(columns["rewards"][step])) <= np.spacing(np.float32(abs(reward)))
    np.testing.assert_array_equal(observation.astype(np.float32), columns["observations"][-1])


@pytest.mark.parametrize("env_id", RUNNABLE)
def test_stock_gymnasium_reproduces_the_episodes(env_id):
    resolved = resolved_for("random", env__id=env_id, env__max_episode_steps=120)
    assert resolved.collector.on_fast_path == (env_id.partition("-")[0] in mujoco_tasks.BATCHED_TASKS)
    env = stock(resolved.recipe.env.id, max_episode_steps=120)
    episodes = first_episodes(resolved, 5, lanes=2)  # so that lanes are reused, and at the end stand empty
    for episode in episodes:
        assert_replays(env, episode.seed, episode.arrays)
    slow = first_episodes(resolved_for("random", env__id=env_id, env__max_episode_steps=120, env__fast_path=False), 5)
    assert [each.digest for each in slow] == [each.digest for each in episodes]


@pytest.mark.parametrize("clip", [True, False])
def test_a_stored_dataset_replays_in_stock_gymnasium(tmp_path, clip):
    options = {"env.clip_actions": clip, "record.sim_state": True}
    data = rollpack.collect("demo:hopper", tmp_path, episodes=2, workers=1, settings=options)
    env = stock("Hopper-v4")
    for episode in data:
        assert_replays(env, episode.seed, vars(episode))
        np.testing.assert_array_equal(episode.sim_state[-1], env.unwrapped.state_vector())
        assert (np.abs(episode.actions).max() <= 1) == clip == ("raw_actions" in episode.infos)
        if clip:
            assert np.abs(episode.infos["raw_actions"]).max() > 1
            np.testing.assert_array_equal(episode.infos["raw_actions"].clip(-1, 1), episode.actions)


def test_a_difference_from_gymnasium_means_falling_back(monkeypatch, caplog):
    monkeypatch.setattr(mujoco_tasks.HalfCheetah, "effort_weight", 0.1001)
    resolved = resolved_for("random", env__id="mujoco_halfcheetah", env__max_episode_steps=30)
    assert "its rewards differ from Gymnasium's" in caplog.text
    [episode] = first_episodes(resolved, 1)
    assert_replays(stock("HalfCheetah-v4", max_episode_steps=30), episode.seed, episode.arrays)


def test_an_option_means_falling_back(caplog):
    [episode] = first_episodes(resolved_for("random", env__id="Hopper-v4", env__kwargs={"healthy_reward": 7.0}), 1)
    assert "env.kwargs is set" in caplog.text
    assert_replays(stock("Hopper-v4", healthy_reward=7.0), episode.seed, episode.arrays)


def test_what_is_recorded_changes_no_trajectory():
    everything = {f"record__{key}": True for key in ("distribution", "values", "rnn_state", "infos", "float64")}
    plain, full = (
        first_episodes(resolved_for("demo:hopper", env__max_episode_steps=80, **each), 2)[1]
        for each in ({}, everything)
    )
    assert "infos/x_position" in full.arrays and full.arrays["observations"].dtype == np.float64
    for path, values in plain.arrays.items():
        np.testing.assert_array_equal(full.arrays[path].astype(values.dtype), values)


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_profiling_clock_stops_in_workers_and_nowhere_else(tmp_path, fast_path):
    def time_on_the_clock():
        env = stock("Hopper-v4").unwrapped
        env.reset(seed=0)
        env.step(np.zeros(3))
        return env.data.timer[0].duration

    policy = tmp_path / f"clock_reader_{fast_path}.py"
    policy.write_text(CLOCK_READER)
    before = time_on_the_clock()
    settings = {"env.fast_path": fast_path, "env.max_episode_steps": 5}
    data = rollpack.collect(f"py:{policy}:make", tmp_path / "data", env="Hopper-v4", episodes=1, settings=settings)
    assert len(data[0]) == 5 and not data[0].actions.any()
    assert (time_on_the_clock() > 0) == (before > 0) == (not mujoco.__version__.startswith(("2.", "3.")))


@pytest.mark.parametrize(("env_id", "searches"), [("Reacher-v4", False), ("Hopper-v4", True)])
def test_contacts_are_searched_for_only_where_geoms_can_touch(env_id, searches):
    simulator = resolved_for("random", env__id=env_id).collector.simulator(1)
    flags = simulator.environment(0).model.opt.disableflags
    assert (not flags & mujoco.mjtDisableBit.mjDSBL_CONTACT.value) == searches


def test_an_unstable_simulation_is_an_error(tmp_path):
    flags = ["--set", "env.kwargs.reset_noise_scale=1e12"]
    done = cli("collect", "demo:hopper", "-o", "out", "--episodes", 1, *flags, status=1, cwd=tmp_path)
    assert "episode 0, step 0: the MuJoCo simulation became unstable" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_on_the_fast_path_too_it_is_not_reset_in_silence():
    simulator = resolved_for("random", env__id="Hopper-v4").collector.simulator(2)
    for lane in (0, 1):
        simulator.reset(lane, lane)
    simulator._data[1].qvel[:] = 1e9
    with pytest.raises(rollpack.errors.LaneError, match="unstable") as caught:
        simulator.step(np.arange(2), {"actions": np.zeros((2, 3), np.float32)})
    assert caught.value.lane == 1


@pytest.mark.current
def test_pusher_v4_becomes_v5(caplog):
    assert resolved_for("random", env__id="mujoco_pusher").recipe.env.id == "Pusher-v5"
    assert "Pusher-v5 is used" in caplog.text


@pytest.mark.sample_factory
@pytest.mark.parametrize("env_id", ["mujoco_swimmer", "Hopper-v5"])
def test_old_gymnasium_gets_a_clear_error(env_id):
    with pytest.raises(rollpack.InputError, match=r"needs Gymnasium 1\.0"):
        resolved_for("random", env__id=env_id)


@pytest.mark.current
def test_an_id_that_gymnasium_refuses_is_not_replaced():
    with pytest.raises(InputError, match="Pass --env Pusher-v5"):
        resolved_for("random", env__id="Pusher-v4")


@pytest.mark.parametrize(("name", "is_vouched_for"), [("llvmpipe (LLVM 15), 4.5", True), ("NVIDIA H100, 4.6", False)])
def test_only_pictures_drawn_in_software_are_vouched_for(monkeypatch, name, is_vouched_for):
    monkeypatch.setattr("rollpack.envs.mujoco.camera.find_driver", lambda: Driver("egl", name))
    plan = resolved_for("random", env__id="Hopper-v4", record__pixels=True).plans["default"]
    assert plan.is_known_to_repeat == is_vouched_for
    assert plan.versions()["renderer"] == f"egl: {name}"


def test_the_driver_is_known_by_its_name_and_version(opengl):
    assert re.fullmatch(r"(egl|osmesa): .+, \d\.\d.*", find_driver().description)
