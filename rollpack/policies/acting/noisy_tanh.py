"""The density of a Gaussian that has gone through tanh, and then had Gaussian noise added. It has no closed form."""

import math

import numpy as np

from rollpack.policies.acting.maths import Maths

# The integral is cut into pieces at these multiples of each deviation, so that it follows whichever factor is narrower.
_CUTS = np.array([-8, -5, -3, -1.5, 0, 1.5, 3, 5, 8])
# It is also cut where tanh bends.
_BENDS = np.array([-6, -4, -2.5, -1.5, -0.7, 0, 0.7, 1.5, 2.5, 4, 6])
# These are `np.polynomial.legendre.leggauss(4)`, written out because it calls LAPACK, which may round otherwise.
_NODES = np.array([-0.8611363115940526, -0.33998104358485626, 0.33998104358485626, 0.8611363115940526])
_WEIGHTS = np.array([0.34785484513745357, 0.6521451548625464, 0.6521451548625464, 0.34785484513745357])
_ALMOST_ONE = 1 - 1e-15


def log_density(
    values: np.ndarray, means: np.ndarray, deviations: np.ndarray, noise: np.ndarray, maths: Maths
) -> np.ndarray:
    """Of `tanh(means + deviations * z) + noise * w` at `values`, for standard normal z and w, entry by entry.

    It integrates over the number that went into the tanh, by Gauss-Legendre quadrature.
    """
    values, means, deviations, noise = (
        array[..., None] for array in np.broadcast_arrays(values, means, deviations, noise)
    )
    around_the_mean = means + deviations * _CUTS
    around_the_value = maths.arctanh((values + noise * _CUTS).clip(-_ALMOST_ONE, _ALMOST_ONE))
    bends = np.broadcast_to(_BENDS, (*values.shape[:-1], len(_BENDS)))
    cuts = np.sort(np.concatenate([around_the_mean, around_the_value, bends], axis=-1), axis=-1)

    half_widths = np.repeat(np.diff(cuts) / 2, len(_NODES), axis=-1)
    pieces = cuts.shape[-1] - 1
    points = np.repeat(cuts[..., :-1], len(_NODES), axis=-1) + half_widths * np.tile(1 + _NODES, pieces)
    exponents = -0.5 * (((points - means) / deviations) ** 2 + ((values - maths.tanh(points)) / noise) ** 2)
    exponents[half_widths == 0] = -np.inf
    # Taking out the largest exponent keeps a value far in the tail from having a density of zero.
    largest = exponents.max(axis=-1, keepdims=True)
    total = maths.row_sums(half_widths * np.tile(_WEIGHTS, pieces) * maths.exp(exponents - largest))[..., None]
    return (largest + maths.log(total / (2 * math.pi * deviations * noise)))[..., 0]
