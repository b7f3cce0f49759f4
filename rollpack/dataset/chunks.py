"""HDF5's standard filters, applied outside HDF5.

That lets frames be compressed while their episode runs, and libdeflate is several times as fast as HDF5's zlib.
"""

import threading
from dataclasses import dataclass

import deflate
import numpy as np
import zstandard

SHUFFLE_FILTER, FLETCHER32_FILTER = 2, 3
COMPRESSION_FILTERS = {"gzip": 1, "zstd": 32015}
# Frames repay effort; floating-point columns hardly do.
_IMAGE_LEVEL = {"gzip": 6, "zstd": 5}
_PACKED_LEVEL = 1


class _Zstd(threading.local):
    def __init__(self) -> None:
        levels = (_PACKED_LEVEL, _IMAGE_LEVEL["zstd"])
        self.compressors = {level: zstandard.ZstdCompressor(level, write_checksum=True) for level in levels}
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Zstd()


@dataclass(frozen=True)
class Codec:
    compression: str
    shuffle: int = 0  # the size of the items whose bytes are regrouped, or 0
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
        """Both compressors check a checksum of their own, so the Fletcher-32 is left to other HDF5 readers."""
        raw: bytes | bytearray
        try:
            if self.compression == "gzip":
                raw = deflate.zlib_decompress(stored[:-4], size)
            else:
                raw = _zstd.decompressor.decompress(stored[:-4], size)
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
    """As HDF5 has it: big-endian words, and 65535 in place of a remainder of 0."""
    words = np.frombuffer(data + b"\0" * (len(data) % 2), ">u2")
    running = np.cumsum(words, dtype=np.uint64)
    first = int(running[-1])
    second = int((running if len(words) < 2**24 else running % np.uint64(65535)).sum())
    if first:
        first, second = (first - 1) % 65535 + 1, (second - 1) % 65535 + 1
    return (second << 16 | first).to_bytes(4, "little")
