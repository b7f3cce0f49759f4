"""Lets one function serve NumPy's arrays and torch's tensors, which share most of their names and operators."""

import functools
import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # It is a NumPy array or a torch tensor.


def library_of(array: Array) -> Any:
    """The module `numpy` or `torch`. It never imports torch, since whoever made a tensor has done that."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def dtype_name(array: Array) -> str:
    return _name_of(array.dtype)


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" if library_of(array) is np else array.is_floating_point()


def cast(array: Array, dtype: str) -> Array:
    """It returns the array itself if that has the dtype already."""
    return array.astype(dtype, copy=False) if library_of(array) is np else array.to(getattr(library_of(array), dtype))


def numbers(values: Any) -> list[int]:
    """Axes or sizes as a list, whether they were an operator's input or its attribute."""
    return list(values) if isinstance(values, list | range) else values.reshape(-1).tolist()
