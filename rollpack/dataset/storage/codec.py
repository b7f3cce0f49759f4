"""HDF5's standard filters, applied outside HDF5.

That lets frames be compressed while their episode runs, and libdeflate is several times as fast as HDF5's zlib.
"""

import threading
from dataclasses import dataclass

import deflate
import numpy as np
import zstandard

# These are the numbers by which HDF5 knows its filters.
SHUFFLE_FILTER = 2
FLETCHER32_FILTER = 3
COMPRESSION_FILTERS = {"gzip": 1, "zstd": 32015}
_CHECKSUM_BYTES = 4

# A high level shrinks frames a lot, and floating-point columns hardly at all.
_IMAGE_LEVEL = {"gzip": 6, "zstd": 5}
_PACKED_LEVEL = 1


class _Zstd(threading.local):
    """One thread's zstd contexts, which must not be shared between threads."""

    def __init__(self) -> None:
        levels = (_PACKED_LEVEL, _IMAGE_LEVEL["zstd"])
        self.compressors = {level: zstandard.ZstdCompressor(level, write_checksum=True) for level in levels}
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Zstd()


@dataclass(frozen=True)
class Codec:
    """Encodes and decodes one chunk, exactly as HDF5 would."""

    compression: str
    shuffle: int = 0  # If set, the bytes of items of this size are regrouped by position, which compresses better.
    image: bool = False

    @property
    def level(self) -> int:
        return _IMAGE_LEVEL[self.compression] if self.image else _PACKED_LEVEL

    @property
    def filters(self) -> list[int]:
        shuffle = [SHUFFLE_FILTER] if self.shuffle else []
        return [*shuffle, COMPRESSION_FILTERS[self.compression], FLETCHER32_FILTER]

    def encode(self, raw: bytes) -> bytes:
        if self.shuffle:
            raw = np.frombuffer(raw, np.uint8).reshape(-1, self.shuffle).T.tobytes()
        if self.compression == "gzip":
            packed = bytes(deflate.zlib_compress(raw, self.level))
        else:
            packed = _zstd.compressors[self.level].compress(raw)
        return packed + _fletcher32(packed)

    def decode(self, stored: bytes, size: int) -> bytes | bytearray:
        """Decodes a chunk. Both compressors have a checksum of their own, so the Fletcher-32 is not compared."""
        raw: bytes | bytearray
        try:
            if self.compression == "gzip":
                raw = deflate.zlib_decompress(stored[:-_CHECKSUM_BYTES], size)
            else:
                raw = _zstd.decompressor.decompress(stored[:-_CHECKSUM_BYTES], size)
        except (deflate.DeflateError, zstandard.ZstdError) as error:
            raise ValueError("a chunk fails its checksum") from error
        if len(raw) != size:
            raise ValueError("a chunk has the wrong size")
        if self.shuffle:
            planes = np.frombuffer(raw, np.uint8).reshape(self.shuffle, -1)
            items = np.empty(planes.shape[::-1], np.uint8)
            for index, plane in enumerate(planes):
                items[:, index] = plane
            return items.tobytes()
        return raw


def _fletcher32(data: bytes) -> bytes:
    """HDF5's variant of the checksum: it reads big-endian words, and gives 65535 in place of a remainder of 0."""
    if len(data) % 2:
        data += b"\0"
    words = np.frombuffer(data, ">u2")
    running = np.cumsum(words, dtype=np.uint64)
    first = int(running[-1])
    if len(words) >= 2**24:  # The sum below could overflow.
        running %= np.uint64(65535)
    second = int(running.sum())
    if first:
        first, second = (first - 1) % 65535 + 1, (second - 1) % 65535 + 1
    return (second << 16 | first).to_bytes(_CHECKSUM_BYTES, "little")
