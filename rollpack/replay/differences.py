"""Finds where a replayed episode first departs from the stored one."""

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.storage.encoding import EncodedEpisode, decode_images

_AT_RESET = -1


def first_difference(
    reader: ColumnReader, row: int, replayed: EncodedEpisode, replayed_layout: Layout, compression: str
) -> str | None:
    """Compares the columns that both have. Returns the rest of a sentence about the episode, or None if they agree."""
    if replayed.digest.encode() == reader.table[row]["digest"]:
        return None
    first_steps = {}
    for path, column in reader.layout.columns.items():
        if replayed_layout.columns.get(path) != column:
            continue
        stored = reader.as_stored(path, row)
        again = _replayed_column(replayed, path, column, compression)
        if path == "truncations" and replayed.length == len(stored) and replayed.arrays["terminations"][-1]:
            # Every replay is truncated where its actions run out. If it also terminated there, that means nothing.
            again[-1] &= stored[-1]
        differs = _rows_that_differ(stored[: len(again)], again)
        if column.is_masked(path):  # Where the key was absent, only its mask is compared.
            differs &= reader.as_stored(column.mask, row)[: len(again)]
        if differs.any():
            first_row = int(differs.argmax())
            # In a column of T+1 rows, row 0 is from the reset and row 1 from step 0.
            first_steps[path] = first_row - 1 if column.extra_row else first_row
    if not first_steps:
        return None
    step = min(first_steps.values())
    paths = ", ".join(path for path, first_step in first_steps.items() if first_step == step)
    when = "at its reset" if step == _AT_RESET else f"at step {step}"
    return f"first differs {when}, in {paths}"


def _replayed_column(episode: EncodedEpisode, path: str, column: Column, compression: str) -> np.ndarray:
    if column.image_chunk:
        return decode_images(episode.images[path], column, compression, episode.length + 1)
    values = episode.arrays.get(path)
    if values is None or values.shape[1:] != column.shape:  # It is an info key that is now absent or of another shape.
        return column.nulls(episode.length)
    return values.copy()


def _rows_that_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    equal = first == second
    if first.dtype.kind == "f" and second.dtype.kind == "f":
        equal |= np.isnan(first) & np.isnan(second)
    return ~equal.reshape(len(first), -1).all(axis=1)
