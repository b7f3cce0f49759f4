"""Reads columns in blocks of bounded size, with stacks rebuilt, however long an episode is."""

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from rollpack.dataset.manifest import Catalog
from rollpack.dataset.store import Store

_BLOCK_BYTES, _HELD_BYTES, _CHUNK_BYTES = 2**24, 2**26, 2**19


def small_store(catalog: Catalog) -> Store:
    return Store.of(catalog, _HELD_BYTES)


def row_shape(store: Store, path: str) -> tuple[int, ...]:
    column = store.layout.columns[path]
    return (column.stack, *column.shape) if column.stack else column.shape


def _rows_in(store: Store, path: str, size: int) -> int:
    column = store.layout.columns[path]
    # Each row also costs the indices that it is gathered by.
    return max(1, size // (column.row_bytes * (column.stack or 1) + 200))


def blocks(store: Store, path: str, rows: np.ndarray, counts: np.ndarray, shift: int = 0) -> Iterator[np.ndarray]:
    """`counts` timesteps of each of these episodes, from timestep `shift`, one episode after the other."""
    ends, size = np.cumsum(counts), _rows_in(store, path, _BLOCK_BYTES)
    for start in range(0, int(ends[-1]), size):
        flat = np.arange(start, min(start + size, ends[-1]))
        episodes = ends.searchsorted(flat, side="right")
        yield store.gather(path, rows[episodes], flat - ends[episodes] + counts[episodes] + shift)


def copy_column(store: Store, path: str, group: h5py.Group, name: str, total: int, parts: Iterator[np.ndarray]) -> None:
    """Images are compressed, losslessly and in a way that any HDF5 library reads."""
    column, shape = store.layout.columns[path], row_shape(store, path)
    options: dict[str, Any] = {}
    if column.image_chunk:
        options = {
            "compression": "gzip",
            "compression_opts": 1,
            "chunks": (min(total, _rows_in(store, path, _CHUNK_BYTES)), *shape),
        }
    text = column.dtype.kind == "S"
    dataset, start = (
        group.create_dataset(name, (total, *shape), h5py.string_dtype() if text else column.dtype, **options),
        0,
    )
    for part in parts:
        dataset[start : start + len(part)] = part.astype(object) if text else part
        start += len(part)
