"""Reads an episode's columns from LeRobot's Parquet tables, a few rows at a time."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rollpack.common.documents import refuse_lfs_pointer
from rollpack.dataset.storage import files
from rollpack.errors import InputError, import_extra, one_line
from rollpack.formats.foreign import rows
from rollpack.formats.foreign.rows import LazyRows, Rows

_BUFFER_BYTES = 2**20
_MOST_ROWS_PER_BATCH = 4096
_PICTURES_PER_BATCH = 8


def require_file(path: Path) -> None:
    """Raises ValueError if a file is missing, or if only its Git LFS pointer is there."""
    if not path.is_file():
        raise ValueError(f"needs {path}, which is missing")
    with path.open("rb") as file:
        try:
            refuse_lfs_pointer(file.read(100), path)
        except InputError as error:
            raise ValueError(f"cannot be read: {error}".removesuffix(".")) from None


def open_table(path: Path, metadata: Any = None) -> Any:
    parquet = import_extra("pyarrow.parquet", "lerobot", "Reading a LeRobot dataset")
    require_file(path)
    try:
        # Without a buffer's size, a whole row group would be read at once.
        return parquet.ParquetFile(path.absolute(), metadata=metadata, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"needs {path}, which cannot be read ({one_line(error)})") from error


def tables_in(folder: Path, *parts: str) -> list[Path]:
    """The Parquet files in the chunks of one of a dataset's folders."""
    found = sorted(files.inside(folder, *parts).glob("*/[!.]*.parquet"))
    return [files.inside(folder, *path.relative_to(folder).parts) for path in found]


class Table:
    """One file of frames. Going through its episodes in order reads each column once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_table(path) as file:
            self._metadata, self._schema = file.metadata, file.schema_arrow
            if "episode_index" not in self._schema.names:
                raise ValueError(f"needs {path}, which has no column episode_index")
            self.episodes = _rows_by_episode(file)
        self._cursors: dict[str, _Cursor] = {}

    @property
    def column_names(self) -> list[str]:
        return [name for name in self._schema.names if not name.startswith("__index_level_")]

    def holds_pictures(self, name: str) -> bool:
        return "bytes" in _field_names(self._schema.field(name).type)

    def holds_records(self, name: str) -> bool:
        """Whether a column has fields within its rows, as LeRobot's columns of language do."""
        return bool(_field_names(self._schema.field(name).type)) and not self.holds_pictures(name)

    def array(self, name: str, span: range) -> Rows:
        """These rows of a column of numbers, text or pictures."""
        convert = _decoded_pictures if self.holds_pictures(name) else rows.from_arrow
        cursor = self._cursor(name)
        first = convert(next(cursor.pieces(span.start, span.start + 1)), name)

        def read(start: int, stop: int) -> np.ndarray:
            parts = [convert(piece, name) for piece in cursor.pieces(span.start + start, span.start + stop)]
            if any(part.shape[1:] != first.shape[1:] or part.dtype != first.dtype for part in parts):
                raise ValueError("its shape or its type changes from step to step")
            return np.concatenate([first[:0], *parts])

        return LazyRows((len(span), *first.shape[1:]), first.dtype, read)

    def changes(self, name: str, span: range) -> list[dict[str, Any]]:
        """These rows of a column of records, as the steps at which it takes a new value."""
        values = (value for piece in self._cursor(name).pieces(span.start, span.stop) for value in piece.to_pylist())
        found, latest = [], None
        for step, value in enumerate(values):
            text = json.dumps(value, default=str)  # Unlike the values, two such texts are equal if they hold NaN.
            if text != latest:
                found.append({"step": step, "value": value})
            latest = text
        return found

    def _cursor(self, name: str) -> "_Cursor":
        if name not in self._cursors:
            # pyarrow keeps the size of a batch with the open file, so each column opens the file for itself.
            file = open_table(self.path, self._metadata)
            is_large = bool(_field_names(self._schema.field(name).type))
            self._cursors[name] = _Cursor(file, name, _PICTURES_PER_BATCH if is_large else _rows_per_batch(file, name))
        return self._cursors[name]


class _Cursor:
    """Goes forward through one column, and holds one batch of it. To go back, it begins a row group again."""

    def __init__(self, file: Any, name: str, rows_per_batch: int) -> None:
        self._file = file
        self._name = name
        self._rows_per_batch = rows_per_batch
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        self._group_starts = np.cumsum([0, *sizes])
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = None
        self._held = range(0)  # These are the rows of the batch.
        self._group = range(0)  # These are the rows of the row group that it is from.

    def pieces(self, start: int, stop: int) -> Iterator[Any]:
        """Arrow arrays that together hold these rows."""
        while start < stop:
            if start not in self._group or start < self._held.start:
                self._begin_group_of(start)
            while start not in self._held:
                batch = next(self._batches).column(0)
                # Where `datasets` has been imported, a matrix comes as its own type, which wraps lists of lists.
                self._batch = getattr(batch, "storage", batch)
                self._held = range(self._held.stop, self._held.stop + len(batch))
            piece = self._batch[start - self._held.start : stop - self._held.start]
            yield piece
            start += len(piece)

    def _begin_group_of(self, row: int) -> None:
        group = int(np.searchsorted(self._group_starts, row, "right")) - 1
        self._group = range(self._group_starts[group], self._group_starts[group + 1])
        self._held = range(self._group.start, self._group.start)
        self._batches = self._file.iter_batches(self._rows_per_batch, [group], [self._name], use_threads=False)


def _rows_by_episode(file: Any) -> dict[int, range]:
    spans: dict[int, range] = {}
    row = 0
    for batch in file.iter_batches(columns=["episode_index"], use_threads=False):
        indices = rows.from_arrow(batch.column(0), "episode_index").ravel()
        for run in np.split(indices, np.flatnonzero(np.diff(indices)) + 1):
            earlier = spans.get(int(run[0]), range(row, row))
            if earlier.stop != row:
                raise ValueError(f"is in a table that has the rows of episode {run[0]} in more than one place")
            row += len(run)
            spans[int(run[0])] = range(earlier.start, row)
    return spans


def _rows_per_batch(file: Any, name: str) -> int:
    """As many rows as fill the buffer. A row of numbers may be as large as a depth map."""
    first = next(file.iter_batches(1, columns=[name], use_threads=False))
    return max(1, min(_BUFFER_BYTES // max(first.nbytes, 1), _MOST_ROWS_PER_BATCH))


def _field_names(arrow_type: Any) -> list[str]:
    """The fields of a struct, or of the structs in a list. Any other type has none."""
    while hasattr(arrow_type, "value_type"):
        arrow_type = arrow_type.value_type
    return [field.name for field in arrow_type] if str(arrow_type).startswith("struct") else []


def _decoded_pictures(cells: Any, name: str) -> np.ndarray:
    pictures = []
    for content in cells.field("bytes").to_pylist():
        if content is None:
            raise ValueError(f"has {name} with a picture that is not in its table")
        with Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "TIFF"]) as picture:
            pictures.append(np.asarray(picture))
    return np.stack(pictures)
