"""Copies observations and actions into arrays of their spaces' form, since their owners may write to them again."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Space, Spec
from rollpack.errors import InputError, one_line


class Copier:
    """Copies the values of one space. Each array that it gives has a row for each lane."""

    def __init__(self, space: Space, root: str, lanes: int | None) -> None:
        """Without `lanes`, it takes single values, and gives one row."""
        specs = spaces.specs_by_path(space, root)
        self._leaves = [(path, keys, specs[path]) for path, keys in spaces.keys_by_path(space, root).items()]
        self._batch_shape = () if lanes is None else (lanes,)

    def __call__(self, value: Any) -> Arrays:
        arrays = {}
        for path, keys, spec in self._leaves:
            try:
                array = np.asarray(trees.value_at(value, keys))
                if array.dtype == spec.dtype and array.shape == self._batch_shape + spec.shape:
                    array = array.copy()
                else:
                    array = _converted(array, spec, self._batch_shape + spec.shape)
            except (ValueError, TypeError, LookupError, RuntimeError) as error:
                fault = error if type(error) is ValueError else one_line(error)
                raise InputError(f"Cannot record {path}, whose space is {spaces.describe(spec)}: {fault}.") from error
            arrays[path] = array if self._batch_shape else array[None]
        return arrays


def _converted(array: np.ndarray, spec: Spec, shape: tuple[int, ...]) -> np.ndarray:
    """A copy with the dtype of the space. Floats are rounded to that, as in any vector environment."""
    if array.shape != shape and array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"it has the shape {list(array.shape)}, and not {list(shape)}")
    if spec.kind == "Text":
        array = np.char.encode(array.astype(str), "utf-8")
    elif array.dtype.kind not in "biuf":
        raise ValueError(f"{array.tolist()!r:.80} is not made of numbers")
    if spec.continuous:
        return array.astype(spec.dtype).reshape(shape)
    with np.errstate(invalid="ignore"):
        copy = array.astype(spec.dtype)
    if not np.array_equal(copy, array):
        raise ValueError(f"{array.tolist()!r:.80} does not fit in that")
    return copy.reshape(shape)


def value_of_lane(batch: Any, lane: int) -> Any:
    """One lane's part of a batch, which is a sequence of values or else a dict of batches."""
    if isinstance(batch, Mapping):
        return {key: value_of_lane(child, lane) for key, child in batch.items()}
    return batch[lane]
