"""Reads one shard."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollpack.dataset import files, hdf5
from rollpack.dataset.hdf5 import StoredArray
from rollpack.dataset.header import JSON_FIELDS, Header, check_version
from rollpack.dataset.layout import Column
from rollpack.dataset.table import SHARD_FIELDS, read_table
from rollpack.errors import DatasetError, RefusedError

_CHECKSUM_IN_NAME = re.compile(r"\d+-([0-9a-f]{64})\.h5")


class DamagedShardError(DatasetError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}. Run the same `rollpack collect` again to make its episodes anew."


@dataclass(frozen=True)
class Contents:
    header: Header
    versions: dict[str, str]
    table: np.ndarray


class Shard:
    """Holds no open file, so it may be pickled, forked and kept by the thousand."""

    def __init__(self, folder: Path, name: str, size: int | None = None, sha256: str | None = None) -> None:
        """`size` and `sha256` are what the manifest expects, if it lists the shard."""
        self.name = name
        self.path = files.inside(folder, files.SHARDS, name)
        named = _CHECKSUM_IN_NAME.fullmatch(name)
        self.size, self.sha256 = size, sha256 or (named[1] if named else None)
        self.trusted = False  # true once the checksum has been compared, or waived
        self._arrays: dict[str, StoredArray | None] = {}

    @contextmanager
    def _blame(self) -> Iterator[None]:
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

    def check_size(self) -> None:
        with self._blame():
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
        with self._blame():
            sha256 = files.sha256_of(self.path)
        if self.sha256 not in (None, sha256):
            raise DamagedShardError(self.path, "is altered: its SHA-256 is not the recorded one")
        self.sha256, self.trusted = sha256, True

    def contents(self) -> Contents:
        with self._blame(), self.path.open("rb") as stream, hdf5.opened(stream) as file:
            check_version(int(file.attrs["format_version"]), self.path)
            fields = {field: hdf5.read_attribute(file, field) for field in JSON_FIELDS}
            header = Header.from_json({**fields, "identity": bytes(file.attrs["identity"]).decode()})
            table = read_table(file, stream, header.sources, SHARD_FIELDS)
            table["row"] = np.arange(len(table))
            return Contents(header, hdf5.read_attribute(file, "versions"), table)

    def stored(self, path: str, column: Column) -> StoredArray | None:
        """None for an info key that no episode of this shard has."""
        if path not in self._arrays:
            self.check_checksum()
            with self._blame(), self.path.open("rb") as stream, hdf5.opened(stream) as file:
                absent = column.mask and path not in hdf5.read_attribute(file, "columns")
                stored = None if absent else StoredArray.locate(file, path)
                if stored is not None:
                    fits = np.can_cast(stored.dtype, column.dtype) if column.mask else stored.dtype == column.dtype
                    if not fits or stored.shape[1:] != column.shape:
                        raise ValueError(f"{path} is {stored.dtype}{list(stored.shape)}, unlike its description")
                self._arrays[path] = stored
        return self._arrays[path]

    @contextmanager
    def reading(self) -> Iterator[Callable[[int, int], bytes]]:
        """The function that `StoredArray` reads with."""
        with self._blame():
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                yield functools.partial(os.pread, descriptor)
            finally:
                os.close(descriptor)

    def rows(self, path: str, column: Column, start: int, stop: int) -> np.ndarray:
        stored = self.stored(path, column)
        if stored is None:
            return column.nulls(stop - start)
        with self.reading() as read:
            values = stored.rows(read, start, stop)
        if values.dtype != column.dtype:
            values = values.astype(column.dtype)
            values[~self.rows(column.mask, Column(np.dtype(bool)), start, stop)] = column.nulls(1)
        return values

    def episode(self, path: str, column: Column, episode: np.void) -> np.ndarray:
        start = int(first_rows(column, episode))
        return self.rows(path, column, start, start + int(episode["length"]) + column.extra_row)


def first_rows(column: Column, episodes: np.ndarray | np.void) -> np.ndarray:
    """Where rows of the episode table begin in a column of their shards."""
    if column.image_chunk:
        return episodes["obs_offset"]
    return episodes["step_offset"] + episodes["row"] if column.extra_row else episodes["step_offset"]
