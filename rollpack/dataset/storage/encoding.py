"""Turns an episode's columns into the form in which they wait for a shard: hashed, with images compressed."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from rollpack.dataset.schema import digests
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage.codec import Codec
from rollpack.dataset.storage.episode_table import UNKNOWN
from rollpack.dataset.storage.spool import Spool, SpooledBytes, SpooledRows


@dataclass(slots=True)
class EncodedEpisode:
    """A finished episode, ready to store."""

    id: int
    seed: int
    length: int
    score: float
    digest: str
    arrays: Arrays  # These are the packed columns that are in memory. The flags and any rewards always are.
    spooled: dict[str, SpooledRows]  # These are the other packed columns. Only a large episode has any.
    images: dict[str, SpooledBytes]  # These are the image columns, as compressed chunks.
    info_columns: dict[str, Column]  # These describe the arrays that hold info keys, which the layout may lack.
    success: int = UNKNOWN
    metadata: bytes = b""  # It is JSON, as episode_metadata.py makes it.
    lacks_final_observation: bool = False

    def blocks(self, path: str, column: Column, compression: str) -> Iterator[np.ndarray]:
        """The rows of one of its columns, a few at a time. `compression` is what its images were encoded with."""
        if path in self.images:
            yield from _decoded_images(self.images[path], column, compression, self.length + 1)
        elif path in self.spooled:
            yield from self.spooled[path]
        else:
            yield self.arrays[path]


class ImageEncoder:
    """Compresses and hashes one episode's frames as they come, so that a long episode is never held raw."""

    def __init__(self, column: Column, compression: str, spool: Spool) -> None:
        self._column = column
        self._codec = Codec(compression, image=True)
        self._pending: list[bytes] = []
        self._chunks = SpooledBytes(spool)
        self._hasher = hashlib.sha256()

    def append(self, frame: np.ndarray) -> None:
        self._pending.append(frame.tobytes())
        if len(self._pending) == self._column.image_chunk:
            self._encode_pending()

    def finish(self) -> tuple[SpooledBytes, str]:
        """The compressed chunks, and the SHA-256 of the frames."""
        if self._pending:
            self._encode_pending()
        return self._chunks, self._hasher.hexdigest()

    def _encode_pending(self) -> None:
        raw = b"".join(self._pending)
        self._hasher.update(raw)
        whole_chunk = raw.ljust(self._column.image_chunk * self._column.row_bytes, b"\0")
        self._chunks.append(self._codec.encode(whole_chunk))
        self._pending.clear()


def _decoded_images(chunks: SpooledBytes, column: Column, compression: str, rows: int) -> Iterator[np.ndarray]:
    """The frames that an `ImageEncoder` was given, without the padding of the last chunk."""
    codec = Codec(compression, image=True)
    for number, chunk in enumerate(chunks):
        raw = codec.decode(chunk, column.image_chunk * column.row_bytes)
        yield np.frombuffer(raw, column.dtype).reshape(-1, *column.shape)[: rows - number * column.image_chunk]


def return_of(arrays: Arrays) -> float:
    return math.fsum(arrays["rewards"].tolist()) if "rewards" in arrays else math.nan


def encode_episode(
    episode_id: int,
    seed: int,
    arrays: Arrays,
    spooled: dict[str, SpooledRows],
    images: Mapping[str, ImageEncoder],
    columns: dict[str, Column],
    info_columns: dict[str, Column],
) -> EncodedEpisode:
    """Hashes an episode. `arrays` and `spooled` are its packed columns, which the last two arguments describe."""
    length = len(arrays["terminations"])
    lines = digests.column_lines(arrays, columns | info_columns if info_columns else columns)
    for path, rows in spooled.items():
        lines[path] = digests.column_line(path, columns[path], rows.row_count, rows.sha256)
    chunks = {}
    for path, encoder in images.items():
        chunks[path], sha256 = encoder.finish()
        lines[path] = digests.column_line(path, columns[path], length + 1, sha256)
    score = return_of(arrays)
    digest = digests.episode_digest(lines)
    return EncodedEpisode(episode_id, seed, length, score, digest, arrays, spooled, chunks, info_columns)
