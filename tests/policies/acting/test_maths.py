"""Portable maths describes the same distributions as the libraries' own, which test_distributions.py checks."""

import math

import numpy as np
import pytest
from gymnasium import spaces as gym

from rollpack.dataset.schema.gym_spaces import from_gymnasium
from rollpack.policies.acting.distributions import ActionChooser
from rollpack.policies.acting.maths import NATIVE, PORTABLE
from rollpack.policies.base import Exploration

BOUNDED = gym.Tuple([gym.Box(-1, 3, (11,)), gym.MultiDiscrete([2, 18])])
UNBOUNDED = gym.Box(np.float32([1, -np.inf, -np.inf]), np.float32([np.inf, 0, np.inf]))
NAN_BITS = 0x7FF8 << 48


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("space", "squashed"), [(BOUNDED, False), (BOUNDED, True), (UNBOUNDED, False)])
@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
@pytest.mark.parametrize("noise", [0, 0.2])
@pytest.mark.parametrize("choices", [{}, {"temperature": 0.3}, {"deterministic": True}], ids=str)
def test_it_chooses_the_same_actions(space, squashed, epsilon, noise, choices):
    exploration, random = Exploration(epsilon=epsilon, noise=noise, **choices), np.random.default_rng(0)
    native, portable = (
        ActionChooser(from_gymnasium(space), exploration, squashed, each) for each in (NATIVE, PORTABLE)
    )
    parameters = 2 * random.standard_normal((50, native.parameter_count), np.float32)
    numbers = random.standard_normal((50, native.normal_count)), random.random((50, native.uniform_count))
    expected, found = native.choose(parameters, *numbers), portable.choose(parameters, *numbers)
    for path in expected:
        np.testing.assert_allclose(found[path], expected[path], rtol=1e-6, atol=1e-6)
    assert (found["log_probs"][np.isnan(found["log_probs"])].view(np.uint64) == NAN_BITS).all()


def test_a_choice_that_is_ruled_out_is_never_taken():
    chooser = ActionChooser(from_gymnasium(gym.Discrete(3)), Exploration(epsilon=0.5), maths=PORTABLE)
    uniforms = np.array([[0, 0, 0], [0, 0.9, 0], [1 - 2**-53] * 3])
    chosen = chooser.choose(np.zeros((3, 3)), np.zeros((3, 1)), uniforms, np.array([[False, True, False]] * 3))
    assert chosen["actions"].tolist() == [1, 1, 1]
    np.testing.assert_allclose(chosen["log_probs"], 0, atol=1e-15)


@pytest.mark.parametrize("width", [1, 17])
def test_its_normal_numbers_are_standard_and_independent(width):
    generator = np.random.default_rng(0)
    blocks = np.stack([PORTABLE.standard_normal(generator, (64, width)).ravel() for _ in range(20_000 // width)])
    for bound in (-3.5, -2, -1, -0.3, 0, 0.5, 1.5, 3):
        share = 0.5 * math.erfc(-bound / math.sqrt(2))
        assert (blocks < bound).mean() == pytest.approx(share, abs=4 * math.sqrt(share * (1 - share) / blocks.size))
    for values in (blocks, blocks**2):
        assert abs(np.corrcoef(values.T) - np.eye(64 * width)).max() < 7 / math.sqrt(len(blocks))
