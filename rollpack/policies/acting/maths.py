"""The functions that choosing an action needs, in two versions: the libraries' own, and portable ones.

Code in this folder uses no other function whose last bits can depend on the processor.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollpack.policies.runtime.operators import without_minus_zero
from rollpack.policies.runtime.portable import functions

# It is written out because the C library's logarithm may round otherwise on another machine.
LOG_SQRT_2PI = 0.9189385332046727


class Maths(NamedTuple):
    """One version of each function that choosing an action needs."""

    exp: Callable[..., np.ndarray]
    log: Callable[..., np.ndarray]
    log1p: Callable[..., np.ndarray]
    tanh: Callable[..., np.ndarray]
    arctanh: Callable[..., np.ndarray]
    hypot: Callable[..., np.ndarray]
    logaddexp: Callable[..., np.ndarray]
    row_sums: Callable[[np.ndarray], np.ndarray]  # It sums over the last axis.
    # These two take a single number. Python's functions for that can round otherwise than NumPy's.
    log_of_number: Callable[[float], float]
    log1p_of_number: Callable[[float], float]
    standard_normal: Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
    as_stored: Callable[[np.ndarray], np.ndarray]  # Log-probabilities go through this last.


NATIVE = Maths(
    exp=np.exp,
    log=np.log,
    log1p=np.log1p,
    tanh=np.tanh,
    arctanh=np.arctanh,
    hypot=np.hypot,
    logaddexp=np.logaddexp,
    row_sums=functools.partial(np.add.reduce, axis=-1),
    log_of_number=math.log,
    log1p_of_number=math.log1p,
    standard_normal=lambda generator, shape: generator.standard_normal(shape),
    as_stored=lambda values: values,
)


def _on_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def quietly(*arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*[np.asarray(argument, np.float64) for argument in arguments])

    return quietly


def _polar_normals(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draws normal numbers by Marsaglia's polar method. NumPy's own call the C library's exp and log."""
    count = math.prod(shape)
    normals = np.zeros(0)
    while len(normals) < count:
        # Four points in five lie inside the circle, and each gives two numbers. So one round is nearly always enough.
        points = 2 * generator.random((2, count * 3 // 4 + 4)) - 1
        squares = points[0] * points[0] + points[1] * points[1]
        is_inside = (squares > 0) & (squares < 1)
        points, squares = points[:, is_inside], squares[is_inside]
        normals = np.concatenate([normals, (points * np.sqrt(-2 * functions.log(squares) / squares)).ravel()])
    return normals[:count].reshape(shape)


def _with_one_nan_and_one_zero(values: np.ndarray) -> np.ndarray:
    """Gives every NaN the same bits, and every zero the same sign. IEEE 754 leaves a NaN's bits to the processor."""
    return np.where(np.isnan(values), np.nan, without_minus_zero(values))


PORTABLE = Maths(
    exp=_on_float64(functions.exp),
    log=_on_float64(functions.log),
    log1p=_on_float64(functions.log1p),
    tanh=_on_float64(functions.tanh),
    arctanh=_on_float64(functions.arctanh),
    hypot=lambda first, second: np.sqrt(first * first + second * second),
    logaddexp=_on_float64(functions.logaddexp),
    row_sums=lambda values: functions.total(values, -1)[..., 0],
    log_of_number=functools.cache(_on_float64(functions.log)),
    log1p_of_number=functools.cache(_on_float64(functions.log1p)),
    standard_normal=_polar_normals,
    as_stored=_with_one_nan_and_one_zero,
)


def maths_for(portable: bool) -> Maths:
    return PORTABLE if portable else NATIVE
