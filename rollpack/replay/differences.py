"""Finds where an episode that was made again departs from the original. It holds only a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema import compatibility
from rollpack.dataset.schema.layout import Column, Layout, is_pixels
from rollpack.dataset.storage.encoding import EncodedEpisode

# Two numbers that are closer than this share of their column's size differ by rounding.
ROUNDING = 1e-4
# A difference of this many times that is gross, even in a column that follows from rounded numbers.
_GROSS_FACTOR = 100
_AT_RESET = -1


class EpisodeColumns(NamedTuple):
    """An episode, wherever it is held."""

    length: int
    digest: str
    columns: dict[str, Column]
    blocks: Callable[[str], Iterable[np.ndarray]]  # It gives the rows of the column at a path.

    @classmethod
    def stored(cls, reader: ColumnReader, row: int) -> "EpisodeColumns":
        entry = reader.table[row]
        length, digest = int(entry["length"]), entry["digest"].decode()
        return cls(length, digest, reader.layout.columns, lambda path: reader.blocks_as_stored(path, row))

    @classmethod
    def made(cls, episode: EncodedEpisode, layout: Layout, compression: str) -> "EpisodeColumns":
        columns = {path: column for path, column in layout.columns.items() if not column.is_info_key}
        columns |= episode.info_columns
        return cls(
            episode.length, episode.digest, columns, lambda path: episode.blocks(path, columns[path], compression)
        )

    def whole(self, path: str) -> np.ndarray:
        return np.concatenate(list(self.blocks(path)))


@dataclass
class Departure:
    """For each column that differs, the first step at which it does. It is false if no column differs."""

    steps: dict[str, int] = field(default_factory=dict)
    steps_beyond_rounding: dict[str, int] = field(default_factory=dict)
    steps_of_gross_differences: dict[str, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.steps)

    def __str__(self) -> str:
        return describe(self.steps)

    @property
    def begins_in_the_policy(self) -> bool:
        """Whether the policy chose otherwise, when all that it had seen was the same."""
        return any(path.startswith(("actions", "log_probs", "infos/teacher_actions")) for path in _earliest(self.steps))


def describe(steps: dict[str, int]) -> str:
    """The rest of a sentence about an episode, given the first step at which each column differs."""
    step = min(steps.values())
    when = "at its reset" if step == _AT_RESET else f"at step {step}"
    return f"first differs {when}, in {', '.join(_earliest(steps))}"


def _earliest(steps: dict[str, int]) -> list[str]:
    step = min(steps.values())
    return sorted(path for path, first_step in steps.items() if first_step == step)


def compare(
    original: EpisodeColumns,
    again: EpisodeColumns,
    *,
    was_cut: bool,
    with_infos: bool = True,
    rounding: float = ROUNDING,
) -> Departure:
    """Compares the columns that both have, over the steps that both have.

    `was_cut` means that `again` may have been truncated on purpose. `with_infos` means that it recorded the same info
    keys, so that one which it lacks is a difference.
    """
    departure = Departure()
    if original.digest == again.digest:
        return departure
    for path, column in original.columns.items():
        if column.from_teacher or (column.mask and with_infos):
            pairs = _info_pairs(original, again, path)
        elif column.mask or not column.widened_for(again.columns.get(path)):
            continue
        elif path == "truncations":
            pairs = _truncation_pairs(original, again, was_cut)
        else:
            pairs = _aligned(iter(original.blocks(path)), iter(again.blocks(path)))
        # In a column of T+1 rows, row 0 is from the reset and row 1 from step 0.
        step = _AT_RESET if column.extra_row else 0
        for first, second in pairs:
            differs = _rows_that_differ(first, second)
            if differs.any():
                departure.steps.setdefault(path, step + int(differs.argmax()))
                large = differs & _rows_further_apart(path, first, second, rounding)
                gross = differs & _rows_further_apart(path, first, second, _GROSS_FACTOR * rounding)
                if large.any():
                    departure.steps_beyond_rounding.setdefault(path, step + int(large.argmax()))
                if gross.any():
                    departure.steps_of_gross_differences[path] = step + int(gross.argmax())
                    break
            step += len(first)
    return departure


def _aligned(first: Iterator[np.ndarray], second: Iterator[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of equal length from both, until either runs out."""
    right = np.zeros(0)
    for left in first:
        while len(left):
            if not len(right):
                right = next(second, right)
            count = min(len(left), len(right))
            if not count:
                return
            yield left[:count], right[:count]
            left, right = left[count:], right[count:]


def _truncation_pairs(
    original: EpisodeColumns, again: EpisodeColumns, was_cut: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    count = min(original.length, again.length)
    first, second = original.whole("truncations")[:count], again.whole("truncations")[:count]
    is_in_doubt = compatibility.may_be_falsely_truncated(original.whole("terminations")[count - 1], first[-1])
    if is_in_doubt or (was_cut and count == again.length):
        second[-1] = first[-1]
    yield first, second


def _info_pairs(original: EpisodeColumns, again: EpisodeColumns, path: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    column, other = original.columns[path], again.columns.get(path)
    count = min(original.length, again.length)
    is_comparable = other is not None and (other.shape, other.is_text) == (column.shape, column.is_text)
    first = original.whole(path)[:count]
    second = again.whole(path)[:count] if is_comparable else column.nulls(count)
    if column.is_masked(path):  # Where the key was absent, only its mask is compared.
        second = second.astype(np.result_type(first, second))
        absent = ~original.whole(column.mask)[:count]
        second[absent] = first[absent]
    yield first, second


def _rows_that_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    equal = first == second
    if first.dtype.kind == "f" and second.dtype.kind == "f":
        equal |= np.isnan(first) & np.isnan(second)
    return ~equal.reshape(len(first), -1).all(axis=1)


def _rows_further_apart(path: str, first: np.ndarray, second: np.ndarray, share: float) -> np.ndarray:
    """The rows with an entry that differs by more than this share of how large that entry gets."""
    if is_pixels(path):  # Two graphics drivers shade the edges of the same scene a little differently.
        return np.abs(first.astype(np.int16) - second).reshape(len(first), -1).mean(axis=1) > 1
    if first.dtype.kind != "f":
        return np.ones(len(first), bool)
    sizes = np.where(np.isfinite(first), np.abs(first), 0).max(axis=0).astype(np.float64)
    # An entry near zero is usually what is left of larger terms, and rounds as they do. A network's terms are near 1.
    least_size = min(sizes.max(), 1) if path.startswith(("observations", "rewards")) else 1
    tolerances = max(share, 2 * float(np.finfo(first.dtype).eps)) * np.maximum(sizes, least_size)
    with np.errstate(invalid="ignore"):
        close = (np.abs(first - second) <= tolerances) | (first == second) | (np.isnan(first) & np.isnan(second))
    return ~close.reshape(len(first), -1).all(axis=1)
