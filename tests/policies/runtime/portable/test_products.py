from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollpack.policies.runtime.portable.products import Products, RightMatrix


@st.composite
def factors(draw):
    """Entries, whole rows and whole columns lie up to 2**35 apart, and often have one sign, so that sums grow."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    inner = draw(st.sampled_from([1, 2, 3, 17, 64, 255, 256, 257, 3136]))

    def matrix(*shape):
        values = random.uniform(draw(st.sampled_from([-1, 0, 0.999])), 1, shape)
        for scales in (shape, (shape[0], 1), (1, shape[1])):
            spread = draw(st.sampled_from([0, 0, 4, 35]))
            values = np.ldexp(values, random.integers(-spread, spread + 1, scales))
        return (values * (random.random(shape) < draw(st.sampled_from([1, 1, 0.1])))).astype(np.float32)

    return matrix(draw(st.integers(1, 20)), inner), matrix(inner, draw(st.integers(1, 9))), random


def product(rows, weights, is_weight=True):
    products = Products()
    products.declare_weights([weights] if is_weight else [])
    return products.multiply(rows, weights, np.asarray) + 0.0


@given(factors(), st.booleans())
def test_no_order_of_summation_changes_a_bit(drawn, balanced):
    rows, weights, random = drawn
    right = RightMatrix(weights, balanced)
    left, found = right.rounded_rows(rows), product(rows, weights, balanced)
    terms = left[:, :, None] * right.rounded
    for order in (np.arange(len(weights)), random.permutation(len(weights))):
        np.testing.assert_array_equal(terms[:, order].cumsum(axis=1)[:, -1], found)
        np.testing.assert_array_equal(left[:, order] @ right.rounded[order], found)
    # Ascending order adds all negative terms first, which gives the largest partial sums.
    np.testing.assert_array_equal(np.sort(terms, axis=1).cumsum(axis=1)[:, -1], found)
    exact = sum(Fraction(x) * Fraction(weight) for x, weight in zip(left[0], right.rounded[:, 0], strict=True))
    assert Fraction(found[0, 0]) == exact


@given(factors())
def test_a_row_does_not_depend_on_its_batch(drawn):
    rows, weights, random = drawn
    together = product(rows, weights)
    for chosen in ([0], random.integers(len(rows), size=37)):
        assert product(rows[chosen], weights).tobytes() == together[chosen].tobytes()


@given(factors())
def test_nor_does_it_where_the_batch_is_on_the_right(drawn):
    weights, columns, _ = drawn
    together = product(weights, columns, is_weight=False)
    assert product(weights, columns[:, :1], is_weight=False).tobytes() == together[:, :1].tobytes()


@pytest.mark.parametrize("inner", [1, 7, 63, 64, 3136, 2**17 - 1])
@pytest.mark.parametrize("column_sum", [0.5, 0.8888, 0.8889, 0.9999])
def test_the_largest_sums_are_still_exact(inner, column_sum):
    random = np.random.default_rng(0)
    rows = (1 - 1e-4 * random.random((1, inner))).astype(np.float32)
    weights = (column_sum / inner * (1 - 1e-5 * random.random((inner, 8)))).astype(np.float32)
    right = RightMatrix(weights, balanced=True)
    left = right.rounded_rows(rows)[0]
    whole_left, whole_right = ((array * 2.0**60).astype(object) for array in (left, right.rounded))
    exact = np.frompyfunc(int, 1, 1)(whole_left) @ np.frompyfunc(int, 1, 1)(whole_right)
    assert [int(total * 2.0**120) for total in (left[:, None] * right.rounded).cumsum(axis=0)[-1]] == exact.tolist()


@pytest.mark.parametrize("spare_units", [2, 3])  # One of these makes the sum odd.
def test_rounding_a_column_up_cannot_push_a_sum_past_what_is_exact(spare_units):
    """The column adds up to just under 1, and every entry would round up on the finest grid that 1 allows."""
    inner = 2**14 - 1
    row = np.full((1, inner), 1 - 2**-24, np.float32)
    row[0, 0] -= 2**-20
    weights = np.full((inner, 1), (2**33 // inner + 1) * 2.0**-33, np.float32)
    weights -= np.float32(2**-35)
    weights[0] -= np.float32((weights.sum(dtype=float) - 1) // 2**-33 + spare_units) * 2**-33
    assert weights.sum(dtype=float) < 1
    right = RightMatrix(weights, balanced=False)
    terms = right.rounded_rows(row)[0] * right.rounded[:, 0]
    assert Fraction(terms.cumsum()[-1]) == sum(map(Fraction, terms))


@pytest.mark.parametrize("inner", [17, 256, 3136])
@pytest.mark.parametrize("spread", [0, 20])
def test_it_is_about_as_accurate_as_float32_even_for_inputs_that_were_never_normalised(inner, spread):
    random = np.random.default_rng(0)
    units = 2.0 ** random.uniform(-spread, spread, inner)
    rows = (random.standard_normal((32, inner)) * units).astype(np.float32)
    weights = (random.standard_normal((inner, 32)) / units[:, None] / np.sqrt(inner)).astype(np.float32)
    np.testing.assert_allclose(product(rows, weights), rows.astype(float) @ weights.astype(float), rtol=0, atol=1e-5)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_number_that_is_not_finite_spoils_its_own_row_alone(fault):
    rows = np.array([[1, 2], [fault, 2], [0, 0]], np.float32)
    with np.errstate(invalid="ignore"):
        found = product(rows, np.array([[3], [0.5]], np.float32))
    np.testing.assert_array_equal(found, [[4], [np.nan], [0]])
