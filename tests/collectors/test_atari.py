import gymnasium
import h5py
import numpy as np
import pytest
from helpers import first_episodes, resolved_for, untrained_experiment

import rollpack
from rollpack import InputError
from rollpack.collectors import atari_games
from rollpack.collectors.registry import EnvSettings, collector_for
from rollpack.collectors.settings import RecordSettings
from rollpack.policies.base import TrainingEnv


@pytest.fixture(scope="module", params=[{"env_agents": 1}, {}], ids=["envpool", "sample-factory"])
def never_fires(request, tmp_path_factory):
    def forbid_fire(weights):
        weights["action_parameterization.distribution_linear.bias"][1] = -1000

    config = {"encoder_conv_architecture": "convnet_impala", "use_rnn": True, "rnn_size": 8, "obs_scale": 255.0}
    return untrained_experiment(tmp_path_factory.mktemp("p"), "atari_breakout", forbid_fire, **config, **request.param)


def test_a_policy_that_never_fires_finishes_breakout(never_fires):
    for episode in first_episodes(resolved_for(never_fires, record__rnn_state=True, env__max_episode_steps=3000), 4):
        columns = episode.arrays
        assert columns["terminations"][-1] and not columns["truncations"].any()
        lives, forced = columns["infos/lives"], np.flatnonzero(columns["infos/forced"])
        assert (lives[0], lives[-1]) == (5, 0)
        assert forced.tolist() == (np.flatnonzero(np.diff(lives))[:4] + 2).tolist()
        assert np.flatnonzero(columns["actions"] == 1).tolist() == forced.tolist()
        assert np.flatnonzero(columns["log_probs"] == 0).tolist() == forced.tolist()
        assert np.flatnonzero(~columns["infos/rnn_state"].any(axis=1)).tolist() == [0, *(forced + 1)]


def test_fire_is_forced_until_it_gets_past_sticky_actions(never_fires):
    episodes = first_episodes(resolved_for(never_fires, env__sticky_actions=0.9, env__max_episode_steps=3000), 2)
    assert all(episode.arrays["terminations"][-1] for episode in episodes)
    assert sum(episode.arrays["infos/forced"].sum() for episode in episodes) > 2 * 4


def test_without_auto_fire_it_stalls_until_the_time_limit(never_fires):
    [episode] = first_episodes(resolved_for(never_fires, env__auto_fire=False, env__max_episode_steps=150), 1)
    assert episode.length == 150 and (episode.arrays["infos/lives"] == 5).all()
    assert episode.arrays["truncations"][-1] and not episode.arrays["terminations"].any()


def test_the_pipeline_comes_from_the_policy(never_fires, request, caplog):
    assert resolved_for(never_fires).recipe.env.pipeline == request.node.callspec.id
    assert resolved_for(never_fires, env__pipeline="sb3").recipe.env.pipeline == "sb3"
    assert "the policy was trained with" in caplog.text


def test_random_takes_the_pipeline_of_the_other_sources_and_disagreement_is_refused(tmp_path):
    other = untrained_experiment(tmp_path / "p", "atari_pong", encoder_conv_architecture="convnet_impala")
    recipe = tmp_path / "mix.toml"
    recipe.write_text(f"sources.a.policy = 'random'\nsources.b.policy = '{other}'\n")
    assert resolved_for(recipe).recipe.env.pipeline == "sample-factory"
    assert resolved_for("random", env__id="atari_pong").recipe.env.pipeline == "envpool"
    with pytest.raises(InputError, match=r"different env\.pipeline"):
        resolved_for(recipe, sources__a__policy="demo:pong")


@pytest.mark.parametrize(
    ("task", "pipeline", "limit"),
    [
        ("atari_pong", "envpool", 27_000),
        ("atari_montezuma", "envpool", 4500),
        ("atari_montezuma", "sb3", 27_000),
        ("ALE/MontezumaRevenge-v5", "envpool", 27_000),
    ],
)
def test_time_limits(task, pipeline, limit):
    assert resolved_for("random", env__id=task, env__pipeline=pipeline).recipe.env.max_episode_steps == limit


@pytest.mark.parametrize("pipeline", ["envpool", "sample-factory", "sb3"])
def test_stored_stacks_are_what_the_environment_shows(tmp_path, pipeline):
    options = {"env.pipeline": pipeline, "env.sticky_actions": 0.25, "env.max_episode_steps": 70}
    options["record.sim_state"] = True
    data = rollpack.collect("random", tmp_path, env="atari_seaquest", episodes=2, workers=1, settings=options)
    episode, env = data[1], data.make_env()
    observation, rewards, truncated = env.reset(seed=episode.seed)[0], [], False
    for step, action in enumerate(episode.actions):
        np.testing.assert_array_equal(observation, episode.observations[step])
        observation, reward, _, truncated, _ = env.step(action)
        rewards.append(reward)
    np.testing.assert_array_equal(observation, episode.observations[-1])
    np.testing.assert_array_equal(env.unwrapped._simulator.backend(0).getRAM(), episode.sim_state[-1])
    assert truncated and rewards == episode.rewards.tolist()


@pytest.mark.parametrize(
    ("name", "rom"),
    [
        ("ATARI_Asteroid", "asteroids"),
        ("atari_kongfumaster", "kung_fu_master"),
        ("atari_kungfumaster", "kung_fu_master"),
        ("UpNDownNoFrameskip-v4", "up_n_down"),
        ("ale/montezumarevenge-v5", "montezuma_revenge"),
        ("Surround-v5", "surround"),
        ("ALE/Tetris-v5", "tetris"),
        ("Hopper-v4", None),
        ("CartPole-v0", None),
    ],
)
def test_names(name, rom):
    assert atari_games.rom_of(name) == rom


@pytest.mark.current
def test_every_id_is_read_as_gymnasium_registers_it():
    import ale_py

    gymnasium.register_envs(ale_py)
    specs = [spec for spec in gymnasium.registry.values() if spec.entry_point == "ale_py.env:AtariEnv"]
    specs = [spec for spec in specs if "-ram" not in spec.id]
    assert len(specs) > 300
    for spec in specs:
        skip = spec.kwargs["frameskip"]
        expected = (spec.kwargs["repeat_action_probability"], None if isinstance(skip, tuple) else skip)
        assert atari_games.meaning_of(spec.id) == expected, spec.id


@pytest.mark.parametrize(
    ("name", "keys", "sticky_actions", "frame_skip"),
    [
        ("ALE/Pong-v5", {}, 0.25, 4),
        ("ALE/Pong-v5", {"env.sticky_actions": 0}, 0, 4),
        ("PongNoFrameskip-v0", {}, 0.25, 4),
        ("PongNoFrameskip-v4", {}, 0, 4),
        ("SpaceInvadersDeterministic-v4", {}, 0, 3),
        ("Pong-v0", {"env.frame_skip": 2}, 0.25, 2),
        ("atari_pong", {}, 0, 4),
    ],
)
def test_an_id_brings_its_sticky_actions(name, keys, sticky_actions, frame_skip):
    env = resolved_for("random", env__id=name, **keys).recipe.env
    assert (env.sticky_actions, env.frame_skip) == (sticky_actions, frame_skip)


@pytest.mark.current
def test_a_random_frame_skip_is_left_to_gymnasium():
    with pytest.raises(InputError, match=r"random number of frames.*env\.pipeline.*env\.frame_skip"):
        resolved_for("random", env__id="Pong-v4")
    env = resolved_for("random", env__id="Pong-v4", env__pipeline="gymnasium").collector.make_env()
    assert env.unwrapped._frameskip == (2, 5)


def test_an_agent_whose_frames_may_have_been_skipped_twice_is_refused_until_the_recipe_says():
    def env_for(trained_on, **keys):
        training = TrainingEnv(trained_on, {"pipeline": "sb3", "frame_skip": 4})
        return collector_for(EnvSettings(**keys), RecordSettings(), training).env

    assert env_for("PongNoFrameskip-v4").sticky_actions == 0
    assert env_for("PongNoFrameskip-v4", id="ALE/Pong-v5").sticky_actions == 0.25
    assert env_for("ALE/Pong-v5", frame_skip=16).frame_skip == 16
    with pytest.raises(InputError, match=r"Set env\.frame_skip to the product"):
        env_for("ALE/Pong-v5")


def test_a_dataset_without_sticky_actions_does_not_grow_with_them(tmp_path):
    def collect(episodes, **keys):
        settings = {"env.max_episode_steps": 5, "run.workers": 1} | keys
        return rollpack.collect("random", tmp_path, env="ALE/Pong-v5", episodes=episodes, settings=settings)

    assert collect(1, **{"env.sticky_actions": 0}).make_env().unwrapped._simulator._rules.sticky_actions == 0
    with pytest.raises(InputError, match=r"env.sticky_actions \(0.0 there, 0.25 here\). Use its settings"):
        collect(2)


@pytest.mark.parametrize(("name", "sticky_actions"), [("ALE/Pong-v5", 0.25), ("Pong-v4", 0)])
def test_an_import_keeps_the_sticky_actions_of_its_id(tmp_path, name, sticky_actions):
    frames = np.zeros((2, 4, 84, 84), np.uint8)
    with h5py.File(tmp_path / "flat.h5", "w") as file:
        file.update(observations=frames, next_observations=frames, actions=[0, 1], rewards=[0.0, 1.0])
        file.update(terminals=[False, True])
    data = rollpack.import_dataset(tmp_path / "flat.h5", tmp_path / "data", env=name)
    assert data.make_env().unwrapped._simulator._rules.sticky_actions == sticky_actions
