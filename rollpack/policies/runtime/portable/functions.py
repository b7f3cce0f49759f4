"""exp, log and their relatives, on float64 arrays of NumPy or torch.

A library's own versions differ in their last bits from one processor to the next. These use only operations that
IEEE 754 defines to the bit. Each is a call of its own, so that no compiler can fuse two of them.

Two things must be avoided, since torch turns them into a reciprocal and a product: dividing by a Python number, and
dividing one by an array. Callers silence NumPy's warnings about infinities and NaN.
"""

import math
from collections.abc import Sequence

from rollpack.policies.runtime.graph import Array
from rollpack.policies.runtime.operators import along, cast, library_of

LOG_2 = 0.6931471805599453
_SQRT_HALF = math.sqrt(0.5)
# A float64 has these bits below its exponent, and stores the exponent with this added.
_FRACTION_BITS, _EXPONENT_BIAS = 52, 1023
# Beyond this, tanh is 1 to the last bit.
_TANH_SATURATES = 20
# These are the even and the odd terms of the Padé approximant of degree 5 to exp.
_PADE_EVEN, _PADE_ODD = (30240, 3360, 30), (15120, 420, 1)
# This is the series of 2 * arctanh(s) / s, in powers of s squared.
_LOG_SERIES = [2 / odd for odd in range(1, 20, 2)]
# These are from formula 7.1.26 of Abramowitz and Stegun, whose error is at most 1.5e-7.
_ERF_SLOPE = 0.3275911
_ERF_SERIES = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def exp(x: Array) -> Array:
    """The exponential function, which is 0 below -708.8 and infinite above 709.5."""
    power_of_two, rest = _split_exp(x.clip(-_EXPONENT_BIAS * LOG_2, (_EXPONENT_BIAS + 1) * LOG_2))
    rest += 1
    rest *= power_of_two
    return rest


def _expm1(x: Array) -> Array:
    """exp(x) - 1, accurate near 0 too. x must lie between -700 and 700."""
    power_of_two, rest = _split_exp(x)
    rest *= power_of_two
    power_of_two -= 1
    rest += power_of_two
    return rest


def _split_exp(x: Array) -> tuple[Array, Array]:
    """A power of two and a small rest, such that exp(x) = power_of_two * (1 + rest)."""
    library = library_of(x)
    exponent = library.floor(x * (1 / LOG_2) + 0.5)
    remainder = x - exponent * LOG_2
    square = remainder * remainder
    even, odd = _polynomial(square, _PADE_EVEN), _polynomial(square, _PADE_ODD)
    odd *= remainder
    # The approximant is (even + odd) / (even - odd), so the rest is 2 * odd / (even - odd).
    even -= odd
    odd *= 2
    odd /= even
    bits = cast(exponent, "int64") + _EXPONENT_BIAS
    return (bits << _FRACTION_BITS).view(library.float64), odd


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Evaluates a polynomial. The constant comes first among the coefficients."""
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result += coefficient
        result *= x
    result += coefficients[0]
    return result


def log(x: Array) -> Array:
    library = library_of(x)
    fraction, exponent = library.frexp(x)
    # The series is shortest for a fraction near 1, so one that is far below is doubled.
    is_doubled = cast(fraction < _SQRT_HALF, "float64")
    fraction = fraction + fraction * is_doubled
    ratio = (fraction - 1) / (fraction + 1)
    result = ratio * _polynomial(ratio * ratio, _LOG_SERIES) + (cast(exponent, "float64") - is_doubled) * LOG_2
    where = library.where
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, x - math.inf, math.nan))


def log1p(x: Array) -> Array:
    rounded = 1 + x
    lost_in_rounding = (x - (rounded - 1)) / rounded
    return log(rounded) + library_of(x).where(abs(x) < 1, lost_in_rounding, 0)


def tanh(x: Array) -> Array:
    doubled = _expm1(2 * x.clip(-_TANH_SATURATES, _TANH_SATURATES))
    return doubled / (doubled + 2)


def arctanh(x: Array) -> Array:
    return 0.5 * (log1p(x) - log1p(-x))


def sigmoid(x: Array) -> Array:
    odds = exp(x.clip(None, 2 * _TANH_SATURATES))
    return odds / (odds + 1)


def elu(x: Array, alpha: float = 1.0) -> Array:
    return x.clip(0, None) + alpha * _expm1(x.clip(-2 * _TANH_SATURATES, 0))


def erf(x: Array) -> Array:
    """The error function, which is only as accurate as a float32."""
    library = library_of(x)
    shrunk = library.ones_like(x) / (1 + _ERF_SLOPE * abs(x))
    magnitude = 1 - shrunk * _polynomial(shrunk, _ERF_SERIES) * exp(-x * x)
    return library.where(x < 0, -magnitude, magnitude)


def logaddexp(first: Array, second: Array) -> Array:
    library = library_of(second)
    gap = library.where(first == second, 0, abs(first - second))  # The gap between equal infinities would be NaN.
    return library.maximum(first, second) + log1p(exp(-gap))


def total(x: Array, axis: int) -> Array:
    """The sum along an axis, which is left with a size of 1. It adds one half to the other, again and again."""
    while x.shape[axis] > 1:
        half = x.shape[axis] // 2
        halved = along(x, axis, slice(half)) + along(x, axis, slice(half, 2 * half))
        if x.shape[axis] % 2:
            along(halved, axis, slice(1))[...] += along(x, axis, slice(-1, None))
        x = halved
    return x
