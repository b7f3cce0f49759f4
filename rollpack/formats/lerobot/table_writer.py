"""Writes LeRobot's numbered Parquet files. The videos are numbered in the same way."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.errors import import_extra

FILES_PER_CHUNK = 1000
TABLE_MEGABYTES = 100
NUMBERED_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
# Until a file is closed, its writer holds about a kilobyte for each column of each row group.
_MOST_COLUMN_CHUNKS = 20_000


def import_arrow() -> Any:
    """pyarrow, with its module `parquet`."""
    import_extra("pyarrow.parquet", "lerobot", "Writing LeRobot's format")
    return import_extra("pyarrow", "lerobot", "Writing LeRobot's format")


def place_of(number: int) -> dict[str, int]:
    """The chunk of the file with this running number, and its position in that chunk."""
    return {"chunk_index": number // FILES_PER_CHUNK, "file_index": number % FILES_PER_CHUNK}


def new_file(folder: Path, number: int, suffix: str) -> Path:
    path = folder / (NUMBERED_FILE.format(**place_of(number)) + suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


class TableFiles:
    """The Parquet files under one folder. Columns are arrays with a row for each row of the table."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number = 0
        self._writer: Any = None
        self._column_chunks = 0

    def next_place(self) -> dict[str, int]:
        """Says in which file the next rows will be. Only this call moves on to a new one."""
        if self._writer is not None:
            is_large = self._path.stat().st_size >= TABLE_MEGABYTES * 2**20
            if is_large or self._column_chunks >= _MOST_COLUMN_CHUNKS:
                self.close()
                self._number += 1
        return place_of(self._number)

    def write(self, columns: dict[str, np.ndarray]) -> None:
        """Adds one row group."""
        pyarrow = import_arrow()
        table = pyarrow.table({key: _as_arrow(values) for key, values in columns.items()})
        if self._writer is None:
            self._path = new_file(self._folder, self._number, ".parquet")
            self._writer = pyarrow.parquet.ParquetWriter(self._path, table.schema)
            self._column_chunks = 0
        self._writer.write_table(table)
        self._column_chunks += len(columns)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


def write_tasks(texts: list[str], path: Path) -> None:
    """LeRobot reads this table with pandas, and takes the texts from its index."""
    pyarrow = import_arrow()
    columns = [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
        for name, pandas_type, numpy_type in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ]
    for_pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    table = pyarrow.table({"task_index": np.arange(len(texts)), "task": texts})
    pyarrow.parquet.write_table(table.replace_schema_metadata({"pandas": json.dumps(for_pandas)}), path)


def _as_arrow(values: np.ndarray) -> Any:
    """An array as nested lists, with a level for each axis after the first."""
    pyarrow = import_arrow()
    flat = values.ravel()
    array = pyarrow.array(flat.tolist(), pyarrow.string()) if flat.dtype.kind in "OUT" else pyarrow.array(flat)
    for axis in reversed(range(1, values.ndim)):
        starts = np.arange(math.prod(values.shape[:axis]) + 1, dtype=np.int32) * values.shape[axis]
        array = pyarrow.ListArray.from_arrays(starts, array)
    return array
