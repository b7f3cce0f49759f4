"""SHA-256 digests of content. They do not depend on shards, padding or compression."""

import functools
import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from rollpack.dataset.layout import Column


@functools.lru_cache(maxsize=256)
def _label_parts(path: str, dtype: np.dtype, row_shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    return f"{path}\t{dtype.name}\t".encode(), ("".join(f",{size}" for size in row_shape) + "\t").encode()


def column_line(path: str, column: Column, rows: int, content_sha256: str) -> bytes:
    before, after = _label_parts(path, column.dtype, column.shape)
    return b"%b%d%b%b\n" % (before, rows, after, content_sha256.encode())


def array_lines(arrays: Mapping[str, np.ndarray], columns: Mapping[str, Column]) -> dict[str, bytes]:
    lines = {}
    for path, array in arrays.items():
        column = columns[path]
        if not column.mask:
            lines[path] = column_line(path, column, len(array), hashlib.sha256(array.tobytes()).hexdigest())
        elif (mask := arrays[column.mask]).any():
            lines[path] = _info_line(path, array if path == column.mask else array[mask])
    return lines


def _info_line(path: str, present: np.ndarray) -> bytes:
    """An info column's nulls and width depend on the other episodes of its shard, so neither is hashed."""
    text = present.dtype.kind == "S"
    content = b"\0".join(present.ravel().tolist()) if text else present.astype("<f8").tobytes()
    column = Column(np.dtype("S" if text else "<f8"), present.shape[1:])
    return column_line(path, column, len(present), hashlib.sha256(content).hexdigest())


def episode_digest(lines: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join([lines[path] for path in sorted(lines)])).hexdigest()


def dataset_digest(episodes: Iterable[tuple[str, int, bytes]]) -> str:
    """Over each episode's source, id and digest, in order."""
    hasher = hashlib.sha256()
    for source, episode_id, digest in episodes:
        hasher.update(b"%b\t%d\t%b\n" % (source.encode(), episode_id, digest))
    return hasher.hexdigest()
