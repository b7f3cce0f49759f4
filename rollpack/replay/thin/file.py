"""The thin file itself, as docs/format.md describes it: a zip archive with a description and blocks of columns."""

import io
import json
import math
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from rollpack.common.documents import MAX_MANIFEST_BYTES, parse_json
from rollpack.dataset.schema.compatibility import check_format_version
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage import attempts, episode_table, files
from rollpack.dataset.storage.stored_dataset import StoredDataset, read_checked
from rollpack.errors import DatasetError, RefusedError, one_line
from rollpack.version import __version__

THIN_VERSION = 1
_CONTENTS = "thin.json"
_LEVEL = 9
_TABLE_FIELDS = ("source", "id", "seed", "length", "return", "terminated", "truncated", "success", "shard")
_DIGEST_BYTES = 32
_MOST_EPISODES = 2**27
_LARGEST_BLOCK_BYTES = 2**33


@dataclass(frozen=True)
class ThinDataset:
    """One dataset in a thin file. It holds no open file, so it can be sent to workers."""

    path: Path
    number: int  # This is its position in the file.
    stored: StoredDataset  # It has no shards. In its table, `shard` is the number of an episode's block.
    kept: dict[str, Column]  # The file has these columns.
    versions_by_source: dict[str, dict[str, str]]
    card: str | None  # It is there only if the dataset's owner had added to it.

    @property
    def has_states(self) -> bool:
        """Whether it has all that the simulator gave, apart from pixels."""
        return "rewards" in self.kept


def is_thin(path: Path) -> bool:
    """Whether it is a thin file. Only the first entry counts, so that one which is cut short is still known."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
    return start.startswith(b"PK") and _CONTENTS.encode() in start


class ThinWriter:
    """Writes the entries of a thin file's archive."""

    def __init__(self, archive: zipfile.ZipFile, tasks: list[str]) -> None:
        """A single dataset is the one task "". Each task's entries are numbered by its position."""
        self._archive = archive
        self._add(_CONTENTS, json.dumps({"thin_version": THIN_VERSION, "tasks": tasks}).encode())

    def add_block(self, number: int, block: int, arrays: Arrays, metadata: list[bytes]) -> None:
        """Adds a block. Each array has the rows of its episodes, one after the other."""
        self._add(f"{number}/{block}", _pack([arrays[path] for path in sorted(arrays)], b"\n".join(metadata)))

    def add_description(self, dataset: ThinDataset) -> None:
        stored = dataset.stored
        document = {
            **stored.header.to_json(),
            "versions": stored.versions,
            "digest": stored.digest,
            "episodes": len(stored.episodes),
            "kept": {path: column.to_json() for path, column in dataset.kept.items()},
            "versions_by_source": {
                name: stored.versions.index(each) for name, each in dataset.versions_by_source.items()
            },
            "card": dataset.card,
            "checked": stored.checked,
            "rejects": len(stored.rejects),
        }
        self._add(f"{dataset.number}/dataset.json", json.dumps(document).encode(), zipfile.ZIP_DEFLATED)
        digests = np.frombuffer(bytes.fromhex(stored.episodes["digest"].tobytes().decode()), np.uint8)
        fields = [stored.episodes[field] for field in _TABLE_FIELDS]
        self._add(f"{dataset.number}/episodes", _pack([*fields, digests.reshape(-1, _DIGEST_BYTES)]))
        if len(stored.rejects):
            self._add(f"{dataset.number}/rejects", _pack(stored.rejects[field] for field in attempts.FIELDS))

    def _add(self, name: str, content: bytes, compression: int = zipfile.ZIP_STORED) -> None:
        # An entry without a date makes the same dataset give the same file.
        self._archive.writestr(zipfile.ZipInfo(name), content, compression)


def read_thin(path: Path) -> dict[str, ThinDataset]:
    """The file's datasets, by task. A single one is the task ""."""
    with _opened(path) as archive:
        contents = _read_document(archive, _CONTENTS)
        if contents["thin_version"] > THIN_VERSION:
            raise RefusedError(
                f"{path} is a thin file of version {contents['thin_version']}, and rollpack {__version__} reads up to "
                f"version {THIN_VERSION}. Upgrade rollpack."
            )
        tasks = [str(task) for task in contents["tasks"]]
        for task in tasks if tasks != [""] else ():
            files.check_plain_name(task, path)
        if not tasks:
            raise ValueError("it lists no dataset")
        return {task: _read_dataset(archive, path.absolute(), number) for number, task in enumerate(tasks)}


def _read_dataset(archive: zipfile.ZipFile, path: Path, number: int) -> ThinDataset:
    document = _read_document(archive, f"{number}/dataset.json")
    check_format_version(document["format_version"], path)
    header, count = Header.from_json(document), document["episodes"]
    if not 0 < count <= _MOST_EPISODES:
        raise ValueError(f"it claims {count} episodes")
    forms = [(episode_table.EPISODE[field], (count,)) for field in _TABLE_FIELDS]
    (*fields, digests), _ = _unpack(
        archive.read(f"{number}/episodes"), [*forms, (np.dtype("u1"), (count, _DIGEST_BYTES))]
    )
    table = np.zeros(count, episode_table.EPISODE)
    for field, values in zip(_TABLE_FIELDS, fields, strict=True):
        table[field] = values
    table["digest"] = np.frombuffer(digests.tobytes().hex().encode(), "S64")
    made_with = [dict(each) for each in document["versions"]]
    rejects = _read_rejects(archive, number, document.get("rejects", 0))
    stored = StoredDataset(header, [], made_with, table, complete=True, checked=read_checked(document), rejects=rejects)
    if stored.digest != document["digest"] or (table["length"] < 1).any() or (np.diff(table["shard"]) < 0).any():
        raise ValueError("its table of episodes does not match its digest")
    kept = {name: Column.from_json(column) for name, column in document["kept"].items()}
    versions = {name: stored.versions[document["versions_by_source"][name]] for name in header.source_names}
    return ThinDataset(
        path, number, stored, kept, versions, None if document["card"] is None else str(document["card"])
    )


def _read_rejects(archive: zipfile.ZipFile, number: int, count: int) -> np.ndarray:
    if not count:
        return attempts.no_attempts()
    forms = [(attempts.ATTEMPT[field], (count,)) for field in attempts.FIELDS]
    fields, _ = _unpack(archive.read(f"{number}/rejects"), forms)
    return np.asarray(np.rec.fromarrays(fields, dtype=attempts.ATTEMPT), attempts.ATTEMPT)


class ThinReader:
    """Gives the columns that a thin file has kept, as a `ColumnReader` gives those of shards."""

    def __init__(self, dataset: ThinDataset) -> None:
        self._dataset = dataset
        self.table = dataset.stored.episodes
        self.source_names = dataset.stored.header.source_names
        self.layout = Layout(dataset.stored.layout.observation_space, dataset.stored.layout.action_space, dataset.kept)
        self._steps_before = np.cumsum(self.table["length"]) - self.table["length"]
        self._block_numbers = np.ascontiguousarray(self.table["shard"])
        self._latest_blocks: dict[int, tuple[Arrays, list[bytes]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ThinReader, (self._dataset,)

    def as_stored(self, path: str, row: int) -> np.ndarray:
        first_row, (arrays, _) = self._block_of(row)
        column = self.layout.columns[path]
        start = self._steps_before[row] - self._steps_before[first_row] + (row - first_row if column.extra_row else 0)
        return arrays[path][start : start + column.row_count(self.table["length"][row])].copy()

    def metadata(self, row: int) -> bytes:
        first_row, (_, metadata) = self._block_of(row)
        return metadata[row - first_row]

    def _block_of(self, row: int) -> tuple[int, tuple[Arrays, list[bytes]]]:
        """The row of the block's first episode, and the block."""
        block = int(self._block_numbers[row])
        first_row, end_row = self._block_numbers.searchsorted([block, block + 1]).tolist()
        if block not in self._latest_blocks:
            # Two are kept, since the episodes that a worker has running often lie on both sides of a boundary.
            self._latest_blocks = dict(list(self._latest_blocks.items())[-1:])
            self._latest_blocks[block] = self._read_block(block, self.table["length"][first_row:end_row])
        return first_row, self._latest_blocks[block]

    def _read_block(self, block: int, lengths: np.ndarray) -> tuple[Arrays, list[bytes]]:
        columns = dict(sorted(self.layout.columns.items()))
        forms = [(column.dtype, (int(column.row_count(lengths).sum()), *column.shape)) for column in columns.values()]
        with _opened(self._dataset.path) as archive:
            arrays, rest = _unpack(archive.read(f"{self._dataset.number}/{block}"), forms)
            metadata = rest.split(b"\n")
            if len(metadata) != len(lengths):
                raise ValueError(f"block {block} does not have the episodes that the table lists")
        return dict(zip(columns, arrays, strict=True)), metadata


def check_checksums(path: Path) -> None:
    with _opened(path) as archive:
        damaged = archive.testzip()
        if damaged:
            raise ValueError(f"its entry {damaged} fails its checksum")


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                limit = _LARGEST_BLOCK_BYTES if entry.compress_type == zipfile.ZIP_STORED else MAX_MANIFEST_BYTES
                if entry.file_size > limit:
                    raise ValueError(f"its entry {entry.filename} is larger than any that rollpack writes")
            yield archive
    except RefusedError:
        raise
    except Exception as error:  # The archive, its JSON and its compression each have errors of their own.
        raise DatasetError(f"{path} is damaged, or was cut short ({one_line(error)}). Get a new copy.") from error


def _read_document(archive: zipfile.ZipFile, name: str) -> dict[str, Any]:
    return parse_json(archive.read(name), name)


def _pack(arrays: Iterable[np.ndarray], rest: bytes = b"") -> bytes:
    """Bytes are regrouped by their place in a number and then in a row, since neighbours in time are most alike."""
    compressor = zstandard.ZstdCompressor(_LEVEL).compressobj()
    pieces = []
    for array in arrays:
        planes = np.ascontiguousarray(array).view(np.uint8).reshape(len(array), -1, array.itemsize).T
        for plane in planes if array.dtype.kind != "S" else [planes]:
            # Ending a block gives each plane a code of its own. A float's exponent is far less random than the rest.
            pieces += [compressor.compress(plane.tobytes()), compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*pieces, compressor.compress(rest), compressor.flush()])


def _unpack(content: bytes, forms: Sequence[tuple[np.dtype, tuple[int, ...]]]) -> tuple[list[np.ndarray], bytes]:
    """The arrays of these dtypes and shapes, and the bytes that follow them."""
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in forms]
    if sum(sizes) > _LARGEST_BLOCK_BYTES:
        raise ValueError("it claims a block that is larger than any that rollpack writes")
    stream = io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(content))
    arrays = []
    for (dtype, shape), size in zip(forms, sizes, strict=True):
        planes = np.frombuffer(stream.read(size), np.uint8).reshape(dtype.itemsize, math.prod(shape[1:]), shape[0])
        arrays.append(np.ascontiguousarray(planes.T).view(dtype).reshape(shape))
    return arrays, stream.read(4 * MAX_MANIFEST_BYTES)
