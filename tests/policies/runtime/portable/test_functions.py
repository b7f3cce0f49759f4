import math

import numpy as np
import pytest
import torch
from helpers import TORCH_DEVICES

from rollpack.policies.runtime.portable import functions

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MAGNITUDES = np.concatenate([np.geomspace(1e-300, 700, 5000), np.linspace(0, 40, 5000)])
SIGNED = np.concatenate([MAGNITUDES, -MAGNITUDES])
SPECIAL = np.array([0, -0.0, 1, -1, -2, 5e-324, 1e300, -1e300, np.inf, -np.inf, np.nan])
# Each has a function to compare with, and arguments.
CASES = {
    "exp": (np.exp, SIGNED),
    "log": (np.log, np.concatenate([MAGNITUDES, 1 / MAGNITUDES[MAGNITUDES > 0], 1 + SIGNED * 1e-3])),
    "log1p": (np.log1p, SIGNED),
    "tanh": (np.tanh, SIGNED),
    "arctanh": (np.arctanh, np.tanh(SIGNED)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), SIGNED),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(x)), SIGNED),
    "erf": (np.vectorize(math.erf), SIGNED),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_accurate(name):
    reference, arguments = CASES[name]
    arguments = np.concatenate([arguments, SPECIAL])
    tolerance = {"atol": 1.5e-7} if name == "erf" else {"rtol": 1e-13, "atol": 1e-320}
    np.testing.assert_allclose(getattr(functions, name)(arguments), reference(arguments), **tolerance)


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_torch_gives_the_same_bits(name, device):
    function, arguments = getattr(functions, name), np.concatenate([CASES[name][1], SPECIAL])
    np.testing.assert_array_equal(function(torch.tensor(arguments, device=device)).cpu(), function(arguments))


def test_logaddexp():
    first, second = np.meshgrid(*[np.concatenate([SIGNED[::97], SPECIAL])] * 2)
    np.testing.assert_allclose(functions.logaddexp(first, second), np.logaddexp(first, second), 1e-13, 1e-15)


@pytest.mark.parametrize("size", range(1, 14))
def test_total_takes_every_entry_once_and_leaves_its_argument_alone(size):
    powers = np.tile(2.0 ** np.arange(size)[:, None], (2, 1, 3))
    assert functions.total(powers, 1).tolist() == [[[2**size - 1] * 3]] * 2
    assert powers[0, 0, 0] == 1
