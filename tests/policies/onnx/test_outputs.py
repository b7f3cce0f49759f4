"""What a network's outputs mean, as an ONNX model and as a torch module in a `Network`."""

import numpy as np
import pytest
import torch
from helpers import first_columns, resolved_for
from torch import nn

import rollpack

pytestmark = [pytest.mark.current, pytest.mark.filterwarnings("ignore")]

CARTPOLE = {"env__id": "CartPole-v1", "env__max_episode_steps": 8}
PENDULUM = {"env__id": "Pendulum-v1", "env__max_episode_steps": 8}


@pytest.fixture
def exported(tmp_path):
    torch.manual_seed(0)

    def export(module, *arguments, **options):
        torch.onnx.export(module, arguments, tmp_path / "agent.onnx", dynamo=False, **options)
        return tmp_path / "agent.onnx"

    return export


@pytest.fixture(params=["onnx", "module"])
def policy_of(request, exported):
    if request.param == "module":
        return lambda module, size: rollpack.Network(module)
    return lambda module, size: exported(module, torch.zeros(1, size))


def outputs_along(module, columns):
    with torch.no_grad():
        return module(torch.tensor(columns["observations"][:-1]))


@pytest.mark.parametrize("ending", [[nn.Softmax(1)], [nn.Softmax(1), nn.Flatten()], [nn.LogSoftmax(1)]])
def test_a_softmax_gives_the_chances_of_the_actions(policy_of, ending):
    linear = nn.Linear(4, 2)
    linear.bias.data = torch.tensor([0.0, 2])
    columns = first_columns(policy_of(nn.Sequential(linear, *ending), 4), **CARTPOLE)
    expected = outputs_along(linear, columns).log_softmax(1)[range(len(columns["actions"])), columns["actions"]]
    np.testing.assert_allclose(columns["log_probs"], expected, atol=1e-5)


@pytest.mark.parametrize("portable", [False, True])
def test_an_action_without_a_chance_is_never_taken(exported, portable):
    linear = nn.Linear(4, 2)
    linear.bias.data = torch.tensor([0.0, 500])
    path = exported(nn.Sequential(linear, nn.Softmax(1)), torch.zeros(1, 4))
    columns = first_columns(path, portable=portable, **CARTPOLE)
    assert columns["actions"].all() and not columns["log_probs"].any()


def test_a_function_may_give_probabilities_too():
    columns = first_columns(rollpack.Network(lambda seen: np.tile([0.1, 0.9], (len(seen), 1))), **CARTPOLE)
    np.testing.assert_allclose(np.exp(columns["log_probs"]), np.where(columns["actions"], 0.9, 0.1), rtol=1e-5)


def test_a_sigmoid_for_each_choice_is_refused(policy_of):
    with pytest.raises(rollpack.InputError, match="Set outputs to probabilities, q_values or logits"):
        resolved_for(policy_of(nn.Sequential(nn.Linear(4, 2), nn.Sigmoid()), 4), **CARTPOLE)


@pytest.mark.parametrize("ending", [nn.Tanh(), nn.Hardtanh()])
def test_actions_within_one_are_refused_until_the_recipe_says_what_they_mean(policy_of, ending):
    module = nn.Sequential(nn.Linear(3, 1), ending)
    policy = policy_of(module, 3)
    with pytest.raises(rollpack.InputError, match=r"unit_actions.*otherwise set outputs to actions"):
        resolved_for(policy, **PENDULUM)
    rescaled = [{"name": "RescaleAction", "kwargs": {"min_action": -1.0, "max_action": 1.0}}]
    for keys, factor in [
        ({"outputs": "unit_actions"}, 2),
        ({"outputs": "actions"}, 1),
        ({"env__wrappers": rescaled}, 1),
    ]:
        columns = first_columns(policy, **keys, **PENDULUM)
        np.testing.assert_allclose(columns["actions"], factor * outputs_along(module, columns), atol=1e-5)


class Stretching(nn.Linear):
    def forward(self, observation):
        return 2 * super().forward(observation).tanh()


def test_a_network_that_stretches_its_own_actions_needs_no_key(policy_of):
    module = Stretching(3, 1)
    columns = first_columns(policy_of(module, 3), **PENDULUM)
    np.testing.assert_allclose(columns["actions"], outputs_along(module, columns), atol=1e-5)


class Heads(nn.ModuleDict):
    def forward(self, observation):
        return tuple(head(observation) for head in self.values())


def test_the_names_of_weights_tell_a_critic_and_a_q_network(policy_of):
    module = Heads({"critic": nn.Linear(3, 1), "actor": nn.Linear(3, 1)})
    columns = first_columns(policy_of(module, 3), record__values=True, **PENDULUM)
    values, actions = outputs_along(module, columns)
    np.testing.assert_allclose(columns["infos/raw_actions"], actions, atol=1e-5)
    np.testing.assert_allclose(columns["infos/values"], values[:, 0], atol=1e-5)
    resolved = resolved_for(policy_of(Heads({"q_net": nn.Linear(4, 2)}), 4), **CARTPOLE)
    assert resolved.recipe.sources["default"].outputs == "q_values"


def test_of_two_outputs_that_could_be_the_action_the_recipe_must_name_one():
    module = Heads({"first": nn.Linear(3, 1), "second": nn.Linear(3, 1)})
    with pytest.raises(rollpack.InputError, match=r"output 0 or output 1 could hold.*output_names"):
        resolved_for(rollpack.Network(module), **PENDULUM)
    columns = first_columns(rollpack.Network(module), output_names=["output 1"], **PENDULUM)
    np.testing.assert_allclose(columns["infos/raw_actions"], outputs_along(module, columns)[1], atol=1e-5)
    with pytest.raises(rollpack.InputError, match="output_names has third"):
        resolved_for(rollpack.Network(module), output_names=["third"], **PENDULUM)


class LikeMlAgents(nn.Linear):
    """Gives a version number, a sampled action and a deterministic one."""

    def forward(self, observation, masks=None):
        numbers = super().forward(observation)
        if masks is None:
            return torch.tensor([3.0]), numbers + torch.randn_like(numbers), numbers
        chances = numbers.softmax(1) * masks
        return torch.tensor([3.0]), torch.multinomial(chances, 1), chances.argmax(1, keepdim=True)


@pytest.mark.parametrize(
    ("kind", "env_id", "sizes"), [("continuous", "Hopper-v4", (11, 3)), ("discrete", "CartPole-v1", (4, 2))]
)
def test_the_recipe_names_the_output_that_is_not_sampled(exported, kind, env_id, sizes):
    module = LikeMlAgents(*sizes)
    inputs = {"obs_0": torch.zeros(1, sizes[0])} | ({"action_masks": torch.ones(1, 2)} if kind == "discrete" else {})
    names = ["version_number", f"{kind}_actions", f"deterministic_{kind}_actions"]
    path = exported(module, *inputs.values(), input_names=list(inputs), output_names=names)
    task = {"env__id": env_id, "env__max_episode_steps": 8}
    with pytest.raises(rollpack.InputError, match=f"output_names.*{names[2]}"):
        resolved_for(path, **task)
    with pytest.raises(rollpack.InputError, match="random numbers of its own"):
        resolved_for(path, output_names=[names[1]], **task)
    assert resolved_for(path, output_names=[names[2]], **task).recipe.sources["default"].tile > 1
    columns = first_columns(path, output_names=[names[2]], **task)
    numbers = outputs_along(module, columns)[2]
    expected = numbers.argmax(1) if kind == "discrete" else numbers.clamp(-1, 1)
    np.testing.assert_allclose(columns["actions"], expected, atol=1e-5)


class Counting(nn.Linear):
    def forward(self, observation, state):
        return super().forward(observation), state + 1


def test_a_state_of_one_number_without_an_axis_of_its_own(exported):
    names = {"input_names": ["obs", "state_ins"], "output_names": ["output", "state_outs"]}
    axes = {name: {0: "batch"} for pair in names.values() for name in pair}
    path = exported(Counting(4, 2), torch.zeros(1, 4), torch.zeros(1), dynamic_axes=axes, **names)
    states = first_columns(path, record__rnn_state=True, **CARTPOLE)["infos/rnn_state"]
    assert states.tolist() == [[step] for step in range(8)]
