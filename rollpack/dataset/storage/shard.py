"""Reads one shard."""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rollpack.common.counting import divide_rounding_up
from rollpack.common.documents import parse_json
from rollpack.dataset.schema.compatibility import check_format_version
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.storage import attempts, episode_metadata, files, hdf5
from rollpack.dataset.storage.episode_table import SHARD_FIELDS, first_rows, read_table
from rollpack.dataset.storage.hdf5 import ChunkedArray, ReadBytes
from rollpack.errors import DatasetError, RefusedError

_BLOCK_BYTES = 2**22


class DamagedShardError(DatasetError):
    """A shard is missing, altered or malformed."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        remedy = "Run the same `rollpack collect` again to make its episodes anew. If it was imported, import it again."
        if files.is_recent(self.path.name):
            remedy = "If the dataset was still being recorded, a larger shard has replaced this one, so load it again."
        return f"{self.path} {self.reason}. {remedy}"


@dataclass(frozen=True)
class ShardMetadata:
    """All that a shard holds apart from its columns."""

    header: Header
    versions: dict[str, str]
    table: np.ndarray
    attempts: np.ndarray
    not_reproducible: str | None  # It gives the cause, in the shard that marks a dataset so.

    def among_sources(self, names: list[str]) -> "ShardMetadata":
        """The same, with its tables' sources as positions among these sorted names. A dataset may have gained some."""
        if names == self.header.source_names:
            return self
        positions = np.searchsorted(names, self.header.source_names)
        table, tried = self.table.copy(), self.attempts.copy()
        table["source"], tried["source"] = positions[table["source"]], positions[tried["source"]]
        return replace(self, table=table, attempts=tried)


@functools.lru_cache(maxsize=1)
def _parsed_header(identity: bytes, *attributes: tuple[str, bytes]) -> Header:
    """Parses a header. It is cached, since a dataset's shards mostly say the same, and many sources are slow."""
    documents = {name: parse_json(content, f"the attribute {name}") for name, content in attributes}
    return Header.from_json({**documents, "identity": identity.decode()})


class Shard:
    """One file of episodes. The object holds no open file, so it may be pickled, forked and kept by the thousand."""

    def __init__(self, folder: Path, name: str, size: int | None = None, sha256: str | None = None) -> None:
        """Names a shard. `size` and `sha256` are what the manifest expects, if it lists the shard."""
        self.name = name
        self.folder = folder
        self.path = files.shard_path(folder, name)
        self.size = size
        named = files.SHARD_NAME.fullmatch(name)
        self.sha256 = sha256 or (named["sha256"] if named else None)
        self.trusted = False  # It becomes true once the checksum has been compared, or the user has waived that.
        self._located: dict[str, ChunkedArray | None] = {}

    def check_size(self) -> None:
        with self._errors_naming_the_shard():
            size = self.path.stat().st_size
            if not self.path.is_file():
                raise ValueError("it is not a regular file")
        if self.size is not None and size != self.size:
            fault = "truncated" if size < self.size else "altered"
            raise DamagedShardError(self.path, f"is {fault}: it has {size:,} bytes, not {self.size:,}")
        self.size = size

    def check_checksum(self) -> None:
        if self.trusted:
            return
        self.check_size()
        with self._errors_naming_the_shard():
            sha256 = files.sha256_of(self.path)
        if self.sha256 is not None and self.sha256 != sha256:
            raise DamagedShardError(self.path, "is altered: its SHA-256 is not the recorded one")
        self.sha256 = sha256
        self.trusted = True

    def read_metadata(self) -> ShardMetadata:
        with self._errors_naming_the_shard(), self.path.open("rb") as stream, hdf5.opened(stream) as file:
            check_format_version(int(file.attrs["format_version"]), self.path)
            names = ["origin" if "origin" in file.attrs else "recipe", "spaces", "columns"]
            header = _parsed_header(bytes(file.attrs["identity"]), *((name, bytes(file.attrs[name])) for name in names))
            table = read_table(file, stream, header.source_names, SHARD_FIELDS)
            table["row"] = np.arange(len(table))
            is_mark = "not_reproducible" in file.attrs
            cause = str(hdf5.read_attribute(file, "not_reproducible")["cause"]) if is_mark else None
            tried = attempts.read(file, stream, header.source_names)
            return ShardMetadata(header, hdf5.read_attribute(file, "versions"), table, tried, cause)

    def locate(self, path: str, column: Column) -> ChunkedArray | None:
        """Where a column's chunks lie in the file. It is None for an info key that no episode of this shard has."""
        if path not in self._located:
            self.check_checksum()
            with self._errors_naming_the_shard(), self.path.open("rb") as stream, hdf5.opened(stream) as file:
                if column.mask and path not in hdf5.read_attribute(file, "columns"):
                    self._located[path] = None
                else:
                    self._located[path] = _checked(ChunkedArray.locate(file, path), path, column)
        return self._located[path]

    @contextmanager
    def reading(self) -> Iterator[ReadBytes]:
        """Opens the file, and gives the function that a `ChunkedArray` reads it with."""
        with self._errors_naming_the_shard():
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                yield functools.partial(os.pread, descriptor)
            finally:
                os.close(descriptor)

    def read_rows(self, path: str, column: Column, start: int, stop: int) -> np.ndarray:
        array = self.locate(path, column)
        if array is None:
            return column.nulls(stop - start)
        with self.reading() as read:
            values = array.rows(read, start, stop)
        if values.dtype == column.dtype:
            return values
        # Another shard holds this column in a wider type. An info key's null may be NaN there, where here it is 0.
        values = values.astype(column.dtype)
        if column.mask:
            present = self.read_rows(column.mask, Column(np.dtype(bool)), start, stop)
            values[~present] = column.nulls(1)
        return values

    def read_episode(self, path: str, column: Column, episode: np.void) -> np.ndarray:
        """One column of the episode that this row of the episode table describes."""
        start = int(first_rows(column, episode))
        return self.read_rows(path, column, start, start + column.row_count(int(episode["length"])))

    def read_blocks(self, path: str, column: Column, start: int, stop: int) -> Iterator[np.ndarray]:
        """The same rows as `read_rows` gives, a few megabytes at a time."""
        chunk_rows = column.image_chunk or 1
        block_rows = max(1, _BLOCK_BYTES // (column.row_bytes * chunk_rows)) * chunk_rows
        for first in range(start, stop, block_rows):
            yield self.read_rows(path, column, first, min(first + block_rows, stop))

    def read_episode_blocks(self, path: str, column: Column, episode: np.void) -> Iterator[np.ndarray]:
        start = int(first_rows(column, episode))
        return self.read_blocks(path, column, start, start + column.row_count(int(episode["length"])))

    def read_episode_chunks(self, path: str, column: Column, episode: np.void) -> Iterator[bytes]:
        """The chunks of one episode's images, still compressed."""
        array = self.locate(path, column)
        assert array is not None, "only an info key can be absent"
        first = int(episode["obs_offset"]) // array.chunk_rows
        count = divide_rounding_up(int(episode["length"]) + 1, array.chunk_rows)
        with self.reading() as read:
            for offset, size in array.extents[first : first + count].tolist():
                yield read(size, offset)

    def read_episode_metadata(self, episode: np.void) -> bytes:
        """An episode's metadata as JSON, or nothing if it has none."""
        return self.read_metadata_of_episodes(int(episode["row"]), int(episode["row"]) + 1)[0]

    def read_metadata_of_episodes(self, first: int, stop: int) -> list[bytes]:
        """The same for the episodes in a range of rows."""
        if episode_metadata.ENDS not in self._located:
            self.check_checksum()
            with self._errors_naming_the_shard(), self.path.open("rb") as stream, hdf5.opened(stream) as file:
                for path in (episode_metadata.TEXT, episode_metadata.ENDS):
                    self._located[path] = ChunkedArray.locate(file, path) if "metadata" in file else None
        text, ends = self._located[episode_metadata.TEXT], self._located[episode_metadata.ENDS]
        if text is None or ends is None:
            return [b""] * (stop - first)
        with self.reading() as read:
            bounds = ends.rows(read, first - 1, stop).tolist() if first else [0, *ends.rows(read, 0, stop).tolist()]
            texts = text.rows(read, bounds[0], bounds[-1]).tobytes()
        return [texts[start - bounds[0] : end - bounds[0]] for start, end in itertools.pairwise(bounds)]

    @contextmanager
    def _errors_naming_the_shard(self) -> Iterator[None]:
        try:
            yield
        except RefusedError:
            raise
        except FileNotFoundError as error:
            raise DamagedShardError(self.path, "is missing") from error
        except OSError as error:
            raise DatasetError(f"Cannot read {self.path}: {error.strerror}.") from error
        except ValueError as error:
            raise DamagedShardError(self.path, f"is damaged: {error}") from error


def _checked(array: ChunkedArray, path: str, column: Column) -> ChunkedArray:
    # One shard may hold an info key in a narrower type than the whole dataset needs, and any column than a join does.
    is_narrower = array.dtype.kind in "fS" and array.dtype.kind == column.dtype.kind
    dtype_fits = np.can_cast(array.dtype, column.dtype) if column.mask or is_narrower else array.dtype == column.dtype
    if not dtype_fits or array.shape[1:] != column.shape:
        raise ValueError(f"{path} is {array.dtype}{list(array.shape)}, unlike its description")
    return array
