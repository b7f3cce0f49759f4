"""Turns info dicts, whose keys may come and go, into columns. Each key gets a mask of the steps that had it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollpack.collectors.settings import RecordSettings
from rollpack.common import trees
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.schema.spaces import Arrays, path_part
from rollpack.dataset.storage.episode_metadata import RESET_INFO
from rollpack.envs.rounding import BLURRED, float32_would_blur

INFO_REMEDY = "List the keys to store in record.infos"


@dataclass(frozen=True)
class InfoRules:
    """Which info keys are recorded, under what names and with what precision."""

    keys: frozenset[str] | None  # These top-level keys are kept. None keeps them all.
    reserved: frozenset[str]  # rollpack's own columns have these names under infos/.
    float_dtype: np.dtype

    @classmethod
    def of(cls, record: RecordSettings, layout: Layout) -> "InfoRules | None":
        """The rules for a recipe, or None if it records no infos."""
        if not record.infos:
            return None
        keys = None if isinstance(record.infos, bool) else frozenset(record.infos)
        own_columns = [path for path, column in layout.columns.items() if not column.is_info_key]
        own_paths = [path for path in own_columns if path.startswith("infos/")]
        return cls(keys, frozenset(path.split("/")[1] for path in own_paths), record.float_dtype)


class InfoLog:
    """One episode's infos."""

    def __init__(self, rules: InfoRules, reset_info: Any = None) -> None:
        self._rules = rules
        # The reset's info is kept apart from the columns, so it is no part of the episode's digest.
        kept = self._wanted(reset_info) if isinstance(reset_info, dict) else None
        self.metadata = {RESET_INFO: kept} if kept else {}
        self._steps = 0
        self._values: dict[trees.Keys, dict[int, Any]] = {}  # Each nested key has its values here, by step.

    def append(self, info: dict[str, Any]) -> None:
        for keys, value in trees.leaves_by_keys(self._wanted(info), branches=(dict,)).items():
            if value is not None:
                self._values.setdefault(keys, {})[self._steps] = value
        self._steps += 1

    def columns(self, is_replay: bool) -> tuple[Arrays, dict[str, Column]]:
        """The arrays, and what describes them. Both go by path."""
        arrays: Arrays = {}
        columns: dict[str, Column] = {}
        for keys, by_step in self._values.items():
            *parents, name = (self._stored_name(key, top_level=depth == 0) for depth, key in enumerate(keys))
            path = "/".join(["infos", *parents, name])
            mask_path = "/".join(["infos", *parents, f"_{name}"])
            present = self._as_array(path, list(by_step.values()), is_replay)
            if path in columns:
                raise ValueError(f"two info keys would both be stored as {path}. {INFO_REMEDY}")
            if not present.size:
                continue
            steps = list(by_step)
            columns[path] = Column(present.dtype, present.shape[1:], mask=mask_path)
            arrays[path] = columns[path].nulls(self._steps)
            arrays[path][steps] = present
            columns[mask_path] = Column(np.dtype(bool), mask=mask_path)
            arrays[mask_path] = np.zeros(self._steps, bool)
            arrays[mask_path][steps] = True
        return arrays, columns

    def _wanted(self, info: dict[str, Any]) -> dict[str, Any]:
        keys = self._rules.keys
        return info if keys is None else {key: value for key, value in info.items() if key in keys}

    def _stored_name(self, key: Any, top_level: bool) -> str:
        """The name of a key's column. Only a mask's may begin with an underscore, as in Gymnasium's vector envs."""
        name = path_part(str(key))
        unusable = not name or name.startswith("_") or (top_level and name in self._rules.reserved)
        return f"env_{name}" if unusable else name

    def _as_array(self, path: str, values: list[Any], is_replay: bool) -> np.ndarray:
        try:
            array = np.array(values)
        except ValueError:
            raise ValueError(f"{path} changes its shape from step to step. {INFO_REMEDY}") from None
        # NumPy also makes text of a mixture of text and numbers, so each value is looked at.
        if array.dtype.kind == "U" and all(np.asarray(value).dtype.kind == "U" for value in values):
            return np.char.encode(array, "utf-8")
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{path} holds neither numbers alone nor text alone. {INFO_REMEDY}")
        if array.dtype != np.float64 or self._rules.float_dtype == np.float64:
            return array
        if not is_replay and float32_would_blur(array):
            raise ValueError(f"{path} {BLURRED}")
        return array.astype(np.float32)
