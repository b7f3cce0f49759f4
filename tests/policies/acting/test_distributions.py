"""`log_probs` must describe the behaviour that was used, so frequencies are compared with them."""

import numpy as np
import pytest
from gymnasium import spaces as gym

from rollpack.dataset.schema.gym_spaces import from_gymnasium
from rollpack.policies.acting.distributions import ActionChooser
from rollpack.policies.acting.randomness import RandomActions
from rollpack.policies.base import Exploration

DRAWS = 200_000
LOGITS = np.array([0.0, 1.0, -1.0, 2.0])


def choose(space, parameters, **exploration):
    chooser, random = ActionChooser(from_gymnasium(space), Exploration(**exploration)), np.random.default_rng(0)
    noise = random.standard_normal((DRAWS, chooser.normal_count)), random.random((DRAWS, chooser.uniform_count))
    return chooser.choose(np.tile(np.float32(parameters), (DRAWS, 1)), *noise)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


@pytest.mark.parametrize(
    ("exploration", "expected"),
    [
        ({}, softmax(LOGITS)),
        ({"temperature": 2.0}, softmax(LOGITS / 2)),
        ({"deterministic": True}, np.array([0, 0, 0, 1.0])),
        ({"deterministic": True, "epsilon": 0.2}, np.array([0.05, 0.05, 0.05, 0.85])),
        ({"epsilon": 0.4, "temperature": 0.5}, 0.6 * softmax(2 * LOGITS) + 0.1),
        ({"epsilon": 1.0}, np.full(4, 0.25)),
    ],
)
def test_discrete(exploration, expected):
    chosen = choose(gym.Discrete(4, start=-1), LOGITS, **exploration)
    np.testing.assert_allclose(np.bincount(chosen["actions"] + 1, minlength=4) / DRAWS, expected, atol=0.005)
    np.testing.assert_allclose(np.exp(chosen["log_probs"]), expected[chosen["actions"] + 1])


@pytest.mark.parametrize(
    ("exploration", "deviation"),
    [
        ({}, 0.3),
        ({"temperature": 2.0}, 0.6),
        ({"noise": 0.4}, 0.5),
        ({"deterministic": True, "noise": 0.1}, 0.1),
        ({"epsilon": 0.3}, 0.3),
    ],
)
def test_continuous(exploration, deviation):
    chosen = choose(gym.Box(-1, 1, (1,)), [0.5, np.log(0.3)], **exploration)
    epsilon = exploration.get("epsilon", 0)

    def density(x):
        normal = np.exp(-0.5 * ((x - 0.5) / deviation) ** 2) / (deviation * np.sqrt(2 * np.pi))
        return (1 - epsilon) * normal + epsilon * 0.5 * (abs(x) <= 1)

    actions = chosen["actions"][:, 0].astype(float)
    np.testing.assert_allclose(np.exp(chosen["log_probs"]), density(actions), rtol=1e-5)
    counts, edges = np.histogram(actions, 80, (-2, 2))
    np.testing.assert_allclose(counts / DRAWS, density(edges[:-1] + 0.025) * 0.05, atol=0.004)


def test_the_mean_has_no_density():
    chosen = choose(gym.Box(-1, 1, (1,)), [0.5, 0], deterministic=True)
    assert (chosen["actions"] == 0.5).all() and np.isnan(chosen["log_probs"]).all()


def test_epsilon_replaces_a_whole_tuple():
    chosen = choose(gym.Tuple([gym.Discrete(2)] * 2), [9, 0, 9, 0], deterministic=True, epsilon=0.4)
    joint = 2 * chosen["actions/0"] + chosen["actions/1"]
    np.testing.assert_allclose(np.bincount(joint) / DRAWS, [0.7, 0.1, 0.1, 0.1], atol=0.005)
    np.testing.assert_allclose(np.exp(chosen["log_probs"]), np.where(joint, 0.1, 0.7))


def test_random_actions_fill_any_space():
    low, high = np.float32([-2, 1, -np.inf, -np.inf]), np.float32([4, np.inf, 0, np.inf])
    actions = RandomActions(from_gymnasium(gym.Tuple([gym.Box(low, high), gym.MultiDiscrete([2, 5])])))
    random = np.random.default_rng(0)
    drawn = actions.sample(random.standard_normal((DRAWS, 6)), random.random((DRAWS, 6)))
    box = drawn["actions/0"].astype(float)
    np.testing.assert_allclose(box.mean(axis=0), [1, 2, -1, 0], atol=0.02)
    np.testing.assert_allclose(np.bincount(drawn["actions/1"][:, 1]) / DRAWS, [0.2] * 5, atol=0.005)
    expected = -np.log(6 * 10) - (box[:, 1] - 1) + box[:, 2] - 0.5 * box[:, 3] ** 2 - 0.5 * np.log(2 * np.pi)
    np.testing.assert_allclose(actions.log_prob(drawn), expected, atol=1e-9)


def choose_squashed(mean, deviation, draws=DRAWS, **exploration):
    chooser = ActionChooser(from_gymnasium(gym.Box(-1, 3, (1,))), Exploration(**exploration), squashed=True)
    random = np.random.default_rng(0)
    normals, uniforms = (
        random.standard_normal((draws, chooser.normal_count)),
        random.random((draws, chooser.uniform_count)),
    )
    chosen = chooser.choose(np.tile([mean, np.log(deviation)], (draws, 1)), normals, uniforms)
    return chosen["actions"][:, 0].astype(float), chosen["log_probs"]


def test_noise_is_added_to_a_squashed_action_and_not_before_the_tanh():
    actions, log_probs = choose_squashed(4, 0.1, deterministic=True, noise=1.5)
    centre = 1 + 2 * np.tanh(4)
    np.testing.assert_allclose([actions.mean(), actions.std()], [centre, 1.5], atol=0.02)
    expected = -0.5 * ((actions - centre) / 1.5) ** 2 - np.log(1.5 * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(log_probs, expected, atol=1e-9)


@pytest.mark.parametrize("noise", [0.01, 0.3, 1.5])
@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (3, 0.01), (-1.5, 0.4), (0.5, 6)])
def test_the_density_of_a_sampled_squashed_action_with_noise(mean, deviation, noise):
    actions, log_probs = choose_squashed(mean, deviation, draws=4000, noise=noise)
    normals, spacing = np.linspace(-9, 9, 100_001, retstep=True)
    weights = np.exp(-0.5 * normals**2) * spacing / np.sqrt(2 * np.pi)
    squashed = 1 + 2 * np.tanh(mean + deviation * normals)
    densities = [weights @ np.exp(-0.5 * ((action - squashed) / noise) ** 2) for action in actions[:60]]
    np.testing.assert_allclose(log_probs[:60], np.log(densities) - np.log(noise * np.sqrt(2 * np.pi)), atol=1e-3)
    variance = weights @ (squashed - weights @ squashed) ** 2 + noise**2
    np.testing.assert_allclose(actions.var(), variance, rtol=0.1)
