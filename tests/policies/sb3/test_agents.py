"""Stable-Baselines3 agents, against the library's own `predict`."""

import base64
import importlib
import io
import json
import pickle
import subprocess
import sys
import zipfile

import cloudpickle
import gymnasium
import numpy as np
import pytest
import torch
from helpers import cli, first_episodes, public_policy, resolved_for
from hub_server import files_of

import rollpack
from rollpack.policies.runtime import on_torch
from rollpack.policies.runtime.engines import network_for
from rollpack.policies.runtime.incremental import IncrementalNetwork
from rollpack.recipes.plan import actor_request

pytestmark = [pytest.mark.current, pytest.mark.filterwarnings("ignore")]

PENDULUM, CARTPOLE, PONG = "Pendulum-v1", "CartPole-v1", "atari_pong"
SMALL = {"buffer_size": 10}
AGENTS = {
    "ppo": (
        "PPO",
        "MlpPolicy",
        PENDULUM,
        {"policy_kwargs": {"activation_fn": torch.nn.ELU, "net_arch": {"pi": [9], "vf": [7]}}},
    ),
    "ppo-sde": ("PPO", "MlpPolicy", PENDULUM, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "ppo-cnn": ("PPO", "CnnPolicy", PONG, {"n_steps": 64}),
    "ppo-discrete-observation": ("PPO", "MlpPolicy", "FrozenLake-v1", {}),
    "ppo-dict": ("PPO", "MultiInputPolicy", "Gadgets-v0", {"n_steps": 64}),
    "ppo-binary": ("PPO", "MultiInputPolicy", "Switches-v0", {"n_steps": 64}),
    "a2c": ("A2C", "MlpPolicy", CARTPOLE, {}),
    "trpo": ("TRPO", "MlpPolicy", PENDULUM, {}),
    "sac": ("SAC", "MlpPolicy", PENDULUM, SMALL),
    "sac-sde": ("SAC", "MlpPolicy", PENDULUM, {**SMALL, "use_sde": True}),
    "tqc": ("TQC", "MlpPolicy", PENDULUM, SMALL),
    "crossq": ("CrossQ", "MlpPolicy", PENDULUM, {**SMALL, "policy_kwargs": {"net_arch": [8]}}),
    "ars": ("ARS", "MlpPolicy", PENDULUM, {}),
    "ars-linear": ("ARS", "LinearPolicy", PENDULUM, {}),
    "ars-discrete": ("ARS", "LinearPolicy", CARTPOLE, {}),
    "maskable-binary": ("MaskablePPO", "MultiInputPolicy", "Switches-v0", {"n_steps": 64}),
    "td3": ("TD3", "MlpPolicy", PENDULUM, SMALL),
    "ddpg": ("DDPG", "MlpPolicy", PENDULUM, SMALL),
    "dqn": ("DQN", "MlpPolicy", CARTPOLE, SMALL),
    "dqn-cnn": ("DQN", "CnnPolicy", PONG, SMALL),
    "qrdqn": ("QRDQN", "MlpPolicy", CARTPOLE, SMALL),
    "recurrent": (
        "RecurrentPPO",
        "MlpLstmPolicy",
        PENDULUM,
        {"policy_kwargs": {"n_lstm_layers": 2, "lstm_hidden_size": 8}},
    ),
    "recurrent-cnn": ("RecurrentPPO", "CnnLstmPolicy", PONG, {"n_steps": 8}),
}


class Gadgets(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        eye=gymnasium.spaces.Box(0, 255, (40, 44, 3), np.uint8), dial=gymnasium.spaces.Box(-1, 1, (2,))
    )

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


gymnasium.register("Gadgets-v0", Gadgets, kwargs={"actions": gymnasium.spaces.MultiDiscrete([3, 4])})
gymnasium.register("Switches-v0", Gadgets, kwargs={"actions": gymnasium.spaces.MultiBinary(5)})


def algorithm(name):
    return getattr(importlib.import_module("stable_baselines3"), name, None) or getattr(
        importlib.import_module("sb3_contrib"), name
    )


def make_agent(name, env=None):
    kind, policy, env_id, options = AGENTS[name]
    model = algorithm(kind)(
        policy, env or resolved_for("random", env__id=env_id).collector.make_env(), seed=0, **options
    )
    with torch.no_grad():  # a new network's outputs are all but constant
        for parameter in model.policy.parameters():
            parameter.add_(0.5 * torch.randn_like(parameter) / parameter[0].numel() ** 0.5)
    return model, env_id


def played(path, env_id, steps=25, **options):
    """Each step's observation and action."""
    resolved = resolved_for(path, env__id=env_id, env__max_episode_steps=steps, **options)
    [episode] = first_episodes(resolved, 1, lanes=1)
    env = resolved.collector.make_env()
    seen = [
        env.reset(seed=episode.seed)[0],
        *(env.step(action.tolist() if action.ndim == 0 else action)[0] for action in episode.arrays["actions"]),
    ]
    return seen[:-1], episode.arrays


@pytest.mark.parametrize("name", AGENTS)
def test_actions_are_those_of_predict(tmp_path, name):
    model, env_id = make_agent(name)
    model.save(tmp_path / "agent.zip")
    seen, columns = played(tmp_path / "agent.zip", env_id, deterministic=True)
    state = None
    for observation, action in zip(seen, columns["actions"], strict=True):
        expected, state = model.predict(observation, state, deterministic=True)
        np.testing.assert_allclose(action, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["ppo", "a2c", "ppo-dict", "ppo-binary", "sac", "sac-sde"])
def test_log_probs_are_the_librarys(tmp_path, name):
    model, env_id = make_agent(name)
    model.save(tmp_path / "agent.zip")
    seen, columns = played(tmp_path / "agent.zip", env_id)
    for step, observation in enumerate(seen):
        action = torch.as_tensor(columns.get("infos/raw_actions", columns["actions"])[step][None]).float()
        observation = model.policy.obs_to_tensor(observation)[0]
        if name.startswith("sac"):  # Pendulum's actions reach to 2, and the library's density is over -1 to 1
            means, log_deviations, extra = model.actor.get_action_dist_params(observation)
            expected = model.actor.action_dist.proba_distribution(means, log_deviations, **extra).log_prob(
                action / 2
            ) - np.log(2)
        else:
            expected = model.policy.get_distribution(observation).log_prob(action)
        assert columns["log_probs"][step] == pytest.approx(expected.item(), abs=0.02)


CNNS = {
    "shared features": ("PPO", {}, True),
    "features and layers of its own": ("A2C", {"share_features_extractor": False, "net_arch": [9]}, True),
    "unscaled pixels": ("PPO", {"normalize_images": False, "features_extractor_kwargs": {"features_dim": 8}}, True),
    "masks": ("MaskablePPO", {}, True),
    "Q-values": ("DQN", {"net_arch": [7]}, True),
    "quantiles": ("QRDQN", {"n_quantiles": 5}, True),
    "an unknown layer": ("PPO", {"net_arch": [9], "activation_fn": torch.nn.SiLU}, False),
}


def saved_cnn(name, folder, monkeypatch):
    kind, policy_options, _ = CNNS[name]
    options = {**(SMALL if "DQN" in kind else {"n_steps": 64}), "policy_kwargs": policy_options}
    monkeypatch.setitem(AGENTS, name, (kind, "CnnPolicy", PONG, options))
    model, _ = make_agent(name)
    model.save(folder / "agent.zip")
    return model.policy, folder / "agent.zip"


@pytest.mark.parametrize("name", CNNS)
def test_a_cnn_gives_the_librarys_outputs_without_torch(tmp_path, monkeypatch, name):
    policy, path = saved_cnn(name, tmp_path, monkeypatch)
    recorded = {"record__values": True, "record__distribution": True}
    seen, columns = played(path, PONG, steps=12, **recorded)
    observations = torch.as_tensor(np.stack(seen))
    with torch.no_grad():
        if hasattr(policy, "action_net"):
            features = policy.extract_features(observations)
            features = features if policy.share_features_extractor else features[0]
            parameters = policy.action_net(policy.mlp_extractor.forward_actor(features))
            values = policy.predict_values(observations)[:, 0]
        else:
            is_dqn = hasattr(policy, "q_net")
            parameters = policy.q_net(observations) if is_dqn else policy.quantile_net(observations).mean(dim=1)
            values = parameters.amax(dim=1)
    tolerance = 2e-5 * float(parameters.abs().max() + values.abs().max())
    np.testing.assert_allclose(columns["infos/distribution"], parameters, atol=tolerance)
    np.testing.assert_allclose(columns["infos/values"], values, atol=tolerance)

    plan = resolved_for(path, env__id=PONG, **recorded).plans["default"]
    is_translated = CNNS[name][2]
    assert ("torch" not in plan.versions()) == is_translated
    if is_translated:
        request = actor_request(plan.source, plan.recipe.record, plan.collector)
        assert isinstance(network_for(plan.policies[0].policy.graph, request), IncrementalNetwork)
        from_torch = on_torch.from_graph(plan.policies[0].policy.graph, "cpu")({"observations": observations.numpy()})
        np.testing.assert_allclose(from_torch["values"], values, atol=tolerance)


def test_a_worker_runs_a_cnn_without_importing_torch(tmp_path, monkeypatch):
    plan = resolved_for(saved_cnn("Q-values", tmp_path, monkeypatch)[1], env__id=PONG, env__max_episode_steps=3)
    script = "import pickle, sys; list(pickle.load(sys.stdin.buffer).make_here([0])); print('torch' in sys.modules)"
    pickled = cloudpickle.dumps(plan.plans["default"])
    assert subprocess.check_output([sys.executable, "-c", script], input=pickled).strip() == b"False"


def test_dqn_explores_as_predict_does(tmp_path):
    model, env_id = make_agent("dqn")
    model.exploration_rate = 0.4
    model.save(tmp_path / "agent.zip")
    log_probs = np.concatenate(
        [each.arrays["log_probs"] for each in first_episodes(resolved_for(tmp_path, env__id=env_id), 20)]
    )
    np.testing.assert_allclose(np.unique(np.exp(log_probs)), [0.2, 0.8], rtol=1e-6)


ZOO_CONFIG = """!!python/object/apply:collections.OrderedDict
- - - env_wrapper
    - sb3_contrib.common.wrappers.TimeFeatureWrapper
  - - frame_stack
    - 3
  - - normalize
    - true
  - - trap
    - !!python/object/apply:os.mkdir [{trap}]
"""


@pytest.fixture
def zoo(tmp_path):
    from sb3_contrib.common.wrappers import TimeFeatureWrapper
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

    normaliser = VecNormalize(DummyVecEnv([lambda: TimeFeatureWrapper(gymnasium.make(PENDULUM))]), clip_obs=1.5)
    model, _ = make_agent("recurrent", stacked := VecFrameStack(normaliser, 3))
    model.learn(128)
    (folder := tmp_path / "run" / PENDULUM).mkdir(parents=True)
    model.save(folder.with_name(f"{PENDULUM}.zip"))
    normaliser.save(folder / "vecnormalize.pkl")
    (folder / "config.yml").write_text(ZOO_CONFIG.format(trap=tmp_path / "sprung"))
    normaliser.training = False
    return folder.parent, model, stacked


@pytest.mark.slow
def test_the_zoo_layout(zoo, tmp_path):
    folder, model, env = zoo
    data = rollpack.collect(folder, tmp_path / "data", episodes=1, deterministic=True)
    env.seed(data[0].seed)
    observation, state = env.reset(), None
    for action in data[0].actions:
        expected, state = model.predict(observation, state, deterministic=True)
        np.testing.assert_allclose(action, expected[0], atol=1e-4)
        observation = env.step(action[None])[0]
    assert data[0].observations.shape == (201, 3) and not (tmp_path / "sprung").exists()

    (folder / PENDULUM / "vecnormalize.pkl").unlink()
    with pytest.raises(rollpack.InputError, match=r"vecnormalize\.pkl is missing"):
        resolved_for(folder)
    assert resolved_for(data.path / "recipe.toml").header.identity  # from the copy that the dataset keeps


@pytest.mark.slow
def test_from_the_hub(tmp_path, hub):
    make_agent("a2c")[0].save(tmp_path / "repo" / "a2c-CartPole-v1.zip")
    hub.add("sb3/a2c", files_of(tmp_path / "repo") | {"train_eval_metrics.zip": b"", "config.json": b"{}"})
    assert CARTPOLE in cli("collect", "hf:sb3/a2c", "--episodes", 1, "-o", tmp_path / "out", env=hub.environment).stdout
    assert hub.downloads == ["a2c-CartPole-v1.zip"]


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    change(data := json.loads(entries["data"]), entries)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (entries | {"data": json.dumps(data)}).items():
            archive.writestr(name, content)


def serialised(content):
    return {":serialized:": base64.b64encode(content).decode()}


@pytest.mark.parametrize(
    "field", ["policy_class", "policy_kwargs", "observation_space", "lr_schedule", "vecnormalize.pkl"]
)
def test_no_code_runs(tmp_path, field):
    make_agent("a2c")[0].save(path := tmp_path / "CartPole-v1.zip")
    payload = f"cos\nmkdir\n(V{tmp_path / 'sprung'}\ntR.".encode()
    (tmp_path / field).write_bytes(payload)
    rewrite(path, lambda data, _: data.update({field: serialised(payload)}))
    if field == "lr_schedule":
        resolved_for(path)
    else:
        with pytest.raises(rollpack.InputError):
            resolved_for(path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.slow
def test_a_custom_layer_needs_trust(tmp_path):
    class Wobble(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    model = algorithm("A2C")("MlpPolicy", PENDULUM, policy_kwargs={"activation_fn": Wobble})
    model.save(path := tmp_path / "Pendulum-v1.zip")
    with pytest.raises(rollpack.InputError, match="--trust"):
        resolved_for(path)
    [episode] = rollpack.collect(path, tmp_path / "out", episodes=1, deterministic=True, trust=True)
    np.testing.assert_allclose(
        episode.actions, model.predict(episode.observations[:-1], deterministic=True)[0], atol=1e-5
    )


def test_shared_layers_of_version_1(tmp_path):
    model = algorithm("PPO")("MlpPolicy", PENDULUM, policy_kwargs={"net_arch": {"pi": [6, 5], "vf": [6]}})
    model.save(path := tmp_path / "Pendulum-v1.zip")
    renames = {"policy_net.0": "shared_net.0", "policy_net.2": "policy_net.0"}
    old = {}
    for key, tensor in model.policy.state_dict().items():
        if "mlp_extractor.value_net" not in key:
            old[next((key.replace(new, was) for new, was in renames.items() if new in key), key)] = tensor
    torch.save(old, buffer := io.BytesIO())
    kwargs = serialised(pickle.dumps({"net_arch": [6, {"pi": [5]}]}))
    rewrite(
        path,
        lambda data, entries: (data.update(policy_kwargs=kwargs), entries.update({"policy.pth": buffer.getvalue()})),
    )
    seen, columns = played(path, PENDULUM, deterministic=True)
    np.testing.assert_allclose(columns["actions"], model.predict(np.stack(seen), deterministic=True)[0], atol=1e-5)


def test_another_environment_is_refused(tmp_path):
    make_agent("a2c")[0].save(tmp_path / "agent.zip")
    with pytest.raises(rollpack.InputError, match=r"shape \(4,\), and this environment gives \(3,\)"):
        resolved_for(tmp_path / "agent.zip", env__id=PENDULUM)


def public_score(name, folder):
    agent = public_policy(f"rl-trained-agents/{name}")
    return rollpack.collect(agent, folder, episodes=50, deterministic=True, settings={"tile": 32})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mean", "deviation"),
    [("tqc/HalfCheetah-v3_1", 12090, 127), ("ppo/HalfCheetah-v3_1", 5819, 664), ("trpo/Walker2d-v3_1", 4933, 1453)],
)
def test_public_agents_reach_their_published_scores(tmp_path, name, mean, deviation, caplog):
    assert abs(public_score(name, tmp_path).returns.mean() - mean) <= max(0.05 * mean, deviation)
    assert "-v4 is used" in caplog.text


def test_an_agent_of_a_retired_task_gets_a_notice_only_if_its_environment_is_chosen_for_it(tmp_path, caplog):
    from stable_baselines3 import PPO

    PPO("MlpPolicy", "Hopper-v4", policy_kwargs={"net_arch": [8]}).save(tmp_path / "Hopper-v3")
    assert resolved_for(tmp_path, env__id="Hopper-v5").recipe.env.id == "Hopper-v5" and "is used" not in caplog.text
    assert resolved_for(tmp_path).recipe.env.id == "Hopper-v4" and "so Hopper-v4 is used" in caplog.text


@pytest.mark.slow
def test_the_public_time_feature_agent_scores_what_the_library_gets(tmp_path, monkeypatch):
    """It falls short of its published score on v4, with the library too."""
    from sb3_contrib.common.wrappers import TimeFeatureWrapper
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    ours, agent = public_score("ppo/Walker2d-v3_1", tmp_path), public_policy("rl-trained-agents/ppo/Walker2d-v3_1")
    env = DummyVecEnv([lambda: TimeFeatureWrapper(gymnasium.make("Walker2d-v4"))] * 50)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    model = algorithm("PPO").load(
        agent / "Walker2d-v3.zip",
        custom_objects={**spaces, "lr_schedule": 0.0, "clip_range": 0.0, "learning_rate": 0.0},
    )
    for name in ("gym", "gym.spaces", "gym.spaces.box"):
        monkeypatch.setitem(sys.modules, name, type(sys)(name))
    sys.modules["gym.spaces.box"].Box = type("Box", (), {})
    saved = pickle.loads((agent / "Walker2d-v3/vecnormalize.pkl").read_bytes())
    env = VecNormalize(env, training=False, norm_reward=False)
    env.obs_rms = saved.obs_rms
    env.venv._seeds = [episode.seed for episode in ours]
    observations, scores, alive = env.reset(), np.zeros(50), np.ones(50, bool)
    np.testing.assert_allclose(
        model.predict(observations, deterministic=True)[0], [each.actions[0] for each in ours], atol=1e-4
    )
    while alive.any():
        observations, rewards, ended, _ = env.step(model.predict(observations, deterministic=True)[0])
        scores, alive = scores + rewards * alive, alive & ~ended
    assert abs(ours.returns.mean() - scores.mean()) < 3 * scores.std() * np.sqrt(2 / 50)


def test_a_normaliser_is_neither_missed_nor_borrowed_in_silence(tmp_path, caplog):
    from stable_baselines3 import A2C
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    model = A2C("MlpPolicy", PENDULUM).learn(400)
    model.save(agent := tmp_path / "plain.zip")
    VecNormalize(DummyVecEnv([lambda: gymnasium.make(PENDULUM)])).save(normaliser := tmp_path / "my_norm.pkl")
    source = resolved_for(agent, env__id=PENDULUM).recipe.sources["default"]
    assert "my_norm.pkl is not used" in caplog.text and "plain_vecnormalize.pkl" in caplog.text
    assert source.training_return == pytest.approx(np.mean([each["r"] for each in model.ep_info_buffer]), abs=1e-3)
    normaliser.rename(tmp_path / "plain_vecnormalize.pkl")
    with pytest.raises(rollpack.InputError, match="trained without VecNormalize"):
        resolved_for(agent, env__id=PENDULUM)
