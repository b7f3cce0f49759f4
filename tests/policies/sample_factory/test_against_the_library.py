"""The built-in architectures, and custom ones, against the real Sample Factory."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from helpers import DEMOS, TOYS, cli, public_policy, save_experiment, snapshot

import rollpack
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.gym_spaces import from_gymnasium
from rollpack.policies.acting.distributions import ActionChooser
from rollpack.policies.base import ActorRequest, Exploration
from rollpack.policies.runtime import on_torch
from rollpack.policies.runtime.portable.network import PortableTorchNetwork
from rollpack.policies.sample_factory.builtin import Architecture, build_graph
from rollpack.policies.sample_factory.policy import SampleFactoryPolicy

pytestmark = pytest.mark.sample_factory

VECTOR, IMAGE = gym.Box(-np.inf, np.inf, (7,)), gym.Box(0, 255, (4, 84, 84), np.uint8)
SMALL_IMAGE = gym.Box(0, 255, (3, 45, 62), np.uint8)
MIXED = gym.Dict([("zeta", VECTOR), ("obs", SMALL_IMAGE), ("alpha", gym.Box(-9, 9, (2,)))])
DISCRETE, BOX = gym.Discrete(5), gym.Box(-1, 1, (3,))
TUPLE = gym.Tuple([gym.Discrete(3), BOX, gym.Discrete(2)])
EXTRAS = frozenset({"distribution", "values", "rnn_state"})
PIXELS = {"obs_scale": 255.0}

ARCHITECTURES = {
    **{f"mlp-{name}": (VECTOR, DISCRETE, {"nonlinearity": name}) for name in ("elu", "relu", "tanh")},
    "no-layers": (VECTOR, DISCRETE, {"encoder_mlp_layers": []}),
    "unnormalised": (VECTOR, BOX, {"normalize_input": False, "normalize_returns": False}),
    "shifted": (VECTOR, BOX, {"obs_subtract_mean": 1.5, "obs_scale": 4.0}),
    **{
        f"{name}-{activation}": (
            IMAGE,
            DISCRETE,
            {**PIXELS, "encoder_conv_architecture": name, "nonlinearity": activation},
        )
        for name, activation in [
            ("convnet_simple", "elu"),
            ("convnet_impala", "tanh"),
            ("convnet_atari", "relu"),
            ("resnet_impala", "relu"),
        ]
    },
    "resnet-odd-sides": (SMALL_IMAGE, BOX, {**PIXELS, "encoder_conv_architecture": "resnet_impala"}),
    "convnet-no-mlp": (SMALL_IMAGE, BOX, {**PIXELS, "encoder_conv_mlp_layers": []}),
    "dict": (MIXED, TUPLE, {"obs_subtract_mean": 128.0, "obs_scale": 128.0, "use_rnn": True}),
    "dict-some-keys": (MIXED, DISCRETE, {**PIXELS, "normalize_input_keys": ["zeta"]}),
    **{
        f"{kind}-{layers}-{'shared' if shared else 'separate'}": (
            VECTOR,
            BOX,
            {"use_rnn": True, "rnn_type": kind, "rnn_num_layers": layers, "actor_critic_share_weights": shared},
        )
        for kind in ("gru", "lstm")
        for layers in (1, 3)
        for shared in (True, False)
    },
    "decoder": (VECTOR, DISCRETE, {"use_rnn": True, "decoder_mlp_layers": [19, 11]}),
    "separate-decoder": (MIXED, BOX, {**PIXELS, "actor_critic_share_weights": False, "decoder_mlp_layers": [8]}),
    "fixed-deviation": (VECTOR, BOX, {"adaptive_stddev": False}),
    "tanh-scale": (VECTOR, BOX, {"adaptive_stddev": False, "continuous_tanh_scale": 0.4}),
    "tanh-scale-ignored-when-adaptive": (VECTOR, BOX, {"continuous_tanh_scale": 0.4}),
    "tuple-ignores-fixed-deviation": (VECTOR, TUPLE, {"adaptive_stddev": False}),
}


def keyed(space):
    return space if isinstance(space, gym.Dict) else gym.Dict({"obs": space})


def real_model(config, observation_space, action_space):
    from sample_factory.model.actor_critic import create_actor_critic

    from rollpack.common.sample_factory import full_config

    return create_actor_critic(full_config(config), keyed(observation_space), action_space)


def draw(space, rows, random):
    def one(each):
        if each.dtype == np.uint8:
            frames = random.integers(0, 256, (rows, *each.shape), np.uint8)
            frames[..., :20] = 87  # as in Atari, some pixels never change
            return frames
        return (2 + 3 * random.standard_normal((rows, *each.shape))).astype(np.float32)

    return {key: one(each) for key, each in keyed(space).items()}


def tensors(arrays):
    return {key: torch.from_numpy(array).float() for key, array in arrays.items()}


def load(folder):
    checkpoint = max(Path(folder).glob("checkpoint_p0/*.pth"))
    return SampleFactoryPolicy(Path(folder, "config.json"), checkpoint.read_bytes(), checkpoint)


def assert_agreement(model, policy, observation_space, action_space, film=None):
    """`film` has two observations for each step. Without it, they are random."""
    from sample_factory.model.model_utils import get_rnn_size

    ours_in, ours_out = from_gymnasium(observation_space), from_gymnasium(action_space)
    graph = build_graph(policy.architecture, policy.weights, ours_in, ours_out, EXTRAS)
    request = ActorRequest(ours_in, ours_out, extras=EXTRAS)
    networks = {
        "default": policy.network(request),
        "torch": on_torch.from_graph(graph, "cpu"),
        "portable": policy.network(replace(request, portable=True)),
        "portable on torch": PortableTorchNetwork(graph, "cpu"),
    }
    outputs = {name: {"state": np.zeros((2, graph.state_size), np.float32)} for name in networks}
    errors = {name: [] for name in networks}
    real_state, random = torch.zeros(2, get_rnn_size(model.cfg)), np.random.default_rng(1)
    model.eval()
    for step in range(50):
        observations = draw(observation_space, 2, random) if film is None else {"obs": film[step]}
        with torch.no_grad():
            real = model(model.normalize_obs(tensors(observations)), real_state)
        real_state = real["new_rnn_states"]
        expected = {"parameters": real["action_logits"], "values": real["values"]}
        expected |= {"state": real_state} if model.cfg.use_rnn else {}
        flat = spaces.flatten(
            ours_in, "observations", observations if isinstance(ours_in, dict) else observations["obs"]
        )
        for name, network in networks.items():
            outputs[name] = network({**flat, "state": outputs[name]["state"]} if graph.state_size else flat)
            for key, tensor in expected.items():
                assert outputs[name][key].shape == tensor.shape
                errors[name].append(abs(outputs[name][key] - tensor.numpy()).max())
        for key in expected:
            assert outputs["portable"][key].tobytes() == outputs["portable on torch"][key].tobytes()
    largest = {name: np.max(each) for name, each in errors.items()}
    print("Largest errors:", ", ".join(f"{name} {error:.1e}" for name, error in largest.items()))
    assert largest["default"] <= 1e-5 and largest["torch"] <= 1e-5 and largest["portable"] <= 1e-4
    assert real["action_logits"].std(dim=0).max() > 1e-3, "the outputs should depend on the input"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_matches_over_50_steps(name, tmp_path):
    observation_space, action_space, choices = ARCHITECTURES[name]
    config = {"use_rnn": False, "rnn_size": 24, "encoder_mlp_layers": [33, 17], "encoder_conv_mlp_layers": [40]}
    config |= {"policy_initialization": "torch_default", **choices}
    torch.manual_seed(0)
    model = real_model(config, observation_space, action_space)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter)) if parameter.ndim == 1 else parameter.mul_(1.5)
        model.normalize_obs(tensors(draw(observation_space, 300, np.random.default_rng(0))))  # trains the statistics
    save_experiment(tmp_path, config, model.state_dict())
    assert_agreement(model, load(tmp_path), observation_space, action_space)


@pytest.mark.parametrize(
    ("where", "observation_space", "action_space"),
    [
        (lambda: DEMOS / "hopper", gym.Box(-np.inf, np.inf, (11,)), BOX),
        (
            lambda: public_policy("aerial_gym_simulator/lmf2_sim2real_231024"),
            gym.Dict({"observations": gym.Box(-np.inf, np.inf, (81,))}),
            gym.Box(-1, 1, (4,)),
        ),
    ],
)
def test_trained_policy_matches(where, observation_space, action_space):
    assert_agreement(*trained(where(), observation_space, action_space), observation_space, action_space)


def test_the_pong_policy_matches_on_its_own_games(tmp_path):
    games = rollpack.collect("demo:pong", tmp_path, episodes=2, workers=1, settings={"env.max_episode_steps": 150})
    film = np.stack([game.observations[-50:] for game in games], axis=1)
    assert_agreement(*trained(DEMOS / "pong", IMAGE, gym.Discrete(6)), IMAGE, gym.Discrete(6), film)


def trained(folder, observation_space, action_space):
    policy = load(folder)
    model = real_model(policy.config, observation_space, action_space)
    model.load_state_dict({key: torch.tensor(array) for key, array in policy.weights.items()})
    return model, policy


def test_defaults_are_sample_factorys():
    from sample_factory.cfg.arguments import default_cfg

    assert Architecture().model_dump() == {key: getattr(default_cfg(), key) for key in Architecture.model_fields}


def test_log_probs_are_sample_factorys():
    from sample_factory.algo.utils.action_distributions import get_action_distribution

    random = np.random.default_rng(0)
    chooser = ActionChooser(from_gymnasium(TUPLE), Exploration())
    parameters = random.standard_normal((200, chooser.parameter_count)).astype(np.float32)
    parameters[:5, 3:9] = [0, 0, 0, -20, 20, 0]  # past both clamps
    chosen = chooser.choose(parameters, random.standard_normal((200, 3)), random.random((200, 2)))
    actions = torch.from_numpy(np.column_stack([chosen[f"actions/{index}"] for index in range(3)]))
    expected = get_action_distribution(TUPLE, torch.from_numpy(parameters)).log_prob(actions)
    np.testing.assert_allclose(chosen["log_probs"], expected, atol=1e-4)


def test_names_are_sample_factorys():
    from sf_examples.atari.atari_utils import ATARI_ENVS
    from sf_examples.mujoco.mujoco_utils import MUJOCO_ENVS

    from rollpack.collectors import atari_games
    from rollpack.collectors.mujoco import TASKS as MUJOCO_TASKS

    assert {spec.name: spec.env_id for spec in MUJOCO_ENVS} == MUJOCO_TASKS
    assert {spec.name: atari_games.rom_of(spec.env_id) for spec in ATARI_ENVS} == atari_games.ROM_BY_TASK


def test_custom_model_and_environment_run_through_the_real_library(tmp_path):
    module = Path(TOYS).with_name("custom_experiment.py")
    flags = "--env=corridor --experiment=run --device=cpu --serial_mode=True --num_workers=1 --async_rl=False "
    flags += "--batch_size=64 --rnn_size=12 --train_for_env_steps=200 --corridor_length=7"
    subprocess.run([sys.executable, module, *flags.split(), f"--train_dir={tmp_path}"], check=True, capture_output=True)
    experiment, before = tmp_path / "run", snapshot(tmp_path / "run")

    assert "custom model" in cli("collect", experiment, "-o", tmp_path / "no", status=2).stderr
    portable = ["--import", module, "--set", "portable=true"]
    assert "not a custom model" in cli("collect", experiment, "-o", tmp_path / "no", *portable, status=2).stderr
    flags = ["--import", module, "--episodes", 5, "--set", "record.distribution=true", "--set", "record.values=true"]
    done = cli("collect", experiment, "-o", tmp_path / "data", *flags)
    assert len(done.stderr.splitlines()) <= 3, "nothing but progress"
    assert snapshot(experiment) == before
    episode = rollpack.load(tmp_path / "data")[4]
    assert len(episode) == 7

    import custom_experiment
    from sample_factory.algo.utils.context import reset_global_context

    custom_experiment.register_custom_components()
    try:
        config = json.loads((experiment / "config.json").read_text())
        model = real_model(config, custom_experiment.Corridor.observation_space, gym.Discrete(4)).eval()
    finally:
        reset_global_context()
    model.load_state_dict(torch.load(max(experiment.glob("checkpoint_p0/check*.pth")), weights_only=False)["model"])
    state = torch.zeros(1, 12)
    for step in range(7):
        with torch.no_grad():
            real = model(model.normalize_obs(tensors({"obs": episode.observations[step : step + 1]})), state)
        state = real["new_rnn_states"]
        np.testing.assert_allclose(episode.infos["distribution"][step], real["action_logits"][0], atol=1e-5)
        np.testing.assert_allclose(episode.infos["values"][step], real["values"], atol=1e-5)

    assert "--import" in cli("verify", tmp_path / "data", "--replay", "all", status=2).stderr
    assert "all match" in cli("verify", tmp_path / "data", "--replay", "all", "--import", module).stdout
