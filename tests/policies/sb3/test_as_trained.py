"""An agent runs with all that its files say of its training, or is refused."""

import shutil
from collections import deque

import gymnasium
import lab_envs
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces, wrappers
from helpers import first_columns, public_policy, resolved_for

import rollpack

pytestmark = [pytest.mark.current, pytest.mark.filterwarnings("ignore")]

PENDULUM = "Pendulum-v1"


def agent(name, env, policy="MlpPolicy"):
    import stable_baselines3

    options = {} if name == "A2C" else {"buffer_size": 50}
    return getattr(stable_baselines3, name)(policy, env, policy_kwargs={"net_arch": [8]}, seed=0, **options)


def vectorised(env_id, normalised, **options):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = DummyVecEnv([lambda: gymnasium.make(env_id)])
    return VecNormalize(env, **options) if normalised else env


def assert_acts_as(model, columns):
    expected = model.predict(columns["observations"][:-1], deterministic=True)[0]
    np.testing.assert_allclose(columns["actions"], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["A2C", "SAC"])
def test_other_bounds_of_actions_are_refused_with_the_wrapper_that_mends_them(tmp_path, name):
    model = agent(name, wrappers.RescaleAction(gymnasium.make(PENDULUM), -1.0, 1.0))
    model.save(tmp_path / PENDULUM)
    with pytest.raises(rollpack.InputError, match=r"from -1.0 to 1.0, .* from -2.0 to 2.0.*RescaleAction"):
        resolved_for(tmp_path)
    wrapper = {"name": "RescaleAction", "kwargs": {"min_action": -1.0, "max_action": 1.0}}
    assert_acts_as(model, first_columns(tmp_path, env__wrappers=[wrapper], deterministic=True))


class Configurable(lab_envs.Goals):
    def __init__(self, keys="ab", choices=(2, 3)):
        self.observation_space = spaces.Dict([(key, spaces.Box(-1, 1, (2,))) for key in keys])
        self.action_space = spaces.MultiDiscrete(choices) if choices else spaces.Box(-1, 1, (2,))


gymnasium.register("Configurable-v0", Configurable, max_episode_steps=5)


def test_choices_in_another_order_are_refused(tmp_path):
    agent("A2C", Configurable(choices=(3, 2)), "MultiInputPolicy").save(tmp_path / "Configurable-v0")
    with pytest.raises(rollpack.InputError, match=r"to \[2, 1\], .* to \[1, 2\]"):
        resolved_for(tmp_path)


@pytest.mark.parametrize(("trained", "given"), [("ba", "ab"), ("ab", "ba")])
def test_keys_are_joined_in_the_order_of_training(tmp_path, trained, given):
    model = agent("SAC", Configurable(trained, ()), "MultiInputPolicy")
    model.save(tmp_path / "Configurable-v0")
    columns = first_columns(tmp_path, env__kwargs={"keys": given, "choices": []}, deterministic=True)
    seen = {key: columns[f"observations/{key}"][:-1] for key in given}
    np.testing.assert_allclose(columns["actions"], model.predict(seen, deterministic=True)[0], atol=1e-5)
    with pytest.raises(rollpack.InputError, match="this environment gives a, c"):
        resolved_for(tmp_path, env__kwargs={"keys": "ac", "choices": []})


@pytest.mark.parametrize(
    "wrap", [wrappers.NormalizeObservation, lambda env: wrappers.RescaleObservation(env, np.float32(-1), np.float32(1))]
)
def test_observations_that_a_wrapper_scaled_in_training_are_refused_without_it(tmp_path, wrap):
    agent("A2C", wrap(gymnasium.make(PENDULUM))).save(tmp_path / PENDULUM)
    with pytest.raises(rollpack.InputError, match=r"to \[1.0, 1.0, 8.0\]\. Set env.wrappers"):
        resolved_for(tmp_path)


def test_a_humanoid_that_never_felt_contact_forces_gets_zeros(tmp_path):
    model = agent("A2C", "Humanoid-v4")
    model._last_obs = np.concatenate([np.ones(292), np.zeros(84)])[None]
    model.save(tmp_path / "Humanoid-v3")
    columns = first_columns(tmp_path, deterministic=True)
    assert columns["observations"][:, 292:].any()
    assert_acts_as(model, columns | {"observations": np.pad(columns["observations"][:, :292], [(0, 0), (0, 84)])})


class TestAMissingNormaliser:
    @pytest.mark.parametrize(
        ("name", "env_id"), [("A2C", PENDULUM), ("SAC", "Hopper-v4"), ("TD3", "MountainCarContinuous-v0")]
    )
    def test_the_zip_shows_it(self, tmp_path, name, env_id):
        for normalised in (False, True):
            env = vectorised(env_id, normalised)
            agent(name, env).learn(40).save(tmp_path / env_id)
            if not normalised:
                assert resolved_for(tmp_path).recipe.env.id == env_id
        with pytest.raises(rollpack.InputError, match=rf"no vecnormalize\.pkl.*{env_id}_vecnormalize\.pkl"):
            resolved_for(tmp_path)
        env.save(tmp_path / f"{env_id}_vecnormalize.pkl")
        assert resolved_for(tmp_path).recipe.env.id == env_id
        with pytest.raises(rollpack.InputError, match="vec_normalize is false, but there is"):
            resolved_for(tmp_path, vec_normalize=False)

    def test_the_recipe_can_say_that_only_rewards_were_normalised(self, tmp_path):
        model = agent("A2C", vectorised(PENDULUM, True, norm_obs=False)).learn(10)
        model.save(tmp_path / PENDULUM)
        assert_acts_as(model, first_columns(tmp_path, vec_normalize=False, deterministic=True))

    @pytest.fixture
    def balancing(self):
        """An off-policy agent whose last observations do not tell. It pushes the cart towards where the pole falls."""
        model = agent("DQN", "CartPole-v1").learn(30)
        model.exploration_rate = 0.0
        first, second = model.q_net.q_net[0], model.q_net.q_net[2]
        for parameter in model.q_net.parameters():
            parameter.data.zero_()
        first.weight.data[:2] = torch.tensor([[0, 0, -3.0, -1], [0, 0, 3, 1]])
        second.weight.data[:, :2] = torch.eye(2)
        model.ep_info_buffer = deque([{"r": 100.0, "l": 100}] * 10)
        return model

    def test_an_agent_that_reaches_its_returns_of_training_runs(self, tmp_path, balancing):
        balancing.save(tmp_path / "CartPole-v1")
        assert len(first_columns(tmp_path, env__max_episode_steps=5, epsilon=1.0)["actions"]) == 5

    def test_one_that_falls_far_short_of_them_is_refused_until_the_recipe_says(self, tmp_path, balancing):
        balancing.q_net.q_net[0].bias.data[0] = 5  # It expects observations with another mean.
        balancing.save(tmp_path / "CartPole-v1")
        with pytest.raises(
            rollpack.InputError, match=r"scored 100 at the end.*vecnormalize\.pkl.*vec_normalize = false"
        ):
            rollpack.collect(tmp_path / "CartPole-v1.zip", tmp_path / "data")
        assert not (tmp_path / "data").exists()
        assert_acts_as(balancing, first_columns(tmp_path, vec_normalize=False))

    def test_one_without_returns_is_refused_until_the_recipe_says(self, tmp_path, balancing):
        balancing.ep_info_buffer.clear()
        balancing.save(tmp_path / "CartPole-v1")
        with pytest.raises(rollpack.InputError, match="do not show how its observations were scaled"):
            resolved_for(tmp_path)
        assert_acts_as(balancing, first_columns(tmp_path, vec_normalize=False, env__max_episode_steps=20))

    @pytest.mark.slow
    def test_a_public_agent_that_had_none_runs_from_its_zip_alone(self, tmp_path):
        shutil.copyfile(public_policy("rl-trained-agents/sac/Pendulum-v1_1/Pendulum-v1.zip"), tmp_path / "agent.zip")
        assert resolved_for(tmp_path, env__id=PENDULUM).recipe.sources["default"].vec_normalize is None


def zoo_run(folder, env_kwargs, env_id=PENDULUM, model=None, **config):
    (folder / "agent").mkdir(parents=True)
    (model or agent("A2C", env_id)).save(folder / "agent.zip")
    (folder / "agent/args.yml").write_text(yaml.dump({"env": env_id, "env_kwargs": env_kwargs}))
    (folder / "agent/config.yml").write_text(yaml.dump(config))
    return folder


class TestTheZoosArguments:
    def test_the_environment_gets_them_unless_the_recipe_has_its_own(self, tmp_path):
        run = zoo_run(tmp_path, {"g": 2.0, "max_episode_steps": 7, "render_mode": "human"})
        resolved = resolved_for(run)
        assert (resolved.recipe.env.kwargs, resolved.recipe.env.max_episode_steps) == ({"g": 2.0}, 7)
        assert resolved.collector.make_env().unwrapped.g == 2.0
        assert resolved_for(run, env__id="pendulum", env__kwargs={"g": 3.0}).recipe.env.kwargs == {"g": 3.0}
        assert resolved_for(run, env__id="pendulum").recipe.env.kwargs == {"g": 2.0}

    def test_a_varied_argument_takes_the_place_of_that_of_training(self, tmp_path):
        resolved = resolved_for(zoo_run(tmp_path, {"g": 2.0}), env__vary__kwargs__g={"choice": [5.0]})
        assert (resolved.recipe.env.kwargs, resolved.collector.make_env().unwrapped.g) == (None, 5.0)

    def test_a_tuple_becomes_a_list_and_any_other_object_must_be_set(self, tmp_path):
        run = zoo_run(tmp_path, {"healthy_z_range": (0.5, 2.0), "healthy_reward": np.float64(2)}, "Hopper-v4")
        with pytest.raises(rollpack.InputError, match=r"env\.kwargs\.healthy_reward"):
            resolved_for(run)
        kwargs = resolved_for(run, env__kwargs={"healthy_reward": 2.0}).recipe.env.kwargs
        assert kwargs == {"healthy_z_range": [0.5, 2.0], "healthy_reward": 2.0}

    def test_sources_must_agree_in_them(self, tmp_path):
        for name, gravity in [("moon", 1.6), ("mars", 3.7)]:
            zoo_run(tmp_path / name, {"g": gravity})
        (recipe := tmp_path / "both.toml").write_text('sources.moon.policy = "moon"\nsources.mars.policy = "mars"')
        with pytest.raises(rollpack.InputError, match=r"different env\.kwargs\.g"):
            resolved_for(recipe)
        assert resolved_for(recipe, env__kwargs={"g": 2.0}).recipe.env.kwargs == {"g": 2.0}

    def test_the_time_feature_counts_down_from_their_time_limit(self, tmp_path):
        from sb3_contrib.common.wrappers import TimeFeatureWrapper

        model = agent("A2C", TimeFeatureWrapper(gymnasium.make(PENDULUM, max_episode_steps=5)))
        run = zoo_run(
            tmp_path, {"max_episode_steps": 5}, model=model, env_wrapper="rl_zoo3.wrappers.TimeFeatureWrapper"
        )
        columns = first_columns(run, deterministic=True)
        assert_acts_as(model, columns | {"observations": np.c_[columns["observations"], np.linspace(1, 0, 6)]})

    def test_those_of_a_game_become_keys_of_its_pipeline_or_are_refused(self, tmp_path):
        model = agent("A2C", resolved_for("random", env__id="atari_pong").collector.make_env())
        config = {"model": model, "env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"]}
        run = zoo_run(tmp_path / "a", {"frameskip": 1, "repeat_action_probability": 0.1}, "ALE/Pong-v5", **config)
        env = resolved_for(run).recipe.env
        assert (env.pipeline, env.frame_skip, env.sticky_actions) == ("sb3", 4, 0.1)
        model.save(tmp_path / "alone.zip")
        with pytest.raises(rollpack.InputError, match=r"Set env\.frame_skip"):
            resolved_for(tmp_path / "alone.zip", env__id="ALE/Pong-v5")
        for name, arguments, message in [("b", None, r"env\.frame_skip"), ("c", {"mode": 1}, "made with mode")]:
            with pytest.raises(rollpack.InputError, match=message):
                resolved_for(zoo_run(tmp_path / name, arguments, "ALE/Pong-v5", **config))


def test_a_stored_recipe_with_noise_before_tanh_is_still_read():
    from rollpack.recipes.schema import Recipe
    from rollpack.recipes.source_keys import Source

    stored = {"policy": "agent.zip", "noise": 0.5, "noise_before_tanh": True}
    assert Recipe.model_validate({"sources": {"a": stored}}).sources["a"] == Source(policy="agent.zip", noise=0.5)
