"""Matrix products in which nothing is rounded, so that the order of summation cannot matter.

Each row of the left matrix, and each column of the right one, is first rounded to whole multiples of a power of two,
its "unit". Every term of a result, and every partial sum, is then a whole multiple of the product of two units. The
units are chosen so that this multiple never exceeds 2**53, up to which a float64 holds every whole number. So
whichever kernel a library picks, in whatever order it adds, and whether or not it fuses a product with a sum, it gets
the one exact result.
"""

from collections.abc import Callable, Iterable
from typing import Any

from rollpack.policies.runtime.graph import Array
from rollpack.policies.runtime.operators import cast, is_float, largest, library_of
from rollpack.policies.runtime.portable.functions import total

_EXACT_BITS = 53
_EXPONENT_MASK = 0x7FF << 52
# Rounding can add half a unit to each entry of a column. This leaves room for that in any column that fits in memory.
_HEADROOM = 1.125
# A balance of 0, for an input that no output uses, could not be divided by.
_SMALLEST_BALANCE = 2.0**-60


class RightMatrix:
    """The right side of a product, which is rounded once and can then be used many times."""

    def __init__(self, matrix: Array, balanced: bool) -> None:
        """Rounds the matrix.

        A `balanced` matrix is more accurate for inputs of uneven scale, but its columns affect each other.
        """
        matrix = cast(cast(matrix, "float32"), "float64")  # Within float32's range, no term can underflow.
        # Each entry of a row gets at most 2**row_bits units, and a column's entries together 2**(53 - row_bits). So no
        # sum of terms exceeds 2**53. Any split would be exact; this one makes both sides about equally accurate.
        self._row_bits = (_EXACT_BITS - matrix.shape[-2].bit_length()) // 2 + 1
        self._balance = None
        if balanced:
            # Each input is scaled up as much as its weights are scaled down. So a row is rounded relative to the
            # largest term that it can give, and a huge input with tiny weights does not drown the others.
            powers = _power_of_two_above(largest(abs(matrix), -1))
            balance = (powers / largest(powers, -2).clip(_SMALLEST_BALANCE, None)).clip(_SMALLEST_BALANCE, None)
            matrix = matrix / balance
            self._balance = cast(balance, "float32").swapaxes(-1, -2)
        self.rounded = _rounded(matrix, _HEADROOM * total(abs(matrix), -2), _EXACT_BITS - self._row_bits)

    def rounded_rows(self, rows: Array) -> Array:
        rows = cast(rows, "float32")
        if self._balance is not None:
            rows = rows * self._balance
        return _rounded(rows, cast(largest(abs(rows), -1), "float64"), self._row_bits)


def _power_of_two_above(x: Array) -> Array:
    """For a float64 above 0, the least power of two that is larger. It keeps 0 and infinity."""
    library = library_of(x)
    return 2 * (x.view(library.int64) & _EXPONENT_MASK).view(library.float64)


def _rounded(values: Array, bounds: Array, bits: int) -> Array:
    """Rounds to float64 multiples of a unit, such that 2**bits of those units are just more than the bound."""
    # Near this offset, float64 numbers lie one unit apart. So adding it rounds, and taking it away again is exact.
    offset = _power_of_two_above(bounds) * (1.5 * (1 << (52 - bits)))
    shifted = values + offset
    shifted -= offset
    return shifted


class Products:
    """The matrix products of one network. It rounds each of the network's weights only once."""

    def __init__(self) -> None:
        self._weights: dict[int, Array] = {}  # Holding on to the arrays keeps their ids from being used again.
        self._matrices: dict[tuple[int, Any], RightMatrix] = {}

    def declare_weights(self, arrays: Iterable[Array]) -> None:
        """Marks arrays that never change. Any other may hold the rows of a batch, so it must not be balanced."""
        self._weights |= {id(array): array for array in arrays}

    def multiply(self, rows: Array, right: Array, as_matrix: Callable[[Array], Array]) -> Array:
        """`rows @ as_matrix(right)`, as a new float64 array."""
        if not is_float(right):
            raise NotImplementedError("it multiplies integers")
        key = id(right), as_matrix
        matrix = self._matrices.get(key)
        if matrix is None:
            is_weight = id(right) in self._weights
            matrix = RightMatrix(as_matrix(right), balanced=is_weight)
            if is_weight:
                self._matrices[key] = matrix
        return matrix.rounded_rows(rows) @ matrix.rounded
