"""Which columns a dataset has, and how each lies in a shard.

Most columns are packed: the rows of a shard's episodes follow one another with no gaps. An image column is stored in
chunks that each belong to one episode, so that frames can be compressed while their episode is still running.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Space, Spec

FRAMES_PER_CHUNK = 16
# Where this column is true, the policy could not go on, and its episode was truncated.
GAVE_UP = "infos/gave_up"
_SMALLEST_IMAGE_BYTES = 1024
# gzip looks back no further than this, so a larger frame gains nothing from sharing a chunk with its neighbours.
LARGEST_GROUPED_IMAGE_BYTES = 2**15


def is_pixels(path: str) -> bool:
    """Whether this column has the pictures of `record.pixels`. A list of cameras has a column for each."""
    return path.partition("/")[0] == "pixels"


def camera_path(camera: str | int) -> str:
    """The column of one of a list of cameras."""
    return f"pixels/{spaces.path_part(str(camera))}"


@dataclass(frozen=True)
class Column:
    """The form of one column, and how it lies in a shard. The names of the fields are part of the file format."""

    dtype: np.dtype
    shape: tuple[int, ...] = ()  # This is the shape of one row.
    extra_row: bool = False  # If true, an episode of T steps has T+1 rows: one at the reset and one after each step.
    image_chunk: int = 0  # This many rows make a chunk of an image column. It is 0 for a packed column.
    stack: int = 0  # Readers stack this many consecutive rows into one observation.
    stack_padding: str = ""  # At the start of an episode, a stack is filled with "zeros" or a "repeat" of row 0.
    mask: str = ""  # An info key has a mask column, which says which steps had the key. Both columns name it here.
    from_teacher: bool = False  # It has a mask too, but comes from a source's teacher and not from the environment.

    @property
    def is_info_key(self) -> bool:
        """Whether it holds one of the environment's info keys, or the mask of one."""
        return bool(self.mask) and not self.from_teacher

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """The shape of a row as readers give it."""
        return (self.stack, *self.shape) if self.stack else self.shape

    @property
    def stacked_row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.stacked_shape)

    @property
    def holds_images(self) -> bool:
        """Whether its rows are images. Those that are not uint8 are packed, but are still too large to hold."""
        return bool(self.image_chunk) or (len(self.shape) >= 2 and math.prod(self.shape) >= _SMALLEST_IMAGE_BYTES)

    @property
    def is_text(self) -> bool:
        return self.dtype.kind == "S"

    def row_count(self, length: Any) -> Any:
        """How many rows an episode of this length has. It also takes an array of lengths."""
        return length + 1 if self.extra_row else length

    def is_masked(self, own_path: str) -> bool:
        """Whether this column holds an info key's values, as opposed to being that key's mask or having none."""
        return self.mask not in ("", own_path)

    def nulls(self, rows: int) -> np.ndarray:
        """What stands for an absent info key: NaN, 0, false or the empty string."""
        values = np.zeros((rows, *self.shape), self.dtype)
        if self.dtype.kind == "f":
            values.fill(np.nan)
        return values

    def widened_for(self, other: "Column | None") -> "Column | None":
        """A column that holds the values of both. It is None unless they differ at most in the width of their dtype."""
        dtype = spaces.wider_dtype(self.dtype, other.dtype) if other else None
        if other is None or dtype is None or replace(other, dtype=self.dtype) != self:
            return None
        return replace(self, dtype=dtype)

    def to_json(self) -> dict[str, Any]:
        """The column as a shard describes it. Fields that are empty, zero or false are left out."""
        return {**{key: value for key, value in vars(self).items() if value}, "dtype": self.dtype.str}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Column":
        dtype = np.dtype(document["dtype"])
        if dtype.kind not in "biufS":
            raise ValueError(f"a column cannot have dtype {dtype}")
        return cls(**{**document, "dtype": dtype, "shape": tuple(document.get("shape", ()))})


@dataclass(frozen=True)
class Layout:
    """A dataset's two spaces, and its columns by path."""

    observation_space: Space
    action_space: Space
    columns: dict[str, Column]

    @classmethod
    def of_spaces(cls, observation_space: Space, action_space: Space, float_dtype: np.dtype) -> "Layout":
        """A layout with the columns of every collected dataset. `float_dtype` is that of rewards and log_probs."""
        columns = _observation_columns(observation_space)
        for path, spec in spaces.specs_by_path(action_space, "actions").items():
            columns[path] = Column(spec.dtype, spec.shape)
        columns["rewards"] = columns["log_probs"] = Column(float_dtype)
        columns["terminations"] = columns["truncations"] = Column(np.dtype(bool))
        return cls(observation_space, action_space, columns)

    @property
    def observation_specs(self) -> dict[str, Spec]:
        return spaces.specs_by_path(self.observation_space, "observations")

    @property
    def action_specs(self) -> dict[str, Spec]:
        return spaces.specs_by_path(self.action_space, "actions")

    @property
    def pixel_paths(self) -> list[str]:
        return sorted(filter(is_pixels, self.columns))

    @property
    def has_rewards(self) -> bool:
        """An import may have none. Its episodes then have NaN as their return."""
        return "rewards" in self.columns

    def has_spaces_of(self, other: "Layout") -> bool:
        return self.spaces_json() == other.spaces_json()

    def without_probes_and_info_keys(self) -> "Layout":
        """The layout without `pixels`, `sim_state` and the environment's info keys, which a replay may choose anew."""
        info_keys = [path for path, column in self.columns.items() if column.is_info_key]
        return self.without([*self.pixel_paths, "sim_state", *info_keys])

    def without(self, paths: Collection[str]) -> "Layout":
        return replace(self, columns={path: column for path, column in self.columns.items() if path not in paths})

    def with_columns(self, columns: Mapping[str, Column]) -> "Layout":
        """Adds these columns, or replaces those of the same paths."""
        return replace(self, columns={**self.columns, **columns})

    def with_stacked_observations(self, depth: int) -> "Layout":
        """The layout in which an observation is the latest `depth` of them. Its columns still hold single ones."""
        stacks = {
            path: replace(self.columns[path], stack=depth, stack_padding="repeat")
            for path, spec in self.observation_specs.items()
            if spec.kind != "Text"
        }
        return replace(self.with_columns(stacks), observation_space=spaces.stacked(self.observation_space, depth))

    def with_info_columns(self, columns: Mapping[str, Column]) -> "Layout":
        """Adds the columns of info keys, and raises ValueError where one cannot share a column with earlier values.

        A key that was an integer in one episode and a float in another takes the wider type.
        """
        merged = dict(self.columns)
        for path, column in columns.items():
            known = merged.get(path)
            if known is None:
                if any(other.startswith(path + "/") or path.startswith(other + "/") for other in merged):
                    raise ValueError(f"{path} is a dict in some steps and a value in others")
                merged[path] = column
            elif known != column:
                if known.shape != column.shape or known.is_text != column.is_text:
                    forms = " to ".join(f"{form.dtype}{list(form.shape)}" for form in (known, column))
                    raise ValueError(f"{path} changes from {forms}")
                merged[path] = replace(known, dtype=np.result_type(known.dtype, column.dtype))
        return replace(self, columns=merged)

    def padded_image_rows(self, lengths: np.ndarray) -> np.ndarray:
        """The rows that each episode takes up in an image column: its T+1 frames, rounded up to whole chunks."""
        chunk_rows = max(column.image_chunk for column in self.columns.values()) or 1
        return divide_rounding_up(lengths + 1, chunk_rows) * chunk_rows

    def offsets(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`step_offset` and `obs_offset` for episodes of these lengths that follow one another in a shard."""
        image_rows = self.padded_image_rows(lengths)
        return np.cumsum(lengths) - lengths, np.cumsum(image_rows) - image_rows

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


def _is_image(spec: Spec) -> bool:
    return spec.dtype == np.uint8 and len(spec.shape) >= 2 and math.prod(spec.shape) >= _SMALLEST_IMAGE_BYTES


def _observation_columns(space: Space) -> dict[str, Column]:
    specs = spaces.specs_by_path(space, "observations")
    # Grouping frames pads every column that begins at `obs_offset`, so it is done only where all are small images.
    grouped = all(_is_image(spec) and math.prod(spec.shape) <= LARGEST_GROUPED_IMAGE_BYTES for spec in specs.values())
    chunk_rows = FRAMES_PER_CHUNK if grouped else 1
    return {
        path: Column(spec.dtype, spec.shape, extra_row=True, image_chunk=chunk_rows if _is_image(spec) else 0)
        for path, spec in specs.items()
    }


def stack_frames(frames: np.ndarray, column: Column) -> np.ndarray:
    """An episode's single frames as the stacks that the policy saw, oldest frame first."""
    padding = np.repeat(frames[:1], column.stack - 1, axis=0)
    if column.stack_padding == "zeros":
        padding[:] = 0
    members = np.arange(len(frames))[:, None] + np.arange(column.stack)
    return np.concatenate([padding, frames])[members]
