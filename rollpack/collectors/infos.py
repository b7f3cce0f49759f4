"""Turns info dicts, whose keys may come and go, into columns with a null value and a mask."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollpack.dataset.layout import Column, Layout
from rollpack.dataset.spaces import Arrays, path_part

_REMEDY = "List the keys to store in record.infos"


@dataclass(frozen=True)
class InfoRules:
    keys: frozenset[str] | None  # the top-level keys to keep, or None for all
    reserved: frozenset[str]  # names under infos/ that rollpack's own columns have
    float_dtype: np.dtype

    @classmethod
    def of(cls, choice: bool | list[str], layout: Layout, float_dtype: np.dtype) -> "InfoRules | None":
        own = [path for path, column in layout.columns.items() if path.startswith("infos/") and not column.mask]
        keys = None if isinstance(choice, bool) else frozenset(choice)
        return cls(keys, frozenset(path.split("/")[1] for path in own), float_dtype) if choice else None


class InfoLog:
    """One episode's infos."""

    def __init__(self, rules: InfoRules) -> None:
        self._rules = rules
        self._steps = 0
        self._values: dict[tuple[Any, ...], dict[int, Any]] = {}

    def append(self, info: dict[str, Any]) -> None:
        for key, value in info.items():
            if self._rules.keys is None or key in self._rules.keys:
                self._note((key,), value)
        self._steps += 1

    def _note(self, keys: tuple[Any, ...], value: Any) -> None:
        if isinstance(value, dict):
            for key, child in value.items():
                self._note((*keys, key), child)
        elif value is not None:
            self._values.setdefault(keys, {})[self._steps] = value

    def columns(self) -> tuple[Arrays, dict[str, Column]]:
        arrays: Arrays = {}
        columns: dict[str, Column] = {}
        for keys, by_step in self._values.items():
            parts = [self._part(key, top=depth == 0) for depth, key in enumerate(keys)]
            path, mask = ("/".join(["infos", *parts[:-1], prefix + parts[-1]]) for prefix in ("", "_"))
            present = self._array(path, list(by_step.values()))
            if path in columns:
                raise ValueError(f"two info keys would both be stored as {path}. {_REMEDY}")
            if present.size:
                columns[path] = Column(present.dtype, present.shape[1:], mask=mask)
                columns[mask] = Column(np.dtype(bool), mask=mask)
                for each, values in ((path, present), (mask, True)):
                    arrays[each] = columns[each].nulls(self._steps)
                    arrays[each][list(by_step)] = values
        return arrays, columns

    def _part(self, key: Any, top: bool) -> str:
        """Masks begin with an underscore, as in Gymnasium's vector environments, so no key may."""
        name = path_part(str(key))
        return f"env_{name}" if not name or name.startswith("_") or (top and name in self._rules.reserved) else name

    def _array(self, path: str, values: list[Any]) -> np.ndarray:
        try:
            array = np.array(values)
        except ValueError:
            raise ValueError(f"{path} changes its shape from step to step. {_REMEDY}") from None
        if array.dtype.kind == "U" and all(np.asarray(value).dtype.kind == "U" for value in values):
            return np.char.encode(array, "utf-8")
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{path} holds neither numbers alone nor text alone. {_REMEDY}")
        return array.astype(self._rules.float_dtype) if array.dtype == np.float64 else array
