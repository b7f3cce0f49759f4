"""A fingerprint of the C library's maths, which MuJoCo and most other simulators call.

glibc has several variants of each function, and picks one by the processor. They round otherwise for about one argument
in two thousand, which a simulation soon magnifies.
"""

import functools
import hashlib
import math
import platform

import numpy as np

# With this many arguments for each function, glibc's variants with and without FMA differ in about thirty results.
_ARGUMENT_COUNT = 2**13
_GOLDEN_RATIO = 0.6180339887498949


@functools.cache
def fingerprint() -> str:
    """It begins with the architecture, since a simulator's build for another one may also round otherwise."""
    fractions = np.arange(1, _ARGUMENT_COUNT + 1) * _GOLDEN_RATIO % 1
    small, large = fractions.tolist(), (8 * fractions - 4).tolist()
    # Python's functions call the C library. Most of NumPy's do not, but the MuJoCo tasks use its sine and cosine.
    results = [
        *(list(map(function, large)) for function in (math.sin, math.cos, math.tan, math.exp, math.expm1, math.cbrt)),
        *(list(map(function, small)) for function in (math.asin, math.acos, math.log, math.log1p)),
        *(list(map(function, small, large)) for function in (math.atan2, math.pow)),
        np.sin(large),
        np.cos(large),
    ]
    return f"{platform.machine()} {hashlib.sha256(np.array(results, '<f8').tobytes()).hexdigest()[:8]}"
