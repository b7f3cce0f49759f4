"""`rollpack.Network`, against a naive reading of each kind of output."""

import subprocess
import sys

import gymnasium
import lab_envs
import numpy as np
import pytest
import torch
from helpers import cli, first_columns, first_episodes, info, resolved_for

import rollpack
from rollpack import Network

CARTPOLE, HOPPER = {"env__id": "CartPole-v1"}, {"env__id": "Hopper-v4", "env__max_episode_steps": 12}


def lean(observations):
    return np.stack([-observations[:, 2], observations[:, 2]], axis=1) * 20


def test_logits_with_temperature_and_epsilon():
    columns = first_columns(Network(lean), temperature=2.0, epsilon=0.2, **CARTPOLE)
    chances = 0.8 * torch.softmax(torch.tensor(lean(columns["observations"][:-1])) / 2, dim=1).numpy() + 0.1
    np.testing.assert_allclose(np.exp(columns["log_probs"]), chances[range(len(chances)), columns["actions"]], 1e-5)


@pytest.mark.parametrize("network", [Network(lean, "q_values"), Network(lambda seen: lean(seen).argmax(1))])
def test_q_values_and_discrete_actions_are_greedy_but_for_epsilon(network):
    columns = first_columns(network, epsilon=0.5, **CARTPOLE)
    is_greedy = columns["actions"] == lean(columns["observations"][:-1]).argmax(1)
    assert 0 < is_greedy.mean() < 1
    np.testing.assert_allclose(np.exp(columns["log_probs"]), np.where(is_greedy, 0.75, 0.25), 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda seen: np.concatenate([seen[:, :3], np.full((len(seen), 3), -1.0)], axis=1),
        lambda seen: (seen[:, :3], np.full(3, -1.0)),
        lambda seen: {"value": seen[:, 0], "mean": seen[:, :3], "std": np.full((1, 3), np.exp(-1))},
    ],
)
@pytest.mark.parametrize("kind", ["gaussian", "squashed_gaussian"])
def test_gaussians(function, kind):
    columns = first_columns(Network(function), outputs=kind, **HOPPER)
    expected = torch.distributions.Normal(torch.tensor(columns["observations"][:-1, :3]).double(), np.exp(-1))
    if kind == "squashed_gaussian":
        expected = torch.distributions.TransformedDistribution(expected, torch.distributions.TanhTransform())
    log_probs = expected.log_prob(torch.tensor(columns["infos/raw_actions"]).double()).sum(1)
    np.testing.assert_allclose(columns["log_probs"], log_probs, atol=1e-3)


def test_noise_on_actions():
    columns = first_columns(Network(lambda seen: seen[:, :3]), noise=0.3, **HOPPER)
    expected = torch.distributions.Normal(torch.tensor(columns["observations"][:-1, :3]), 0.3)
    log_probs = expected.log_prob(torch.tensor(columns["infos/raw_actions"])).sum(1)
    np.testing.assert_allclose(columns["log_probs"], log_probs, atol=1e-4)


def test_minus_infinity_rules_an_action_out():
    network = Network(lambda seen: np.where(seen["action_mask"], 0, -np.inf))
    for epsilon in (0.0, 0.9):
        columns = first_columns(network, env__id="Masked-v0", epsilon=epsilon)
        np.testing.assert_allclose(columns["log_probs"], np.log(0.5), 1e-6)
    with pytest.raises(rollpack.CollectionError, match="NaN or infinity"):
        first_columns(Network(lambda seen: np.full((len(seen), 2), -np.inf)), **CARTPOLE)


def test_a_function_gets_text():
    columns = first_columns(Network(lambda seen: np.char.str_len(seen["said"]) % 2), env__id="Talk-v0")
    assert columns["actions"].tolist() == [len(text.decode()) % 2 for text in columns["observations/said"][:-1]]


class Remembering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.dropout, self.head = torch.nn.GRUCell(4, 5), torch.nn.Dropout(), torch.nn.Linear(5, 3)

    def forward(self, observations, state):
        state = self.cell(observations, state)
        outputs = self.head(self.dropout(state))
        return outputs[:, :2], outputs[:, 2], state


def test_a_recurrent_module_with_values():
    module = Remembering()
    extras = {"record__values": True, "record__rnn_state": True, "record__distribution": True}
    resolved = resolved_for(Network(module, state_size=5), **extras, **CARTPOLE)
    episodes = first_episodes(resolved, 4, lanes=3)
    assert [each.digest for each in first_episodes(resolved, 4, lanes=1)] == [each.digest for each in episodes]
    assert module.training, "the caller's module is left as it was"
    columns, state = episodes[3].arrays, torch.zeros(1, 5)
    for step, observation in enumerate(torch.tensor(columns["observations"][:-1])):
        np.testing.assert_allclose(columns["infos/rnn_state"][step], state[0].detach(), atol=1e-5)
        logits, value, state = module.eval()(observation[None], state)
        np.testing.assert_allclose(columns["infos/distribution"][step], logits[0].detach(), atol=1e-5)
        assert columns["infos/values"][step] == pytest.approx(value.item(), abs=1e-5)


def test_a_statistic_of_the_batch_cannot_tie_episodes_together():
    network = Network(lambda seen: lean(seen - seen.max(axis=0) / 2) + seen.sum(axis=0).round(1)[:2] * [1, 0])
    assert resolved_for(network, **CARTPOLE).recipe.sources["default"].tile == 1


@pytest.mark.parametrize(
    ("policy", "overrides", "message"),
    [
        (torch.nn.Linear(4, 2), {}, r"wrap it: rollpack.Network"),
        (Network(torch.nn.Linear(5, 2)), {}, r"it failed with RuntimeError.*gives float32\[4\]"),
        (Network(torch.nn.Linear(4, 3)), {}, "must give 2 numbers.*output 0 has 3"),
        (Network(lambda seen: lean(seen)[0]), {}, r"For 128 observations, .* has the shape \[2\]"),
        (Network(lambda seen: lean(seen) + np.random.default_rng().random()), {}, "random numbers of its own"),
        (Network(lambda seen: np.full(len(seen), 2)), {}, r"not in Discrete\(2\)"),
        (Network(lambda seen, state: lean(seen), state_size=3), {}, "also return its next state"),
        (Network(lean, "logits"), {"outputs": "q_values"}, "but the Network says logits"),
        (Network(lambda seen: lean(seen).argmax(1)), {"temperature": 2.0}, "temperature does not apply"),
        ("random", {"outputs": "logits"}, "`outputs` is for an ONNX model or a Network"),
    ],
)
def test_mistakes_are_named(policy, overrides, message):
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for(policy, **overrides, **CARTPOLE)


@pytest.mark.parametrize("name", ["agent.pt", "agent.pth", "agent.pt2"])
@pytest.mark.parametrize("has_config", [False, True])
def test_a_bare_torch_file_is_told_both_routes(tmp_path, name, has_config):
    torch.save(torch.nn.Linear(4, 2).state_dict(), tmp_path / name)
    if has_config:
        (tmp_path / "config.json").write_text('{"learning_rate": 0.1}')
    with pytest.raises(rollpack.InputError, match=r"torch\.onnx\.export.*rollpack\.Network"):
        resolved_for(tmp_path / name, **CARTPOLE)


def test_spaces_of_several_choices():
    class Dials(lab_envs.Walk):
        def __init__(self, action_space):
            self.action_space, self.key = action_space, "key"

        def step(self, action):
            return super().step(1)

    gymnasium.register("Dials-v0", lambda: Dials(gymnasium.spaces.MultiDiscrete([2, 3])), max_episode_steps=3)
    gymnasium.register("Bits-v0", lambda: Dials(gymnasium.spaces.MultiBinary(2)), max_episode_steps=3)
    heads = Network(lambda seen: (np.tile([0, 50.0], (len(seen), 1)), np.tile([0, 0, 50.0], (len(seen), 1))))
    assert first_columns(heads, env__id="Dials-v0")["actions"].tolist() == [[1, 2]] * 3
    bits = Network(lambda seen: np.tile([50.0, -50], (len(seen), 1)))
    assert first_columns(bits, env__id="Bits-v0")["actions"].tolist() == [[1, 0]] * 3


SCRIPT = """
import sys, numpy as np, rollpack
class Agent:
    weights = np.array([0, 0, 5.0, 5])
    def __call__(self, seen):
        return (seen * self.weights).sum(1)[:, None] * [-1, 1]
rollpack.collect(rollpack.Network(Agent()), "data", env="CartPole-v1", episodes=int(sys.argv[1]), workers=1)
"""


@pytest.mark.slow
def test_a_dataset_keeps_a_network_object_for_those_who_trust_it(tmp_path):
    for episodes in ("2", "3"):
        subprocess.run([sys.executable, "-c", SCRIPT, episodes], cwd=tmp_path, check=True)
    again = ["collect", tmp_path / "data/recipe.toml", "-o", tmp_path / "again"]
    assert "pass --trust" in cli(*again, status=2).stderr
    cli(*again, "--trust")
    assert info(tmp_path / "again")["digest"] == info(tmp_path / "data")["digest"]
    [pickled] = tmp_path.glob("data/policies/*/network.pkl")
    pickled.write_bytes(pickled.read_bytes() + b" ")
    assert "have been altered" in cli("verify", tmp_path / "data", status=1).stdout


def constant(**outputs):
    return lambda seen: {name: np.tile(row, (len(seen), *[1] * np.ndim(row))) for name, row in outputs.items()}


@pytest.mark.parametrize(
    ("env_id", "outputs", "kind", "action", "value"),
    [
        ("Pendulum-v1", {"log_std": [-1.0], "mean": [0.5], "value": [7.0]}, "gaussian", [0.5], 7),
        ("Pendulum-v1", {"std": [1.0], "head": [0.5], "critic": 7.0}, "gaussian", [0.5], 7),
        ("Pendulum-v1", {"log_prob": -1.0, "action": [0.5], "value_pred": 7.0}, None, [0.5], 7),
        ("Pendulum-v1", {"action": [0.5], "second": -1.0, "third": 2.0, "fourth": [7.0]}, None, [0.5], 7),
        ("CartPole-v1", {"action": 1.0, "logp": -3.0, "v": 7.0}, None, 1, 7),
        ("CartPole-v1", {"features": [9.0, 0], "q_values": [3.0, 7]}, None, 1, 7),
        ("CartPole-v1", {"values": [3.0, 7]}, "q_values", 1, 7),
    ],
)
def test_outputs_are_told_apart_by_name_and_shape(env_id, outputs, kind, action, value):
    network = Network(constant(**outputs), kind)
    columns = first_columns(network, env__id=env_id, env__max_episode_steps=1, deterministic=True, record__values=True)
    assert (columns["actions"][0].tolist(), columns["infos/values"][0]) == (action, value)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [({"first": 1.0, "second": -3.0}, "set outputs to actions"), ({"action_probs": [2.0, 1]}, "hold probabilities")],
)
def test_what_are_not_logits_is_not_read_as_logits(outputs, message):
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for(Network(constant(**outputs)), **CARTPOLE)


def test_a_module_that_is_called_a_q_network_gives_q_values():
    class QNetwork(torch.nn.Sequential):
        pass

    network = rollpack.Network(QNetwork(torch.nn.Linear(4, 2)))
    assert resolved_for(network, env__id="CartPole-v1").recipe.sources["default"].outputs == "q_values"


def test_actions_that_a_network_has_scaled_to_a_narrower_space_need_no_key():
    network = rollpack.Network(lambda observations: np.tanh(100 * observations[:, :1]) * 0.5 + 0.5)
    wrappers = [{"name": "RescaleAction", "kwargs": {"min_action": 0.0, "max_action": 1.0}}]
    assert (
        resolved_for(network, env__id="Pendulum-v1", env__wrappers=wrappers).recipe.sources["default"].outputs
        == "actions"
    )
