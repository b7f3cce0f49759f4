"""Writes and reads HDF5 files of chunked arrays. A reader does not trust the file."""

import io
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, TypeVar

import h5py
import numpy as np

from rollpack.common.counting import divide_rounding_up
from rollpack.common.documents import parse_json
from rollpack.common.signals import postponing_stop_signals
from rollpack.dataset.storage.codec import COMPRESSION_FILTERS, SHUFFLE_FILTER, Codec

# It takes a byte count and an offset, as `os.pread` does.
ReadBytes: TypeAlias = Callable[[int, int], bytes]

_PACKED_CHUNK_BYTES = 2**14
_MAX_CHUNK_BYTES = 2**28
# The 1.10 format is the oldest that checksums all of its own structures.
LIBRARY_VERSIONS = ("v110", "v110")

Item = TypeVar("Item")


def build(fill: Callable[[h5py.File], None]) -> memoryview:
    """A file's bytes, made in memory so that HDF5 neither takes locks nor meets a full disk."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=LIBRARY_VERSIONS) as file:
        fill(file)
    return buffer.getbuffer()


def write_attribute(target: h5py.HLObject, name: str, value: Any) -> None:
    target.attrs[name] = np.bytes_(json.dumps(value, allow_nan=False))


def read_attribute(target: h5py.HLObject, name: str) -> dict[str, Any]:
    return parse_json(bytes(target.attrs[name]), f"the attribute {name}")


def write_chunks(
    file: h5py.File,
    path: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    codec: Codec,
    chunk_rows: int,
    chunks: Iterable[tuple[int, bytes]],
) -> h5py.Dataset:
    """Stores chunks that `codec` has encoded, each at its first row."""
    gzip = codec.compression == "gzip"
    dataset = file.create_dataset(
        path,
        shape,
        dtype,
        chunks=(chunk_rows, *shape[1:]),
        compression="gzip" if gzip else COMPRESSION_FILTERS[codec.compression],
        compression_opts=codec.level if gzip else (codec.level,),
        shuffle=bool(codec.shuffle),
        fletcher32=True,
        allow_unknown_filter=True,
        track_times=False,
    )
    corner = (0,) * (len(shape) - 1)
    for row, chunk in chunks:
        dataset.id.write_direct_chunk((row, *corner), chunk)
    return dataset


def write_array(file: h5py.File, path: str, array: np.ndarray, compression: str) -> h5py.Dataset:
    return write_blocks(file, path, array.shape, array.dtype, [array], compression)


def write_blocks(
    file: h5py.File, path: str, shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[np.ndarray], compression: str
) -> h5py.Dataset:
    """Stores an array that comes as consecutive blocks of rows, of any lengths."""
    if not shape[0]:
        return file.create_dataset(path, shape, dtype, track_times=False)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    rows = min(shape[0], max(1, _PACKED_CHUNK_BYTES // row_bytes))
    wide_numbers = dtype.itemsize > 1 and dtype.kind != "S"
    codec = Codec(compression, shuffle=dtype.itemsize if wide_numbers else 0)
    chunks = ((number * rows, codec.encode(raw)) for number, raw in enumerate(_raw_chunks(blocks, rows, row_bytes)))
    return write_chunks(file, path, shape, dtype, codec, rows, chunks)


def _raw_chunks(blocks: Iterable[np.ndarray], chunk_rows: int, row_bytes: int) -> Iterator[bytes]:
    """Regroups blocks of rows into whole chunks. The last is padded with zeros."""
    unfinished = b""
    for block in blocks:
        while len(block):
            wanted_rows = chunk_rows - len(unfinished) // row_bytes
            unfinished += block[:wanted_rows].tobytes()
            block = block[wanted_rows:]
            if len(unfinished) == chunk_rows * row_bytes:
                yield unfinished
                unfinished = b""
    if unfinished:
        yield unfinished.ljust(chunk_rows * row_bytes, b"\0")


@contextmanager
def opened(stream: BinaryIO) -> Iterator[h5py.File]:
    """Opens a stream rather than a path, so that HDF5 takes no lock. Any error from HDF5 becomes a ValueError."""
    try:
        with h5py.File(stream, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError, TypeError, IndexError, OverflowError, AttributeError) as error:
        raise ValueError(f"it is not a readable rollpack file: {error}") from error


@dataclass(frozen=True)
class ChunkedArray:
    """Where an array's chunks lie in a file. Reading them needs no HDF5 handle."""

    shape: tuple[int, ...]
    dtype: np.dtype
    codec: Codec
    chunk_rows: int
    extents: np.ndarray  # Each chunk has its byte offset and byte count here, or zeros if it was never written.

    @classmethod
    def locate(cls, file: h5py.File, path: str) -> "ChunkedArray":
        dataset = _without_following_links(file, path)
        shape, dtype, chunk_shape = dataset.shape, dataset.dtype, dataset.chunks
        if not shape[0]:
            return cls(shape, dtype, Codec("gzip"), 1, np.zeros((0, 2), np.int64))
        properties = dataset.id.get_create_plist()
        filters = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
        compression = "zstd" if COMPRESSION_FILTERS["zstd"] in filters else "gzip"
        codec = Codec(compression, dtype.itemsize if SHUFFLE_FILTER in filters else 0)
        # This also rules out virtual datasets and external storage, neither of which can be chunked.
        in_chunks_of_rows = chunk_shape is not None and chunk_shape[1:] == shape[1:]
        if not in_chunks_of_rows or filters != codec.filters or dtype.kind not in "biufS":
            raise ValueError(f"{path} is not stored in checksummed chunks of whole rows")
        chunk_count = divide_rounding_up(shape[0], chunk_shape[0])
        if math.prod(chunk_shape) * dtype.itemsize > _MAX_CHUNK_BYTES or chunk_count > file.id.get_filesize():
            raise ValueError(f"{path} claims an impossible size")
        found: list[tuple[int, int, int]] = []
        dataset.id.chunk_iter(lambda chunk: found.append((chunk.chunk_offset[0], chunk.byte_offset, chunk.size)))
        table = np.array(found, np.int64).reshape(-1, 3)
        extents = np.zeros((chunk_count, 2), np.int64)
        extents[table[:, 0] // chunk_shape[0]] = table[:, 1:]
        return cls(shape, dtype, codec, chunk_shape[0], extents)

    def chunk(self, read: ReadBytes, index: int) -> np.ndarray:
        offset, count = self.extents[index].tolist()
        shape = (self.chunk_rows, *self.shape[1:])
        raw = self.codec.decode(read(count, offset), math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(raw, self.dtype).reshape(shape)

    def rows(self, read: ReadBytes, start: int, stop: int) -> np.ndarray:
        if not 0 <= start <= stop <= self.shape[0]:
            raise ValueError(f"rows {start} to {stop} lie outside a column of {self.shape[0]}")
        rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
        size = self.chunk_rows
        for index in range(start // size, divide_rounding_up(stop, size)):
            first, last = max(start, index * size), min(stop, (index + 1) * size)
            rows[first - start : last - start] = self.chunk(read, index)[first - index * size : last - index * size]
        return rows

    def copy_rows(self, read: ReadBytes, rows: np.ndarray, target: np.ndarray, places: np.ndarray) -> None:
        """Copies these rows to these places of `target`. Each chunk is decoded once."""
        # Rows that follow one another in a chunk and in the target, as in a stack of frames, are copied as one run.
        indices, rows_in_chunk = np.divmod(rows, self.chunk_rows)
        goes_on = (np.diff(rows) == 1) & (np.diff(places) == 1) & (rows_in_chunk[1:] > 0)
        starts = np.flatnonzero(np.append(True, ~goes_on))
        runs = np.stack([indices[starts], rows_in_chunk[starts], places[starts], np.diff(starts, append=len(rows))], 1)
        for index, its_runs in itertools.groupby(runs[runs[:, 0].argsort()].tolist(), itemgetter(0)):
            chunk = self.chunk(read, index)
            for _, row, place, length in its_runs:
                target[place : place + length] = chunk[row : row + length]


def _without_following_links(file: h5py.File, path: str) -> h5py.Dataset:
    """The array at a path. A link is refused, since it could lead into another file."""
    node = file
    for part in path.split("/"):
        link = node.get(part, getlink=True)
        if link is None:
            raise ValueError(f"{path} is missing")
        if not isinstance(link, h5py.HardLink):
            raise ValueError(f"{path} is a link, which is not followed")
        node = node[part]
    return node


def read_array(file: h5py.File, stream: BinaryIO, path: str) -> np.ndarray:
    def read(count: int, offset: int) -> bytes:
        stream.seek(offset)
        return stream.read(count)

    array = ChunkedArray.locate(file, path)
    return array.rows(read, 0, array.shape[0])


class _FileThatNeverFails(io.FileIO):
    """A file that keeps its first failure for later, and from then on drops whatever it is given."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        unwritten = memoryview(content).cast("B")
        size = len(unwritten)
        try:
            while unwritten and not self.failure:
                unwritten = unwritten[super().write(unwritten) :]
        except OSError as error:
            self.failure = OSError(error.errno, error.strerror)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or OSError(error.errno, error.strerror)
            return size or 0

    def raise_any_failure(self) -> None:
        if self.failure:
            raise self.failure


@dataclass(frozen=True)
class GrowingFile:
    """An HDF5 file that is being written on disk."""

    root: h5py.File
    raise_if_stopped: Callable[[], None]  # It raises the error of a failed write, or acts on a signal.

    def watching(self, blocks: Iterable[Item]) -> Iterator[Item]:
        """Yields the blocks, and stops after a failed write or a signal. Every loop that writes should use it."""
        for block in blocks:
            self.raise_if_stopped()
            yield block


@contextmanager
def writing_on_disk(path: Path, existing: bool = False, **options: Any) -> Iterator[GrowingFile]:
    """Writes an HDF5 file that is too large to build in memory. `options` are those of `h5py.File`.

    After a failed write, HDF5 cannot close its file and may crash the process. So it is never told of a failure, and
    no signal handler runs while it works. Both are raised afterwards, and the caller then removes the file.
    """
    with _FileThatNeverFails(path, "r+" if existing else "x+") as stream, postponing_stop_signals() as deliver_signals:

        def raise_if_stopped() -> None:
            deliver_signals()
            stream.raise_any_failure()

        try:
            with h5py.File(stream, "r+" if existing else "w", **options) as root:
                yield GrowingFile(root, raise_if_stopped)
        finally:
            # If HDF5 has tripped over something that was dropped, the failed write is the cause to report.
            stream.raise_any_failure()
