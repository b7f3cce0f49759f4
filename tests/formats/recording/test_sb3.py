"""Recordings of Stable-Baselines3's environments, and of its training."""

import gymnasium
import numpy as np
import pytest
from helpers import assert_same
from recorded_envs import Diarist, assert_as_in_diaries, diarists
from wayward_envs import Ticker

import rollpack
from rollpack.errors import InputError

pytestmark = pytest.mark.current


@pytest.fixture(scope="module")
def vec():
    from stable_baselines3.common import vec_env

    return vec_env


def step(env, count):
    for _ in range(count):
        env.step(np.array([env.action_space.sample() for _ in range(env.num_envs)]))


@pytest.mark.parametrize("setup", ["plain", "workers", "under VecNormalize", "around VecNormalize"])
def test_a_vec_env(tmp_path, vec, setup):
    if setup == "workers":
        env = rollpack.record(vec.SubprocVecEnv(diarists(3, reuses=False), "fork"), tmp_path)
    elif setup == "around VecNormalize":
        env = rollpack.record(vec.VecMonitor(vec.VecNormalize(vec.DummyVecEnv(diarists(3)))), tmp_path)
    else:
        env = rollpack.record(vec.DummyVecEnv(diarists(3)), tmp_path)
        env = env if setup == "plain" else vec.VecNormalize(env)
    for count in (13, 9):
        env.reset()
        step(env, count)
    diaries = env.get_attr("diary")
    env.close()
    data = rollpack.load(tmp_path)
    assert_as_in_diaries(data, diaries)
    assert data.run_steps[-1] == 66


def test_a_recorded_environment_inside_a_vec_env(tmp_path, vec):
    bare = Diarist()
    env = vec.DummyVecEnv([lambda: rollpack.record(bare, tmp_path)])
    env.reset()
    step(env, 20)
    env.close()
    assert_as_in_diaries(rollpack.load(tmp_path), [bare.diary])


def test_its_wrappers_are_still_found_saved_and_synchronised(tmp_path, vec):
    def make():
        return vec.VecNormalize(vec.VecMonitor(vec.DummyVecEnv([Ticker])))

    env, for_evaluation = rollpack.record(make(), tmp_path / "data"), make()
    env.reset()
    step(env, 2)
    vec.sync_envs_normalization(env, for_evaluation)
    env.save(tmp_path / "statistics.pkl")
    assert vec.is_vecenv_wrapped(env, vec.VecMonitor) and for_evaluation.obs_rms.mean == env.obs_rms.mean > 0
    env.close()


def test_a_wrapper_that_changes_the_observations(tmp_path, vec):
    env = rollpack.record(vec.VecFrameStack(vec.DummyVecEnv([lambda: Ticker(start=1)]), 2), tmp_path)
    env.reset()
    step(env, 3)
    env.close()
    assert rollpack.load(tmp_path)[0].observations.tolist() == [[0, 1], [1, 2], [2, 3], [3, 4]]


def test_a_final_observation_that_is_overwritten_under_such_a_wrapper_is_refused(tmp_path, vec):
    env = rollpack.record(vec.VecFrameStack(vec.DummyVecEnv([Diarist]), 2), tmp_path)
    env.reset()
    with pytest.raises(InputError, match="overwrites its final observation as it resets, so VecFrameStack"):
        step(env, 2)
    env.close()


def test_a_vec_env_that_would_step_past_the_recording_is_refused(tmp_path, vec):
    class Hasty(vec.DummyVecEnv):
        def step(self, actions):
            self.actions = actions
            return self.step_wait()

    with pytest.raises(InputError, match="Hasty has a step of its own"):
        rollpack.record(Hasty([Ticker]), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [None, 3], ids=["Env", "VecNormalize"])
def test_it_has_the_buffer_of_sac_transition_for_transition(tmp_path, vec, lanes):
    from stable_baselines3 import SAC

    def make():
        return gymnasium.make("Hopper-v5", max_episode_steps=25)

    env = rollpack.record(vec.VecNormalize(vec.DummyVecEnv([make] * lanes)) if lanes else make(), tmp_path)
    model = SAC("MlpPolicy", env, buffer_size=900, batch_size=32, policy_kwargs={"net_arch": [16]}, seed=0)
    model.learn(450)
    env.close()
    data, buffer, count = rollpack.load(tmp_path), model.replay_buffer, lanes or 1
    assert data.total_steps == model.num_timesteps == buffer.pos * count
    assert 0 < buffer.timeouts.sum() < buffer.dones.sum()
    compared = np.zeros(buffer.dones.shape, bool)
    for episode, run_steps in zip(data, data.run_steps, strict=True):
        rows = slice(run_steps // count - len(episode), run_steps // count)
        [lane] = np.flatnonzero((buffer.observations[rows.start] == episode.observations[0]).all(axis=1))
        assert_same(episode.observations[:-1], buffer.observations[rows, lane])
        # Under VecNormalize, the buffer's final observation has been normalised, rounded and scaled back.
        error = np.abs(episode.observations[1:] - buffer.next_observations[rows, lane])
        assert not error[:-1].any() and error[-1].max() <= (1e-5 if lanes else 0)
        assert_same(episode.actions, model.policy.unscale_action(buffer.actions[rows, lane]))
        assert_same(episode.rewards.astype(np.float32), buffer.rewards[rows, lane])
        assert_same(episode.terminations, buffer.dones[rows, lane] > buffer.timeouts[rows, lane])
        if rows.stop < buffer.pos:  # Closing has truncated the others.
            assert_same(episode.terminations | episode.truncations, buffer.dones[rows, lane] > 0)
        compared[rows, lane] = True
    assert compared[: buffer.pos].all()
