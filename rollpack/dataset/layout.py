"""Which columns a dataset has, and how each lies in a shard."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.spaces import Space, Spec

FRAMES_PER_CHUNK = 16
_SMALLEST_IMAGE = 1024
_LARGEST_GROUPED_IMAGE = 2**15  # deflate looks no further back, so larger frames gain nothing from neighbours


@dataclass(frozen=True)
class Column:
    dtype: np.dtype
    shape: tuple[int, ...] = ()
    extra_row: bool = False  # T+1 rows: the state before the first step, and after each
    image_chunk: int = 0  # rows in a chunk that belongs to one episode; 0 for a packed column
    stack: int = 0  # readers stack this many consecutive rows into one observation
    stack_padding: str = ""  # what precedes the first row in a stack: "repeat" or "zeros"
    mask: str = ""  # for an environment's info key and for its mask: the mask's path

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def nulls(self, rows: int) -> np.ndarray:
        """What stands for an absent info key: NaN, 0, false or the empty string."""
        values = np.zeros((rows, *self.shape), self.dtype)
        if self.dtype.kind == "f":
            values.fill(np.nan)
        return values

    def to_json(self) -> dict[str, Any]:
        return {**{key: value for key, value in vars(self).items() if value}, "dtype": self.dtype.str}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Column":
        dtype = np.dtype(document["dtype"])
        if dtype.kind not in "biufS":
            raise ValueError(f"a column cannot have dtype {dtype}")
        return cls(**{**document, "dtype": dtype, "shape": tuple(document.get("shape", ()))})


@dataclass(frozen=True)
class Layout:
    observation_space: Space
    action_space: Space
    columns: dict[str, Column]

    @property
    def alignment(self) -> int:
        """Each episode's `obs_offset` is a multiple of this."""
        return max(column.image_chunk for column in self.columns.values()) or 1

    def with_columns(self, columns: Iterable[tuple[str, Column]]) -> "Layout":
        """Adds info columns. A key that was an integer in one episode and a float in another takes the wider type."""
        merged = dict(self.columns)
        for path, column in columns:
            known = merged.get(path)
            if known is None:
                if any(other.startswith(path + "/") or path.startswith(other + "/") for other in merged):
                    raise ValueError(f"{path} is a dict in some steps and a value in others")
                merged[path] = column
            elif known != column:
                if known.shape != column.shape or (known.dtype.kind == "S") != (column.dtype.kind == "S"):
                    forms = " to ".join(f"{form.dtype}{list(form.shape)}" for form in (known, column))
                    raise ValueError(f"{path} changes from {forms}")
                merged[path] = replace(known, dtype=np.result_type(known.dtype, column.dtype))
        return replace(self, columns=merged)

    def spaces_json(self) -> dict[str, Any]:
        return {"observations": spaces.to_json(self.observation_space), "actions": spaces.to_json(self.action_space)}

    def columns_json(self) -> dict[str, Any]:
        return {path: column.to_json() for path, column in sorted(self.columns.items())}

    @classmethod
    def from_json(cls, space_document: dict[str, Any], column_document: dict[str, Any]) -> "Layout":
        return cls(
            spaces.from_json(space_document["observations"]),
            spaces.from_json(space_document["actions"]),
            {path: Column.from_json(column) for path, column in column_document.items()},
        )


def observation_columns(space: Space) -> dict[str, Column]:
    """All arrays of an observation share `obs_offset`, so frames are grouped only where all may be padded."""

    def is_image(spec: Spec) -> bool:
        return spec.dtype == np.uint8 and len(spec.shape) >= 2 and math.prod(spec.shape) >= _SMALLEST_IMAGE

    specs = spaces.leaves(space, "observations")
    grouped = all(is_image(spec) and math.prod(spec.shape) <= _LARGEST_GROUPED_IMAGE for spec in specs.values())
    chunk = FRAMES_PER_CHUNK if grouped else 1
    return {
        path: Column(spec.dtype, spec.shape, extra_row=True, image_chunk=chunk if is_image(spec) else 0)
        for path, spec in specs.items()
    }


def step_columns(action_space: Space, float_dtype: np.dtype) -> dict[str, Column]:
    """The columns of T rows that every dataset has."""
    actions = {path: Column(spec.dtype, spec.shape) for path, spec in spaces.leaves(action_space, "actions").items()}
    flag = Column(np.dtype(bool))
    number = Column(float_dtype)
    return {**actions, "rewards": number, "log_probs": number, "terminations": flag, "truncations": flag}


def stack_frames(frames: np.ndarray, column: Column) -> np.ndarray:
    """An episode's single frames as the stacks that the policy saw, oldest frame first."""
    padding = np.repeat(frames[:1], column.stack - 1, axis=0)
    if column.stack_padding == "zeros":
        padding[:] = 0
    return np.concatenate([padding, frames])[np.arange(len(frames))[:, None] + np.arange(column.stack)]
