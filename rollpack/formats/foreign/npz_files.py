"""Reads and writes the arrays of NumPy's .npz files a block at a time. NumPy itself holds each array whole."""

import math
import zipfile
from collections.abc import Iterable

import numpy as np
from numpy.lib import format as npy

from rollpack.errors import one_line
from rollpack.formats.foreign.rows import LazyRows

SUFFIX = ".npy"
_SKIP_BYTES = 2**22


class ZippedRows(LazyRows):
    """An array of an open .npz file. Read its rows in order, since going back unpacks it again from its start.

    A fault is a ValueError, with the rest of a sentence about the file.
    """

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._name = name
        try:
            self._stream = archive.open(name + SUFFIX)
            is_first_version = npy.read_magic(self._stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_by_column, dtype = read_header(self._stream)
        except Exception as error:
            raise ValueError(f"has {name} that cannot be read ({one_line(error)})") from error
        if dtype.hasobject:
            raise ValueError(f"has {name} as pickled objects, which are not loaded. Save it as an array of numbers")
        if is_by_column:
            raise ValueError(f"has {name} in Fortran order. Save np.ascontiguousarray of it instead")
        super().__init__(shape, dtype, self._read_rows)
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self._first_byte = self._stream.tell()
        self._end_byte = self._first_byte + math.prod(shape) * dtype.itemsize
        if self._end_byte != archive.getinfo(name + SUFFIX).file_size:
            raise ValueError(f"has {name} with more or fewer bytes than its shape, {shape}, calls for")

    def check_checksum(self) -> None:
        """Reads what is left of the array. A zip's checksum is compared only once the last byte has been read."""
        try:
            self._move_to(self._end_byte)
        except Exception as error:
            raise ValueError(f"has {self._name} that cannot be read ({one_line(error)})") from error

    def _read_rows(self, start: int, stop: int) -> np.ndarray:
        self._move_to(self._first_byte + start * self._row_bytes)
        content = self._stream.read((stop - start) * self._row_bytes)
        return np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])

    def _move_to(self, position: int) -> None:
        if position < self._stream.tell():
            self._stream.seek(0)
        # Seeking forwards may turn the checksum off, so the bytes on the way are read.
        for start in range(self._stream.tell(), position, _SKIP_BYTES):
            self._stream.read(min(_SKIP_BYTES, position - start))


def write_array(
    archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[np.ndarray]
) -> None:
    """Writes blocks of rows as one array."""
    header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    with archive.open(name + SUFFIX, "w", force_zip64=True) as stream:
        npy.write_array_header_1_0(stream, header)
        for block in blocks:
            encoded = np.char.encode(block, "utf-8") if block.dtype.kind == "U" else block
            stream.write(encoded.astype(dtype, copy=False).tobytes())
