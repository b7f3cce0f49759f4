"""Turns an episode's columns into the form in which they wait for a shard: hashed, with images compressed."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rollpack.dataset.schema import digests
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage.codec import Codec


@dataclass(slots=True)
class EncodedEpisode:
    """A finished episode, ready to store."""

    id: int
    seed: int
    length: int
    score: float
    digest: str
    arrays: Arrays  # These are the packed columns.
    images: dict[str, list[bytes]]  # These are the image columns, as compressed chunks.
    info_columns: dict[str, Column]  # These describe the arrays that hold info keys, which the layout may lack.


class ImageEncoder:
    """Compresses and hashes one episode's frames as they come, so that a long episode is never held raw."""

    def __init__(self, column: Column, compression: str) -> None:
        self._column = column
        self._codec = Codec(compression, image=True)
        self._pending: list[bytes] = []
        self._chunks: list[bytes] = []
        self._hasher = hashlib.sha256()

    def append(self, frame: np.ndarray) -> None:
        self._pending.append(frame.tobytes())
        if len(self._pending) == self._column.image_chunk:
            self._encode_pending()

    def finish(self) -> tuple[list[bytes], str]:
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


def decode_images(chunks: list[bytes], column: Column, compression: str, rows: int) -> np.ndarray:
    """The frames that an `ImageEncoder` was given."""
    codec = Codec(compression, image=True)
    raw = b"".join(codec.decode(chunk, column.image_chunk * column.row_bytes) for chunk in chunks)
    return np.frombuffer(raw, column.dtype).reshape(-1, *column.shape)[:rows]


def encode_episode(
    episode_id: int,
    seed: int,
    arrays: Arrays,
    images: Mapping[str, ImageEncoder],
    columns: dict[str, Column],
    info_columns: dict[str, Column],
) -> EncodedEpisode:
    """`arrays` are the packed columns, which `columns` and `info_columns` describe between them."""
    length = len(arrays["rewards"])
    lines = digests.column_lines(arrays, columns | info_columns if info_columns else columns)
    chunks = {}
    for path, encoder in images.items():
        chunks[path], sha256 = encoder.finish()
        lines[path] = digests.column_line(path, columns[path], length + 1, sha256)
    score = math.fsum(arrays["rewards"].tolist())
    return EncodedEpisode(episode_id, seed, length, score, digests.episode_digest(lines), arrays, chunks, info_columns)
