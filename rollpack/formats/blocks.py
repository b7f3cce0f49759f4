"""Copies columns in blocks of bounded size, with stacks rebuilt, however long an episode is."""

from collections.abc import Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.numbering import Numbering
from rollpack.dataset.schema.layout import Column

_BLOCK_BYTES = 2**24
_IMAGE_CHUNK_BYTES = 2**19
# Besides its own bytes, each row costs about this much in the indices that it is gathered by.
_OVERHEAD_BYTES_PER_ROW = 200


def read_blocks(
    reader: ColumnReader, path: str, rows: np.ndarray, counts: np.ndarray, first_step: int = 0
) -> Iterator[np.ndarray]:
    """So many rows of each of these episodes, from `first_step` on, one episode after the other."""
    for episodes, steps in locate_blocks(reader.layout.columns[path], counts):
        yield reader.gather(path, rows[episodes], steps + first_step)


def locate_blocks(column: Column, counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The episode and the step of each row of each block, where the episodes have so many rows."""
    return Numbering(counts).blocks(_rows_within(_BLOCK_BYTES, column))


def read_episode_blocks(reader: ColumnReader, path: str, row: int, count: int) -> Iterator[np.ndarray]:
    return read_blocks(reader, path, np.array([row]), np.array([count]))


def write_blocks(group: h5py.Group, name: str, column: Column, total_rows: int, blocks: Iterable[np.ndarray]) -> None:
    """Writes blocks of rows as one array. Images are compressed losslessly, in a way that any HDF5 library reads."""
    options: dict[str, Any] = {}
    if column.holds_images:
        chunk_rows = min(total_rows, _rows_within(_IMAGE_CHUNK_BYTES, column))
        options = {"compression": "gzip", "compression_opts": 1, "chunks": (chunk_rows, *column.stacked_shape)}
    dtype = h5py.string_dtype() if column.is_text else column.dtype
    written = group.create_dataset(name, (total_rows, *column.stacked_shape), dtype, **options)
    start = 0
    for block in blocks:
        written[start : start + len(block)] = block.astype(object) if column.is_text else block
        start += len(block)


def _rows_within(size: int, column: Column) -> int:
    return max(1, size // (column.stacked_row_bytes + _OVERHEAD_BYTES_PER_ROW))
