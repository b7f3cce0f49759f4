"""Agents as people really train and save them, against the library's own `predict`."""

import shutil

import gymnasium
import lab_envs  # noqa: F401 - registers them
import numpy as np
import pytest
from helpers import first_columns, first_episodes, public_policy, resolved_for

import rollpack

pytestmark = [pytest.mark.current, pytest.mark.filterwarnings("ignore")]

PENDULUM = "Pendulum-v1"


def small():
    """The library writes into these options, so each agent needs its own."""
    return {"policy_kwargs": {"net_arch": [8]}, "seed": 0}


@pytest.fixture
def sb3():
    import stable_baselines3
    import stable_baselines3.common.vec_env

    return stable_baselines3


def vectorised(sb3, env_id):
    return sb3.common.vec_env.DummyVecEnv([lambda: gymnasium.make(env_id)])


def assert_acts_as_in(env, model, path, **overrides):
    """`env` is the vector environment that the agent was trained in."""
    resolved = resolved_for(path, deterministic=True, env__max_episode_steps=6, **overrides)
    [episode] = first_episodes(resolved, 1, lanes=1)
    env.seed(episode.seed)
    observation = env.reset()
    for action in episode.arrays["actions"]:
        np.testing.assert_allclose(action, model.predict(observation, deterministic=True)[0][0], atol=1e-6)
        observation = env.step(action[None])[0]
    return resolved


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mean", "deviation"),
    [
        ("trpo/Ant-v3_1", 4982, 664),
        ("ars/Hopper-v3_1", 3344, 6),
        ("sac/Pendulum-v1_1", -157, 89),
        ("ppo/LunarLander-v2_1", 242, 32),
    ],
)
def test_public_agents_reach_their_published_scores(name, mean, deviation):
    """The Zoo measured them with deterministic actions."""
    resolved = resolved_for(public_policy(f"rl-trained-agents/{name}"), deterministic=True)
    episodes = first_episodes(resolved, 50, lanes=50)
    assert abs(np.mean([episode.score for episode in episodes]) - mean) <= max(0.05 * abs(mean), deviation)


def test_an_ant_that_never_felt_contact_forces_gets_zeros_and_one_that_did_is_refused(sb3, tmp_path):
    env = gymnasium.make("Ant-v4", use_contact_forces=True)
    model = sb3.PPO("MlpPolicy", env, **small())
    model._last_obs = np.concatenate([np.ones(27), np.zeros(84)])[None]
    model.save(tmp_path / "Ant-v3")
    for env_id in ("Ant-v4", "Ant-v5"):
        columns = first_columns(tmp_path, env__id=env_id, env__max_episode_steps=30, deterministic=True)
        padded = np.pad(columns["observations"][:-1, :27], [(0, 0), (0, 84)])
        np.testing.assert_allclose(columns["actions"], model.predict(padded, deterministic=True)[0], atol=1e-6)
    model._last_obs = np.ones((1, 111))
    model.save(tmp_path / "Ant-v3")
    with pytest.raises(rollpack.InputError, match=r"shape \(111,\)"):
        resolved_for(tmp_path)


@pytest.mark.parametrize("epsilon", [0.0, 0.5])
def test_maskable_ppo_takes_allowed_actions_only(tmp_path, epsilon):
    from sb3_contrib import MaskablePPO

    model = MaskablePPO("MultiInputPolicy", "Masked-v0", **small())
    model.policy.action_net.weight.data *= 300
    model.save(tmp_path / "Masked-v0")
    columns = first_columns(tmp_path, env__max_episode_steps=40, epsilon=epsilon)
    seen = {key: columns[f"observations/{key}"][:-1] for key in ("obs", "action_mask")}
    distribution = model.policy.get_distribution(model.policy.obs_to_tensor(seen)[0], seen["action_mask"].astype(bool))
    chances = distribution.distribution.probs.detach().numpy()[range(40), columns["actions"]]
    np.testing.assert_allclose(np.exp(columns["log_probs"]), (1 - epsilon) * chances + epsilon / 2, atol=1e-5)


def test_maskable_ppo_is_refused_without_the_masks_that_it_was_trained_with(tmp_path):
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.wrappers import ActionMasker

    env = ActionMasker(gymnasium.make("CartPole-v1"), lambda env: np.array([True, False]))
    MaskablePPO("MlpPolicy", env, n_steps=8, batch_size=8, **small()).learn(8).save(tmp_path / "CartPole-v1")
    with pytest.raises(rollpack.InputError, match=r"no method action_masks.*ActionMasker"):
        resolved_for(tmp_path)


def test_her(sb3, tmp_path):
    model = sb3.SAC("MultiInputPolicy", "Goals-v0", replay_buffer_class=sb3.HerReplayBuffer, buffer_size=50, **small())
    model.learn(20).save(tmp_path / "Goals-v0")
    assert_acts_as_in(vectorised(sb3, "Goals-v0"), model, tmp_path)


def test_her_of_version_1_0_sees_its_observation_and_goal_as_one_vector(sb3, tmp_path):
    def joined(seen):
        return np.concatenate([seen["observation"], seen["desired_goal"]])

    space = gymnasium.spaces.Box(-np.inf, np.inf, (7,))
    env = sb3.common.vec_env.DummyVecEnv(
        [lambda: gymnasium.wrappers.TransformObservation(gymnasium.make("Goals-v0"), joined, space)]
    )
    model = sb3.SAC("MlpPolicy", env, buffer_size=10, **small())
    model.goal_selection_strategy = "future"
    model.save(tmp_path / "Goals-v0")
    assert_acts_as_in(env, model, tmp_path)


def test_a_retired_id_becomes_the_nearest_newer_one_that_fits(sb3, tmp_path, caplog):
    gymnasium.register("Retired-v3", "lab_envs:Goals")
    for version in (4, 5):
        gymnasium.register(f"Retired-v{version}", "lab_envs:Walk")
    sb3.A2C("MlpPolicy", "Walk-v0", **small()).save(tmp_path / "Retired-v2")
    assert resolved_for(tmp_path).recipe.env.id == resolved_for(tmp_path, env__id="Retired-v1").recipe.env.id
    assert "retired Retired-v2, so Retired-v4 is used" in caplog.text
    for policy, env_id in [("random", "Retired-v2"), (tmp_path, "Retired-v6")]:
        with pytest.raises(rollpack.InputError, match="Unknown environment"):
            resolved_for(policy, env__id=env_id)


@pytest.mark.parametrize(("name", "options"), [("A2C", {}), ("TD3", {"buffer_size": 50})])
def test_a_normaliser_beside_two_agents_goes_to_the_one_that_used_it(sb3, tmp_path, caplog, name, options):
    envs = {
        "plain": vectorised(sb3, PENDULUM),
        "normalised": sb3.common.vec_env.VecNormalize(vectorised(sb3, PENDULUM)),
    }
    models = {key: getattr(sb3, name)("MlpPolicy", env, **options, **small()).learn(40) for key, env in envs.items()}
    envs["normalised"].save(tmp_path / "vec_normalize.pkl")
    envs["normalised"].training = False
    for key in ("normalised", "plain"):
        models[key].save(tmp_path / key)
        assert "is ignored" not in caplog.text
        assert_acts_as_in(envs[key], models[key], tmp_path / f"{key}.zip", env__id=PENDULUM)
    assert "plain.zip was trained without vec_normalize.pkl" in caplog.text


def test_a_normaliser_that_has_moved_on_since_the_agent_was_saved_is_still_used(sb3, tmp_path, caplog):
    env = sb3.common.vec_env.VecNormalize(vectorised(sb3, PENDULUM))
    model = sb3.TD3("MlpPolicy", env, buffer_size=50, **small()).learn(40)
    model.save(tmp_path / PENDULUM)
    env.obs_rms.mean += np.sqrt(env.obs_rms.var)
    env.training = False
    env.save(tmp_path / "vecnormalize.pkl")
    assert_acts_as_in(env, model, tmp_path)
    assert "is ignored" not in caplog.text


def test_snapshots_are_milestones(sb3, tmp_path):
    callback = sb3.common.callbacks.CheckpointCallback(10, tmp_path, name_prefix="run")
    sb3.A2C("MlpPolicy", PENDULUM, **small()).learn(30, callback).save(tmp_path / "final")
    sources = resolved_for(tmp_path, env__id=PENDULUM, checkpoint="milestones", episodes=6).recipe.sources
    assert {name: (source.checkpoint_file, source.episodes) for name, source in sources.items()} == {
        f"default-{steps:012d}": (f"run_{steps}_steps.zip", 2) for steps in (10, 20, 30)
    }
    shutil.copy(tmp_path / "run_10_steps.zip", tmp_path / "other_10_steps.zip")
    with pytest.raises(rollpack.InputError, match=r"several runs .other, run"):
        resolved_for(tmp_path, env__id=PENDULUM, checkpoint="milestones")


@pytest.mark.parametrize("normalised", [None, "frames", "stacks"])
def test_vec_frame_stack_outside_the_zoo(sb3, tmp_path, normalised):
    wrappers = sb3.common.vec_env
    env = vectorised(sb3, PENDULUM)
    env = wrappers.VecFrameStack(wrappers.VecNormalize(env) if normalised == "frames" else env, 4)
    env = wrappers.VecNormalize(env) if normalised == "stacks" else env
    model = sb3.A2C("MlpPolicy", env, **small()).learn(20)
    model.save(tmp_path / PENDULUM)
    if normalised:
        model.get_vec_normalize_env().training = False
        model.get_vec_normalize_env().save(tmp_path / "vecnormalize.pkl")
    with pytest.raises(rollpack.InputError, match=r"set env\.frame_stack=4"):
        resolved_for(tmp_path)
    assert_acts_as_in(env, model, tmp_path, env__frame_stack=4)


@pytest.mark.parametrize(("obs_type", "policy"), [("ram", "MlpPolicy"), ("rgb", "CnnPolicy")])
@pytest.mark.slow
def test_atari_without_preprocessing(sb3, tmp_path, obs_type, policy):
    env = sb3.common.vec_env.DummyVecEnv([lambda: gymnasium.make("ale_py:ALE/Pong-v5", obs_type=obs_type)])
    model = sb3.A2C(policy, env, **small())
    model.save(tmp_path / "Pong-v5")
    resolved = assert_acts_as_in(env, model, tmp_path)
    assert (resolved.recipe.env.id, resolved.recipe.env.pipeline) == ("ALE/Pong-v5", "gymnasium")
    by_keys = resolved_for("random", env__id="ALE/Pong-v5", env__kwargs={"obs_type": obs_type})
    assert by_keys.header.layout.observation_space.shape == env.observation_space.shape
    assert by_keys.header.layout.has_spaces_of(resolved.header.layout)
