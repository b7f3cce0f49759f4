"""Copies observations and actions as bytes, since their owners may write to them again. Every step pays for this."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Space, Spec
from rollpack.errors import InputError, one_line


class Packer:
    """Turns the values of one space into bytes, one at a time, and many of those back into arrays at once."""

    def __init__(self, space: Space, root: str, lanes: int | None) -> None:
        """With `lanes`, each value is a batch with a row for each."""
        self._specs = spaces.specs_by_path(space, root)
        self._keys = spaces.keys_by_path(space, root)
        self._batch_shape = () if lanes is None else (lanes,)
        self._record = np.dtype([(path, spec.dtype, (lanes or 1, *spec.shape)) for path, spec in self._specs.items()])
        # The format lets other values leave their bounds, but not discrete actions.
        self._bounded = {path for path, spec in self._specs.items() if root == "actions" and not spec.continuous}
        self._ready_form = None  # An array of this dtype and shape needs no check and no conversion.
        if isinstance(space, Spec) and not self._bounded:
            self._ready_form = space.dtype, self._batch_shape + space.shape
        self._pack_integer = functools.lru_cache(maxsize=256)(self._pack_any)

    def pack(self, value: Any) -> bytes:
        if type(value) is np.ndarray and (value.dtype, value.shape) == self._ready_form:
            return value.tobytes()
        return self._pack_integer(value) if isinstance(value, (int, np.integer)) else self._pack_any(value)

    def unpack(self, values: Sequence[bytes]) -> Arrays:
        """Arrays whose first axis is for the values, and whose second is for the lanes."""
        records = np.frombuffer(b"".join(values), self._record)
        return {path: records[path] for path in self._specs}

    def _pack_any(self, value: Any) -> bytes:
        parts = []
        for path, spec in self._specs.items():
            try:
                array = np.asarray(trees.value_at(value, self._keys[path]))
                array = _converted(array, spec, self._batch_shape + spec.shape)
                if path in self._bounded and not spec.in_bounds(array):
                    raise ValueError(f"{array.tolist()!r:.80} lies outside that")
            except (ValueError, TypeError, LookupError, RuntimeError) as error:
                fault = error if type(error) is ValueError else one_line(error)
                raise InputError(f"Cannot record {path}, whose space is {spaces.describe(spec)}: {fault}.") from error
            parts.append(array.tobytes())
        return b"".join(parts)


def _converted(array: np.ndarray, spec: Spec, shape: tuple[int, ...]) -> np.ndarray:
    """The array with the dtype of its space. Floats are rounded to that, as in any vector environment."""
    if array.shape != shape and array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"it has the shape {list(array.shape)}, and not {list(shape)}")
    array = array.reshape(shape)
    if array.dtype == spec.dtype:
        return array
    if spec.kind == "Text":
        array = np.char.encode(array.astype(str), "utf-8")
    elif array.dtype.kind not in "biuf":
        raise ValueError(f"{array.tolist()!r:.80} is not made of numbers")
    if spec.continuous:
        return array.astype(spec.dtype)
    with np.errstate(invalid="ignore"):
        converted = array.astype(spec.dtype)
    if not np.array_equal(converted, array):
        raise ValueError(f"{array.tolist()!r:.80} does not fit in that")
    return converted
