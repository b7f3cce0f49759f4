import pytest

from rollpack.common.settings import parse_count


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("500k", 500_000),
        ("1M", 10**6),
        ("1e6", 10**6),
        ("1_000_000", 10**6),
        ("1,000", 1000),
        ("2.5K", 2500),
        (1e6, 10**6),
    ],
)
def test_counts(text, count):
    assert parse_count(text) == count


@pytest.mark.parametrize("text", ["0", "-5", "1.5", "1.000", "1,5", "many", "", "1e99", True, float("nan")])
def test_bad_counts(text):
    with pytest.raises(ValueError, match="whole number"):
        parse_count(text)
