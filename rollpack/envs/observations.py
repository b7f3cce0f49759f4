"""Keeps what environments give, which they may change afterwards, and holds observations to their spaces."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Space
from rollpack.envs.rounding import RoundingWatch, is_large
from rollpack.errors import LaneError


class LaneObservations:
    """Each lane's latest observation, in the dtypes that it is stored in."""

    def __init__(self, space: Space, lanes: int, watch_rounding: bool) -> None:
        self._rounding = RoundingWatch() if watch_rounding else None
        self._keys = spaces.keys_by_path(space, "observations")
        self.arrays = {
            path: np.zeros((lanes, *spec.shape), spec.dtype)
            for path, spec in spaces.specs_by_path(space, "observations").items()
        }
        # An array of this dtype and shape needs no further check.
        self.usual_forms = {
            path: (kept.dtype, kept.shape[1:]) for path, kept in self.arrays.items() if kept.dtype.kind != "S"
        }

    def begin(self, lane: int, observation: Any) -> Arrays:
        """Keeps an episode's first observation, and gives a copy of it by column path."""
        if self._rounding:
            self._rounding.begin(lane)
        self.keep(lane, observation)
        return {path: np.array(values[lane]) for path, values in self.arrays.items()}

    def end(self, lanes: np.ndarray, terminated: np.ndarray, truncated: np.ndarray) -> None:
        """Raises LaneError if float32 has blurred an episode that has just ended."""
        if self._rounding:
            for lane in lanes[terminated | truncated].tolist():
                self._rounding.check(lane)

    def of(self, lanes: np.ndarray) -> Arrays:
        return {path: values.take(lanes, axis=0) for path, values in self.arrays.items()}

    def keep(self, lane: int, observation: Any) -> None:
        for path, keys in self._keys.items():
            self._keep_leaf(lane, path, trees.value_at(observation, keys) if keys else observation)

    def keep_rows(self, lanes: np.ndarray, batch: Any, instead: Mapping[int, Any]) -> None:
        """Keeps these lanes' rows of a batch of observations, or whatever `instead` has for a lane."""
        replaced = [lane for lane in lanes.tolist() if lane in instead] if instead else []
        lanes = np.setdiff1d(lanes, replaced) if replaced else lanes
        for lane in replaced:
            self.keep(lane, instead[lane])
        for path, keys in self._keys.items():
            rows, kept = trees.value_at(batch, keys), self.arrays[path]
            if type(rows) is np.ndarray and rows.shape == kept.shape and _needs_no_check(rows, kept.dtype):
                kept[lanes] = rows[lanes]
            else:
                for lane in lanes.tolist():
                    self._keep_leaf(lane, path, rows[lane])

    def _keep_leaf(self, lane: int, path: str, value: Any) -> None:
        kept = self.arrays[path]
        if type(value) is np.ndarray and (value.dtype, value.shape) == self.usual_forms.get(path):
            kept[lane] = value
            return
        if kept.dtype.kind == "S":
            kept[lane] = _encoded(value, kept.itemsize, lane, path)
            return
        given = np.asarray(value)
        if given.shape != kept.shape[1:]:
            raise LaneError(lane, f"{path} has shape {given.shape}, but its space says {kept.shape[1:]}")
        try:
            with np.errstate(over="raise"):
                kept[lane] = given
        except FloatingPointError:
            raise LaneError(lane, f"{path} has values too large for {kept.dtype}. Set record.float64") from None
        if self._rounding and given.dtype == np.float64 and kept.dtype == np.float32:
            self._rounding.note(lane, path, given)
        if kept.dtype.kind != "f" and given.dtype != kept.dtype and (kept[lane] != given).any():
            raise LaneError(lane, f"{path} has values that its space's dtype, {kept.dtype}, cannot hold")


def _needs_no_check(rows: np.ndarray, dtype: np.dtype) -> bool:
    return rows.dtype == dtype or (rows.dtype == np.float64 and dtype == np.float32 and not is_large(rows))


def _encoded(text: Any, most_bytes: int, lane: int, path: str) -> bytes:
    if not isinstance(text, str):
        raise LaneError(lane, f"{path} is {text!r:.80}, but its space says text")
    content = text.encode()
    if len(content) > most_bytes:
        raise LaneError(lane, f"{path} has a text of {len(content):,} bytes, and there is room for {most_bytes:,}")
    if content.endswith(b"\0"):
        raise LaneError(lane, f"{path} has a text that ends in a zero byte, which cannot be stored")
    return content


def copy_of_info(info: Any) -> Any:
    """An info dict that stays as it is, whatever the environment changes at its next step."""
    return trees.map_leaves(_copy_if_mutable, info, branches=(dict,))


def _copy_if_mutable(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, np.ndarray | list | tuple) else value
