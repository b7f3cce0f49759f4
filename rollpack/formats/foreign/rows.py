"""Arrays that are read a slice at a time, so that a long episode is never held whole."""

import io
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import h5py
import numpy as np
from PIL import Image

from rollpack.errors import one_line

_BLOCK_BYTES = 2**22
_LARGEST_ROW_BYTES = 2**27


class LazyRows:
    """An array whose rows are read only when a slice is asked for."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, read: Callable[[int, int], np.ndarray]) -> None:
        """Wraps `read`, which takes the first row and the end of a slice."""
        self.shape = shape
        self.dtype = dtype
        self._read = read

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        return self._read(start, stop)


Rows: TypeAlias = np.ndarray | h5py.Dataset | LazyRows


def as_rows(values: Any, name: str) -> Rows:
    """The values as rows, with text as UTF-8 bytes. A fault is a ValueError, with the rest of a sentence."""
    try:
        rows = values if isinstance(values, h5py.Dataset | LazyRows) else np.asarray(values)
    except ValueError:
        raise ValueError(f"has {name} whose shape changes from step to step") from None
    if not rows.shape:
        raise ValueError(f"has {name} as a single value, and not with a row for each step")
    if row_bytes(rows) > _LARGEST_ROW_BYTES:
        raise ValueError(f"has {name} with rows of more than {_LARGEST_ROW_BYTES // 2**20} MiB")
    if rows.dtype.kind in "USO":
        return _as_text(read(rows, 0, len(rows), name), name)
    if rows.dtype.kind not in "biuf":
        raise ValueError(f"has {name} as {rows.dtype}, which is neither real numbers nor text")
    return rows


def _as_text(values: np.ndarray, name: str) -> np.ndarray:
    texts = values.ravel().tolist()
    if not all(isinstance(text, str | bytes) for text in texts):
        raise ValueError(f"has {name} that holds neither numbers alone nor text alone")
    try:
        encoded = [(text if isinstance(text, str) else text.decode()).encode() for text in texts]
    except UnicodeError:
        raise ValueError(f"has {name} with bytes that are not UTF-8 text") from None
    if any(text.endswith(b"\0") for text in encoded):
        raise ValueError(f"has {name} with a text that ends in a zero byte, which cannot be stored")
    return np.array(encoded, "S").reshape(values.shape)


def row_bytes(rows: Rows) -> int:
    return math.prod(rows.shape[1:]) * rows.dtype.itemsize


def read(rows: Rows, start: int, stop: int, name: str) -> np.ndarray:
    try:
        return np.asarray(rows[start:stop])
    except Exception as error:  # Each library that decodes rows has errors of its own.
        raise ValueError(f"has {name} that cannot be read ({one_line(error)})") from error


def rows_per_block(rows: Rows) -> int:
    return max(1, _BLOCK_BYTES // max(row_bytes(rows), 1))


def blocks(rows: Rows, start: int, stop: int, name: str) -> Iterator[np.ndarray]:
    step = rows_per_block(rows)
    for first in range(start, stop, step):
        yield read(rows, first, min(first + step, stop), name)


def sliced(rows: Rows, start: int, stop: int) -> LazyRows:
    shape = (stop - start, *rows.shape[1:])
    return LazyRows(shape, rows.dtype, lambda first, end: rows[start + first : start + end])


def followed_by(rows: Rows, last_row: np.ndarray) -> LazyRows:
    """The rows, and then `last_row`, which is an array of one row."""

    def read_slice(start: int, stop: int) -> np.ndarray:
        return rows[start:stop] if stop <= len(rows) else np.concatenate([rows[start : len(rows)], last_row])

    return LazyRows((len(rows) + 1, *rows.shape[1:]), np.result_type(rows.dtype, last_row.dtype), read_slice)


def decoded(items: Any, decode: Callable[[Any], np.ndarray], name: str) -> Rows:
    """A row for each encoded item of a sequence, such as a JPEG. The first is decoded at once, to see its shape."""

    if not len(items):
        return np.zeros(0)
    first = read(LazyRows((1,), np.dtype(object), lambda *_: decode(items[0])[None]), 0, 1, name)

    def read_slice(start: int, stop: int) -> np.ndarray:
        found = [decode(items[position]) for position in range(start, stop)]
        if any(row.shape != first.shape[1:] for row in found):
            raise ValueError("its shape changes from step to step")
        return np.stack(found)

    return LazyRows((len(items), *first.shape[1:]), first.dtype, read_slice)


def from_arrow(values: Any, name: str) -> np.ndarray:
    """An Arrow array, which may be of lists within lists, as one NumPy array."""
    shape = [len(values)]
    while hasattr(values, "value_lengths") and not values.null_count:
        sizes = np.unique(values.value_lengths().to_numpy())
        if len(sizes) > 1:
            raise ValueError(f"has {name} whose shape changes from step to step")
        shape.append(int(sizes.sum()))
        values = values.flatten()
    if values.null_count:
        raise ValueError(f"has {name} with missing values")
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def decode_picture(content: Any) -> np.ndarray:
    with Image.open(io.BytesIO(bytes(content)), formats=["JPEG", "PNG"]) as picture:
        return np.asarray(picture)
