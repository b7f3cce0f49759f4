"""The density of a Gaussian that has gone through tanh, and then had Gaussian noise added. It has no closed form."""

import math

import numpy as np

# The integral is cut into pieces at these multiples of each deviation, so that it follows whichever factor is narrower.
_CUTS = np.array([-8, -5, -3, -1.5, 0, 1.5, 3, 5, 8])
# It is also cut where tanh bends.
_BENDS = np.array([-6, -4, -2.5, -1.5, -0.7, 0, 0.7, 1.5, 2.5, 4, 6])
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(4)
_ALMOST_ONE = 1 - 1e-15


def log_density(values: np.ndarray, means: np.ndarray, deviations: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Of `tanh(means + deviations * z) + noise * w` at `values`, for standard normal z and w, entry by entry.

    It integrates over the number that went into the tanh, by Gauss-Legendre quadrature.
    """
    values, means, deviations, noise = (
        array[..., None] for array in np.broadcast_arrays(values, means, deviations, noise)
    )
    around_the_mean = means + deviations * _CUTS
    around_the_value = np.arctanh((values + noise * _CUTS).clip(-_ALMOST_ONE, _ALMOST_ONE))
    bends = np.broadcast_to(_BENDS, (*values.shape[:-1], len(_BENDS)))
    cuts = np.sort(np.concatenate([around_the_mean, around_the_value, bends], axis=-1), axis=-1)

    half_widths = np.repeat(np.diff(cuts) / 2, len(_NODES), axis=-1)
    pieces = cuts.shape[-1] - 1
    points = np.repeat(cuts[..., :-1], len(_NODES), axis=-1) + half_widths * np.tile(1 + _NODES, pieces)
    exponents = -0.5 * (((points - means) / deviations) ** 2 + ((values - np.tanh(points)) / noise) ** 2)
    exponents[half_widths == 0] = -np.inf
    # Taking out the largest exponent keeps a value far in the tail from having a density of zero.
    largest = exponents.max(axis=-1, keepdims=True)
    total = (half_widths * np.tile(_WEIGHTS, pieces) * np.exp(exponents - largest)).sum(axis=-1, keepdims=True)
    return (largest + np.log(total / (2 * math.pi * deviations * noise)))[..., 0]
