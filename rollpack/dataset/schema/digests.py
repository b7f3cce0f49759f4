"""SHA-256 digests of content, as docs/format.md defines them. They do not depend on shards, padding or compression.

Each column of an episode gives one line of text, and the episode's digest is the hash of those lines.
"""

import functools
import hashlib
from collections.abc import Iterable, Mapping

import numpy as np

from rollpack.dataset.schema.layout import Column


def column_line(path: str, column: Column, rows: int, content_sha256: str) -> bytes:
    before_rows, after_rows = _text_around_row_count(path, column.dtype, column.shape)
    return b"%b%d%b%b\n" % (before_rows, rows, after_rows, content_sha256.encode())


# It is cached because very short episodes would otherwise spend much of their time on this text.
@functools.lru_cache(maxsize=256)
def _text_around_row_count(path: str, dtype: np.dtype, row_shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    other_sizes = "".join(f",{size}" for size in row_shape)
    return f"{path}\t{dtype.name}\t".encode(), f"{other_sizes}\t".encode()


def column_lines(arrays: Mapping[str, np.ndarray], columns: Mapping[str, Column]) -> dict[str, bytes]:
    """The line of each array, by path. An info key that no step had gets no line."""
    lines = {}
    for path, array in arrays.items():
        column = columns[path]
        if not column.mask:
            lines[path] = column_line(path, column, len(array), hashlib.sha256(array.tobytes()).hexdigest())
        elif arrays[column.mask].any():
            present = array[arrays[column.mask]] if column.is_masked(path) else array
            lines[path] = _info_line(path, present)
    return lines


def _info_line(path: str, present: np.ndarray) -> bytes:
    """The line of an info column. Its nulls and its width depend on the rest of its shard, so neither is hashed."""
    if present.dtype.kind == "S":
        dtype, content = "S", b"\0".join(present.ravel().tolist())
    else:
        dtype, content = "<f8", present.astype("<f8").tobytes()
    column = Column(np.dtype(dtype), present.shape[1:])
    return column_line(path, column, len(present), hashlib.sha256(content).hexdigest())


def episode_digest(lines: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join([lines[path] for path in sorted(lines)])).hexdigest()


def dataset_digest(episodes: Iterable[tuple[str, int, bytes]]) -> str:
    """The digest of a dataset, from each episode's source, id and digest, in order."""
    hasher = hashlib.sha256()
    for source, episode_id, digest in episodes:
        hasher.update(episode_line(source, episode_id, digest))
    return hasher.hexdigest()


def episode_line(source: str, episode_id: int, digest: bytes) -> bytes:
    return b"%b\t%d\t%b\n" % (source.encode(), episode_id, digest)
