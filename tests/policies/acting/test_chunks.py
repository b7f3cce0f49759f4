"""The recipe key `chunk`, against plain loops."""

import math

import gymnasium
import numpy as np
import pytest
import torch
import toy_envs  # noqa: F401 - registers them
from helpers import first_columns, first_episodes, resolved_for
from torch import nn

import rollpack
from rollpack import Network
from rollpack.collectors.seeds import Seeds
from rollpack.policies.acting.tiles import TiledNetwork
from rollpack.run import gpus

pytestmark = pytest.mark.filterwarnings("ignore")

CARTPOLE = {"env__id": "CartPole-v1"}
PENDULUM = {"env__id": "Pendulum-v1", "env__max_episode_steps": 11}
HOPPER = {"env__id": "Hopper-v4", "env__max_episode_steps": 11}
HORIZON, CHUNK = 5, 3
RAMP = np.linspace(-1, 1, HORIZON, dtype=np.float32)[:, None]


def three_numbers(seen):
    """Three numbers for each of `HORIZON` steps."""
    return np.sin(50 * seen[:, None, 2:5].astype(np.float32) + RAMP) / 2


def logits(seen):
    return 20 * seen[:, None, 2:] * (2 + RAMP) + RAMP * [1, -1]


def by_step(function, columns, chunk=CHUNK):
    """What the function gives for each step, if it sees every `chunk`-th observation."""
    seen = columns["observations"][:-1]
    given = np.asarray(function(seen[::chunk]))[:, :chunk]
    return given.reshape(-1, *given.shape[2:])[: len(seen)]


def plain_loop(env_id, policy, episode_id, chunk):
    """The observations and actions of one episode. `policy` is called as a plain function is."""
    start = Seeds(0, "default").start_of(episode_id)
    env, rng = gymnasium.make(env_id), np.random.default_rng(start.noise_seed)
    observations, actions, state = [env.reset(seed=start.env_seed)[0]], [], None
    while True:
        planned, state = policy(observations[-1], state, rng)
        for action in planned[:chunk]:
            observation, _, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            actions.append(action)
            if terminated or truncated:
                return np.array(observations), np.array(actions)


def remembering(seen, state):
    return (logits(seen) + state[:, None]).argmax(2), 0.5 * state + seen[:, :2].astype(np.float32)


def remembering_one_row(observation, state, _rng):
    actions, state = remembering(observation[None], np.zeros((1, 2), np.float32) if state is None else state)
    return actions[0], state


def noisy(observation, calls, rng):
    calls = (calls or 0) + 1
    return (logits(observation[None])[0] + rng.normal(0, calls, (HORIZON, 2))).argmax(1), calls


@pytest.mark.parametrize(
    ("policy", "in_the_loop"), [(Network(remembering, state_size=2), remembering_one_row), (noisy, noisy)]
)
@pytest.mark.parametrize("lanes", [1, 3])
def test_the_episodes_are_those_of_a_plain_loop(policy, in_the_loop, lanes):
    episodes = first_episodes(resolved_for(policy, chunk=CHUNK, **CARTPOLE), 14, lanes)
    assert len({episode.length % CHUNK for episode in episodes}) == CHUNK, "episodes end anywhere in a chunk"
    for episode in episodes:
        observations, actions = plain_loop("CartPole-v1", in_the_loop, episode.id, CHUNK)
        np.testing.assert_array_equal(episode.arrays["observations"], observations)
        np.testing.assert_array_equal(episode.arrays["actions"], actions)


@pytest.mark.slow
def test_the_digest_is_the_same_for_any_workers_and_lanes(tmp_path):
    def digest_with(workers, lanes):
        settings = {"chunk": CHUNK, "epsilon": 0.2, "run.lanes": lanes}
        network, folder = Network(remembering, state_size=2), tmp_path / str(workers)
        return rollpack.collect(
            network, folder, env="CartPole-v1", steps=600, workers=workers, settings=settings
        ).digest

    assert digest_with(workers=2, lanes=3) == digest_with(workers=1, lanes=1)


@pytest.mark.parametrize("chunk", [1, CHUNK, HORIZON])
def test_actions(chunk):
    columns = first_columns(Network(three_numbers), chunk=chunk, **HOPPER)
    np.testing.assert_allclose(columns["actions"], by_step(three_numbers, columns, chunk), atol=1e-6)
    assert np.isnan(columns["log_probs"]).all()


@pytest.mark.parametrize("shape", [(-1, HORIZON), (-1, HORIZON, 1)])
def test_unit_actions_of_one_number(shape):
    def function(seen):
        return np.sin(seen[:, None, :1] + RAMP).reshape(shape)

    columns = first_columns(Network(function, "unit_actions"), chunk=CHUNK, **PENDULUM)
    np.testing.assert_allclose(columns["actions"].ravel(), 2 * by_step(function, columns).ravel(), atol=1e-6)


@pytest.mark.parametrize("policy", [Network(three_numbers), lambda seen, *_: (three_numbers(seen[None])[0], None, 0.0)])
def test_each_step_has_its_own_noise(policy):
    columns = first_columns(policy, chunk=CHUNK, noise=0.3, **HOPPER)
    means, actions = by_step(three_numbers, columns), columns["infos/raw_actions"]
    assert len(np.unique((actions - means).round(5))) == actions.size
    log_probs = torch.distributions.Normal(torch.tensor(means), 0.3).log_prob(torch.tensor(actions)).sum(1)
    np.testing.assert_allclose(columns["log_probs"], log_probs, atol=1e-3)


STEP_DEVIATIONS = RAMP / 2 - np.array([1, 1.5, 2], np.float32)


@pytest.mark.parametrize("kind", ["gaussian", "squashed_gaussian"])
@pytest.mark.parametrize(
    "log_deviations",
    [
        lambda seen: three_numbers(-seen) - 1,
        lambda seen: three_numbers(-seen)[:, 0] - 1,
        lambda seen: three_numbers(-seen)[:, :1] - 1,
        lambda _: STEP_DEVIATIONS,
        lambda _: STEP_DEVIATIONS[None],
        lambda _: STEP_DEVIATIONS[0],
    ],
    ids=["each row and step", "each row", "each row, with an axis", "each step", "each step, with an axis", "shared"],
)
def test_gaussians(kind, log_deviations):
    def together(seen):
        each_row = [np.broadcast_to(log_deviations(row[None]), (1, HORIZON, 3)) for row in seen]
        return np.concatenate([three_numbers(seen), np.concatenate(each_row)], axis=2)

    options = {"chunk": CHUNK, "record__distribution": True, **HOPPER}
    columns = first_columns(Network(lambda seen: (three_numbers(seen), log_deviations(seen)), kind), **options)
    parameters = by_step(together, columns)
    np.testing.assert_allclose(columns["infos/distribution"], parameters, atol=1e-6)
    means, logs = torch.tensor(parameters).double().chunk(2, dim=1)
    expected = torch.distributions.Normal(means, logs.exp())
    if kind == "squashed_gaussian":
        expected = torch.distributions.TransformedDistribution(expected, torch.distributions.TanhTransform())
    log_probs = expected.log_prob(torch.tensor(columns["infos/raw_actions"]).double()).sum(1)
    np.testing.assert_allclose(columns["log_probs"], log_probs, atol=1e-3)
    np.testing.assert_array_equal(first_columns(Network(together, kind), **options)["actions"], columns["actions"])


def chances(seen):
    return torch.tensor(logits(seen)).softmax(2).numpy()


@pytest.mark.parametrize("function", [logits, chances])
def test_logits_and_probabilities_with_epsilon(function):
    columns = first_columns(Network(function), chunk=CHUNK, epsilon=0.2, **CARTPOLE)
    expected = 0.8 * by_step(chances, columns) + 0.1
    np.testing.assert_allclose(np.exp(columns["log_probs"]), expected[range(len(expected)), columns["actions"]], 1e-4)


def test_an_action_of_several_parts():
    def planned(first_steps):
        steps = first_steps[:, None, None] + np.arange(HORIZON)[:, None]
        return {"keys": steps % [2, 3], "push": (np.sin(steps * [1, 2, 3, 4]) / 10).reshape(-1, HORIZON, 2, 2)}

    def plain(seen, *_):
        actions = planned(10 * np.array([seen["a/b"][0]]))
        return {"keys": (actions["keys"][0],), "push": actions["push"][0]}, None

    expected = planned(10 * np.arange(-5, 50, 2))  # This part of the observation counts steps from -5.
    for policy in (Network(lambda seen: planned(10 * seen["a/b"][0]), "actions"), plain):
        columns = first_columns(policy, chunk=2, env__id="Nested-v0")
        assert len(columns["rewards"]) > 2
        for path, name in {"actions/keys/0": "keys", "actions/push": "push"}.items():
            np.testing.assert_allclose(columns[path], np.concatenate(expected[name][:, :2])[: len(columns[path])])


def test_a_chunk_of_one_can_record_values_and_states():
    def function(seen, state):
        return logits(seen), seen[:, 0], state + 1

    extras = {"record__values": True, "record__rnn_state": True}
    columns = first_columns(Network(function, state_size=1), chunk=1, **extras, **CARTPOLE)
    np.testing.assert_array_equal(columns["infos/values"], columns["observations"][:-1, 0])
    assert columns["infos/rnn_state"].ravel().tolist() == list(range(len(columns["actions"])))


@pytest.mark.parametrize(
    ("log_prob", "expected"), [(-np.arange(HORIZON), [0, -1, -2, 0]), (0, [0] * 4), (-2.0, [np.nan] * 4)]
)
def test_the_log_probs_of_a_function(log_prob, expected):
    columns = first_columns(lambda *_: (RAMP, None, log_prob), chunk=CHUNK, **PENDULUM)
    np.testing.assert_array_equal(columns["log_probs"][:4], expected)


def test_a_function_may_draw_from_the_global_generator_of_torch():
    resolved = resolved_for(lambda *_: (torch.randn(HORIZON, 1).numpy(), None), chunk=CHUNK, **PENDULUM)
    episodes = first_episodes(resolved, 4, lanes=3)
    assert [each.digest for each in episodes] == [each.digest for each in first_episodes(resolved, 4, lanes=1)]
    assert len({each.arrays["actions"].tobytes() for each in episodes}) == 4


def test_one_call_serves_all_lanes_though_episodes_end_at_different_steps(monkeypatch):
    rows_of_calls, call = [], TiledNetwork.__call__

    def counted(network, inputs):
        rows_of_calls.append(len(inputs["observations"]))
        return call(network, inputs)

    monkeypatch.setattr(TiledNetwork, "__call__", counted)
    resolved = resolved_for(Network(lambda seen: np.zeros((len(seen), 8, 2))), chunk=8, **CARTPOLE)
    chunks = [math.ceil(episode.length / 8) for episode in first_episodes(resolved, 200, lanes=16)]
    assert sum(rows_of_calls) == sum(chunks)
    # Only the calls for the last episodes, when there is none left to start, have fewer rows than there are lanes.
    assert set(rows_of_calls[: -max(chunks)]) == {16}


class WithQueries(nn.Module):
    """A small network that has a learned query for each step, as ACT has."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head = nn.Linear(11, 8), nn.Linear(8, 3)
        self.queries = nn.Parameter(torch.randn(HORIZON, 8))

    def forward(self, seen):
        return self.head((self.encoder(seen)[:, None] + self.queries).tanh()).tanh()

    def of_arrays(self, seen):
        return self(torch.tensor(seen, dtype=torch.float32)).detach()


def exported(folder, module, example):
    torch.onnx.export(module, (example,), folder / "agent.onnx", dynamo=False)
    return folder / "agent.onnx"


class ForFourRows(WithQueries):
    def forward(self, seen):
        return super().forward(seen) + torch.zeros(4, 1, 1)


class WithoutABatch(WithQueries):
    def forward(self, seen):
        return super().forward(seen[None])[0]


@pytest.mark.current
@pytest.mark.parametrize(
    ("policy_in", "portable"),
    [
        (lambda _: Network(WithQueries()), False),
        (lambda folder: exported(folder, WithQueries(), torch.zeros(1, 11)), False),
        (lambda folder: exported(folder, WithQueries(), torch.zeros(1, 11)), True),
        (lambda folder: exported(folder, ForFourRows(), torch.zeros(4, 11)), False),
        (lambda folder: exported(folder, WithoutABatch(), torch.zeros(11)), False),
    ],
    ids=["module", "onnx", "portable", "onnx of four rows", "onnx without a batch"],
)
def test_modules_and_onnx_models(tmp_path, policy_in, portable):
    resolved = resolved_for(policy_in(tmp_path), chunk=CHUNK, portable=portable, env__id="Hopper-v4")
    episodes = first_episodes(resolved, 8, lanes=5)
    assert [each.digest for each in episodes] == [each.digest for each in first_episodes(resolved, 8, lanes=1)]
    for episode in episodes:
        expected = by_step(WithQueries().of_arrays, episode.arrays)
        np.testing.assert_allclose(episode.arrays["actions"], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.current
def test_through_an_inference_process(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "listed_gpus", lambda _choice: ["cpu:0"])
    path = exported(tmp_path, WithQueries(), torch.zeros(1, 11))
    options = {"env": "Hopper-v4", "episodes": 9, "settings": {"chunk": CHUNK, "portable": True, "run.lanes": 3}}
    served = rollpack.collect(path, tmp_path / "served", device="cuda", workers=2, **options)
    assert served.digest == rollpack.collect(path, tmp_path / "here", workers=1, **options).digest


@pytest.mark.parametrize(
    ("policy", "overrides", "message"),
    [
        (Network(three_numbers), HOPPER, "If output 0 holds 5 actions at once, set chunk"),
        (Network(logits), CARTPOLE, "If output 0 holds 5 actions at once, set chunk"),
        (Network(lambda seen: logits(seen).argmax(2)), CARTPOLE, "holds 5 actions at once, set chunk"),
        (Network(lambda seen: logits(seen).argmax(2)[:, :2]), CARTPOLE, "holds 2 actions at once, set chunk"),
        (Network(three_numbers), {"chunk": 6, **HOPPER}, "gives only 5 at once. Set chunk to 5 or less"),
        (Network(lambda seen: seen[:, :3]), {"chunk": 3, **HOPPER}, "one action at a time.*Remove that key"),
        (Network(lambda seen: seen[:, :2]), {"chunk": 2, **CARTPOLE}, "one action at a time.*Remove that key"),
        (Network(lambda seen: seen[:, :9]), {"chunk": 3, **HOPPER}, r"the shape \(batch, steps, \.\.\.\)"),
        ("demo:hopper", {"chunk": 1}, "one action at a time.*Remove that key"),
        ("random", {"chunk": 2, **CARTPOLE}, "one action at a time.*Remove that key"),
        pytest.param(
            "expert", {"chunk": 2, "env__id": "BabyAI-GoToObj-v0"}, "one action at a time", marks=pytest.mark.current
        ),
        (
            Network(lambda seen: (logits(seen), seen[:, 0])),
            {"chunk": 2, "record__values": True, **CARTPOLE},
            "skips observations, so record.values must be off",
        ),
        (
            Network(remembering, state_size=2),
            {"chunk": 2, "record__rnn_state": True, **CARTPOLE},
            "skips observations, so record.rnn_state must be off",
        ),
        (
            Network(lambda seen: three_numbers(seen) + torch.randn(len(seen), HORIZON, 3).numpy()),
            {"chunk": 2, **HOPPER},
            r"random numbers of its own.*policy\(observation, state, rng\)",
        ),
    ],
)
def test_mistakes_are_refused(policy, overrides, message):
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for(policy, **overrides)


@pytest.mark.parametrize(
    ("result", "chunk", "message"),
    [
        ((RAMP, None), None, "If these are several actions, set chunk"),
        ((RAMP, None), 6, "Set chunk to 5 or less"),
        ((RAMP[0], None), 2, "one action at a time.*Remove that key"),
        ((RAMP.T, None), 2, r"shape \(1, 5\), not a first axis of steps"),
        ((RAMP, None, [0, 0]), 2, "one number for each of its 5 actions"),
        ((RAMP + np.inf, None), 2, "NaN or infinity"),
    ],
)
def test_the_mistakes_of_a_function_are_named(result, chunk, message):
    with pytest.raises(rollpack.CollectionError, match=message):
        first_columns(lambda *_: result, chunk=chunk, **PENDULUM)
