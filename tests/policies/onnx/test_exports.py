"""ONNX models as exporters write them, against the modules that they came from."""

from dataclasses import replace

import lab_envs  # noqa: F401 - registers them
import numpy as np
import pytest
import torch
from helpers import first_columns, first_episodes, resolved_for
from torch import nn

import rollpack
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.base import Exploration
from rollpack.policies.onnx.binding import BoundModel, agree
from rollpack.policies.onnx.model_file import graph_of
from rollpack.policies.runtime.on_onnxruntime import model_runner
from rollpack.policies.runtime.on_torch import TorchInterpreter
from rollpack.recipes.plan import actor_request

pytestmark = [pytest.mark.current, pytest.mark.filterwarnings("ignore")]
BOTH_EXPORTERS = pytest.mark.parametrize(
    "dynamo", [pytest.param(False, id="torchscript"), pytest.param(True, id="dynamo", marks=pytest.mark.slow)]
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def export(module, arguments, folder, dynamo, **options):
    torch.onnx.export(module.eval(), arguments, folder / "agent.onnx", dynamo=dynamo, verbose=False, **options)
    return folder / "agent.onnx"


def play(path, **overrides):
    """The first episode's columns and its source. On the way, it checks that the other runtimes run the model alike."""
    resolved = resolved_for(path, env__max_episode_steps=10, **overrides)
    plan = resolved.plans["default"]
    space, binding = plan.policies[0].policy._bound
    on_torch = BoundModel(binding, TorchInterpreter(graph_of(binding.content), "cpu"), "")
    inputs = random_inputs(space, on_torch.state_size, 5)
    assert agree(on_torch(inputs), BoundModel(binding, model_runner(binding.content), "")(inputs), 5, 1e-5)
    assert_portable_agrees(plan)
    # Three lanes take their steps together, so that a mix-up of rows would show.
    return first_episodes(resolved, 3, lanes=3)[1].arrays, plan.source


def assert_portable_agrees(plan):
    request = replace(actor_request(plan.source, plan.recipe.record, plan.collector), lanes=3)
    observations = random_inputs(request.observation_space, 0, 3)
    decisions = []
    for portable in (False, True):
        # The two draw other normal numbers, so they are compared without sampling.
        actor = plan.policies[0].policy.actor(
            replace(request, portable=portable, exploration=Exploration(deterministic=True))
        )
        for lane in range(3):
            actor.begin(lane, lane, lane)
        decisions.append([actor.act(np.arange(3), observations) for _ in range(2)][-1])
    for path, expected in decisions[0].items():
        np.testing.assert_allclose(decisions[1][path], expected, atol=1e-5)


class ActorCritic(nn.Module):
    def __init__(self, inputs, actions):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(inputs, 16), nn.LayerNorm(16), nn.ELU())
        self.mean, self.value = nn.Linear(16, actions), nn.Linear(16, 1)
        self.log_std = nn.Parameter(torch.linspace(-1, 0, actions)[None])

    def forward(self, observation):
        hidden = self.body(observation.view(1, -1))  # A batch of one is written into the graph here.
        mean = self.mean(hidden)
        return mean, self.log_std.expand_as(mean), self.value(hidden)


@BOTH_EXPORTERS
def test_a_gaussian_with_a_value_and_a_fixed_batch_of_one(tmp_path, dynamo):
    module = ActorCritic(11, 3)
    path = export(module, (torch.zeros(1, 11),), tmp_path, dynamo)
    with pytest.raises(rollpack.InputError, match="set outputs to gaussian"):
        resolved_for(path, env__id="Hopper-v4")
    columns, source = play(path, env__id="Hopper-v4", outputs="gaussian", temperature=0.5, record__values=True)
    assert source.tile == 128
    for step, action in enumerate(columns["infos/raw_actions"]):
        mean, log_std, value = module(torch.tensor(columns["observations"][step]))
        expected = torch.distributions.Normal(mean, 0.5 * log_std.exp()).log_prob(torch.tensor(action)).sum()
        assert columns["log_probs"][step] == pytest.approx(expected.item(), abs=1e-4)
        assert columns["infos/values"][step] == pytest.approx(value.item(), abs=1e-5)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.core, self.head = kind(4, 6, num_layers=2), nn.Linear(6, 2)

    def forward(self, observation, *state):
        sequence, state = self.core(observation[None], state if len(state) > 1 else state[0])
        return self.head(sequence[0]), *(state if isinstance(state, tuple) else [state])


@BOTH_EXPORTERS
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_state(tmp_path, dynamo, kind):
    module = Recurrent(kind)
    state = [torch.zeros(2, 1, 6) for _ in range(1 + (kind is nn.LSTM))]
    path = export(module, (torch.zeros(1, 4), *state), tmp_path, dynamo)
    columns, _ = play(path, env__id="CartPole-v1", record__distribution=True, record__rnn_state=True)
    for step, logits in enumerate(columns["infos/distribution"]):
        np.testing.assert_allclose(columns["infos/rnn_state"][step], torch.cat(state).detach().ravel(), atol=1e-5)
        expected, *state = module(torch.tensor(columns["observations"][step : step + 1]), *state)
        np.testing.assert_allclose(logits, expected[0].detach(), atol=1e-5)


class GoalSeeker(nn.Linear):
    def forward(self, obs):
        return super().forward(torch.cat([obs["observation"], obs["desired_goal"] - 2 * obs["achieved_goal"]], 1))


@BOTH_EXPORTERS
def test_dict_observations_go_by_name_and_are_never_guessed(tmp_path, dynamo):
    module = GoalSeeker(7, 3)
    example = {"observation": torch.zeros(1, 5), "desired_goal": torch.zeros(1, 2), "achieved_goal": torch.ones(1, 2)}
    arguments = (example, {})  # A dict at the end would be taken for keyword arguments.
    if not dynamo:
        with pytest.raises(rollpack.InputError, match="achieved_goal or observations/desired_goal"):
            resolved_for(export(module, arguments, tmp_path, dynamo), env__id="Goals-v0")
    path = export(module, arguments, tmp_path, dynamo, input_names=None if dynamo else list(example))
    columns, source = play(path, env__id="Goals-v0")
    expected = module({key: torch.tensor(columns[f"observations/{key}"][:-1]) for key in example})
    np.testing.assert_allclose(columns["infos/raw_actions"], expected.detach(), atol=1e-5)
    assert source.outputs == "actions" and np.isnan(columns["log_probs"]).all()


class Centred(nn.Linear):
    def forward(self, observation):
        return super().forward(observation - observation.mean()).argmax(-1)


@pytest.mark.parametrize("shape", [(1, 4), (4,)])
def test_a_model_that_would_mix_the_rows_of_a_batch_runs_on_one_at_a_time(tmp_path, shape):
    module = Centred(4, 2)
    module.bias.data = torch.tensor([100.0, 0.0])  # Its choice alone would not show the mixing.
    _, source = play(export(module, (torch.zeros(shape),), tmp_path, False), env__id="CartPole-v1")
    assert source.tile == 1


def test_a_batch_of_any_size_or_of_several_rows(tmp_path):
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    for rows, axes in [(1, {"x": [0]}), (6, None)]:
        path = export(module, (torch.zeros(rows, 4),), tmp_path, False, input_names=["x"], dynamic_axes=axes)
        columns, source = play(path, env__id="CartPole-v1", outputs="q_values", record__values=True)
        q_values = module(torch.tensor(columns["observations"][:-1])).detach()
        assert source.tile == 128 and columns["actions"].tolist() == q_values.argmax(1).tolist()
        np.testing.assert_allclose(columns["infos/values"], q_values.amax(1), atol=1e-5)


class WholePolicy(nn.Module):
    """Stable-Baselines3's guide to exporting wraps a policy in this way."""

    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


@pytest.mark.parametrize(
    ("name", "env_id", "dynamo"),
    [
        ("PPO", "Pendulum-v1", False),
        ("PPO", "CartPole-v1", False),
        ("PPO", "FrozenLake-v1", False),
        ("DQN", "CartPole-v1", False),
        ("SAC", "Hopper-v4", False),
        pytest.param("DQN", "CartPole-v1", True, marks=pytest.mark.slow),
        pytest.param("PPO", "CarRacing-v3", False, marks=pytest.mark.slow),
    ],
)
def test_the_export_that_stable_baselines3_documents(tmp_path, name, env_id, dynamo):
    import stable_baselines3

    options = {"n_steps": 64} if name == "PPO" else {"buffer_size": 10}
    is_image = env_id.startswith("CarRacing")
    model = getattr(stable_baselines3, name)("CnnPolicy" if is_image else "MlpPolicy", env_id, **options)
    example = torch.zeros(1, *model.observation_space.shape)
    path = export(WholePolicy(model.policy), (example,), tmp_path, dynamo)
    resolved = resolved_for(path, env__id=env_id, env__max_episode_steps=8, record__values=name == "PPO")
    [episode] = first_episodes(resolved, 1, lanes=1)
    blocks = episode.blocks("observations", resolved.header.layout.columns["observations"], "gzip")
    seen = np.concatenate(list(blocks))[:-1]
    np.testing.assert_allclose(episode.arrays["actions"], model.predict(seen, deterministic=True)[0], atol=1e-5)
    assert resolved.recipe.sources["default"].tile > 1
    if name == "PPO":
        values = model.policy.predict_values(model.policy.obs_to_tensor(seen)[0]).detach()
        np.testing.assert_allclose(episode.arrays["infos/values"], values[:, 0], atol=1e-5)
    _, binding = resolved.plans["default"].policies[0].policy._bound
    inputs = random_inputs(resolved.header.layout.observation_space, 0, 3)
    runners = TorchInterpreter(graph_of(binding.content), "cpu"), model_runner(binding.content)
    assert agree(*(BoundModel(binding, run, "")(inputs) for run in runners), 3, 1e-4)
    assert_portable_agrees(resolved.plans["default"])


def test_a_model_that_samples_is_refused(tmp_path):
    class Sampling(nn.Linear):
        def forward(self, observation):
            mean = super().forward(observation)
            return mean + torch.randn_like(mean)

    with pytest.raises(rollpack.InputError, match="random numbers of its own"):
        resolved_for(export(Sampling(3, 1), (torch.zeros(1, 3),), tmp_path, False), env__id="Pendulum-v1")


def test_portable_arithmetic_refuses_an_operator_that_it_lacks(tmp_path):
    class Periodic(nn.Linear):
        def forward(self, observation):
            return super().forward(observation).sin()

    with pytest.raises(rollpack.InputError, match="cannot run the operator Sin with portable arithmetic"):
        resolved_for(
            export(Periodic(3, 1), (torch.zeros(1, 3),), tmp_path, False), env__id="Pendulum-v1", portable=True
        )


def test_portable_arithmetic_refuses_float16(tmp_path):
    path = export(nn.Linear(3, 1).half(), (torch.zeros(1, 3).half(),), tmp_path, False)
    with pytest.raises(rollpack.InputError, match="does not cover a model with float16"):
        resolved_for(path, env__id="Pendulum-v1", portable=True)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tmp_path):
    path = export(Recurrent(nn.GRU), (torch.zeros(1, 4), torch.zeros(2, 1, 6)), tmp_path, False)
    overrides = {"env__id": "CartPole-v1", "record__distribution": True}
    plan = resolved_for(path, **overrides).plans["default"]
    actor = plan.policies[0].policy.actor(
        replace(actor_request(plan.source, plan.recipe.record, plan.collector), device="cuda")
    )
    columns = first_columns(path, **overrides)
    actor.begin(0, 0, 0)
    for observation, logits in zip(columns["observations"], columns["infos/distribution"], strict=False):
        decision = actor.act(np.array([0]), {"observations": observation[None]})
        np.testing.assert_allclose(decision["infos/distribution"][0], logits, atol=1e-4)
