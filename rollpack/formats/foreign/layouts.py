"""Works out a dataset's spaces and columns from its first episode."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.layout import FRAMES_PER_CHUNK, LARGEST_GROUPED_IMAGE_BYTES, Column, Layout, is_pixels
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.dataset.schema.variation import TEXT_WIDTHS
from rollpack.errors import abridged
from rollpack.formats.foreign import rows as foreign_rows
from rollpack.formats.foreign.checking import CheckedEpisode, RowSpan

_DEEPEST_STACK = 16


@dataclass(frozen=True)
class Widening:
    """What a layout allows beyond what the first episode needs. An import begins again with more if it must."""

    whole_stacks: bool = False  # If false, frames that seem to be stacked are stored once each.
    masked_infos: bool = False  # If true, info keys may differ from one episode to the next.
    dtypes: dict[str, np.dtype] = field(default_factory=dict)  # These columns are wider than they first seem.


class NeedsWideningError(ValueError):
    """An episode does not fit the layout, but would with this widening. Its text ends a sentence about the episode."""

    def __init__(self, fault: str, widening: Widening) -> None:
        super().__init__(fault)
        self.widening = widening


def text_dtype(width: int, path: str) -> np.dtype:
    if width > TEXT_WIDTHS[-1]:
        raise ValueError(f"has {path} with a text of {width:,} bytes, which is past the limit of {TEXT_WIDTHS[-1]:,}")
    return np.dtype(f"S{next(each for each in TEXT_WIDTHS if each >= width)}")


def misfit_of(space: Space, root: str, spans: dict[str, RowSpan]) -> str | None:
    """Why the data does not fit the space, as the rest of a sentence about the episode."""
    specs = spaces.specs_by_path(space, root)
    paths = {path for path in spans if path.partition("/")[0] == root}
    if specs.keys() != paths:
        return f"has {abridged(sorted(paths))}, where the space has {abridged(sorted(specs))}"
    for path, spec in specs.items():
        rows = spans[path].rows
        is_discrete_in_rows = spec.kind == "Discrete" and rows.shape[1:] == (1,)
        if (rows.shape[1:] != spec.shape and not is_discrete_in_rows) or (rows.dtype.kind == "S") != (
            spec.kind == "Text"
        ):
            return f"has {path} as {rows.dtype}{list(rows.shape[1:])}, where the space is {spaces.describe(spec)}"
    return None


def space_for(data: Any, stated: Space | None, root: str, spans: dict[str, RowSpan], widening: Widening) -> Space:
    """The space of `data`, which is an episode's observations or actions, with the dtypes that they need."""
    if stated is None:
        stated = spaces.map_columns(data, root, lambda path, _values: _inferred(path, spans[path]))
    misfit = misfit_of(stated, root, spans)
    if misfit:
        raise ValueError(misfit)

    def fitted(path: str, spec: Spec) -> Spec:
        found = spans[path].rows.dtype
        # Data is often wider than its space says, and rounding it to fit would change it.
        dtype = found if spec.continuous and found.kind == "f" else spec.dtype
        dtype = widening.dtypes.get(path, dtype).newbyteorder("=")
        if spec.low is None or spec.high is None:
            return replace(spec, dtype=dtype)
        with np.errstate(over="ignore"):
            return replace(spec, dtype=dtype, low=spec.low.astype(dtype), high=spec.high.astype(dtype))

    return spaces.map_columns(stated, root, fitted)


def _inferred(path: str, span: RowSpan) -> Spec:
    """A spec with the bounds of its dtype. An action of one integer is Discrete, of a size that shows only later."""
    shape, dtype = tuple(span.rows.shape[1:]), span.rows.dtype
    if dtype.kind == "S":
        return Spec(shape, text_dtype(dtype.itemsize, path), kind="Text")
    if dtype.kind in "iu" and not shape and path.startswith("actions"):
        return Spec((), np.dtype(np.int64), kind="Discrete")
    low: Any
    high: Any
    if dtype.kind == "f":
        low, high = -np.inf, np.inf
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Spec(shape, dtype, np.array(low, dtype), np.array(high, dtype))


def with_discrete_sizes(layout: Layout, ranges: dict[str, tuple[int, int]]) -> Layout:
    """Bounds each Discrete action that had no bounds, by the least and the greatest value in `ranges`."""

    def bounded(path: str, spec: Spec) -> Spec:
        return replace(spec, low=np.array(ranges[path][0]), high=np.array(ranges[path][1])) if path in ranges else spec

    return replace(layout, action_space=spaces.map_columns(layout.action_space, "actions", bounded))


def layout_for(observation_space: Space, action_space: Space, steps: CheckedEpisode, widening: Widening) -> Layout:
    if any(spec.kind == "Text" for spec in trees.leaves(action_space)):
        raise ValueError("has text as its actions, and rollpack stores text in observations and infos only")
    layout = Layout.of_spaces(observation_space, action_space, np.dtype(np.float32))
    layout = layout.without(["log_probs"] if "rewards" in steps.per_step else ["log_probs", "rewards"])
    columns = {}
    for path, span in {**steps.states, **steps.per_step, **plain_infos(steps, widening)}.items():
        if path in layout.columns and path != "rewards":
            continue
        shape, dtype = tuple(span.rows.shape[1:]), span.rows.dtype.newbyteorder("=")
        if dtype.kind == "S":
            dtype = text_dtype(dtype.itemsize, path)
        elif path in ("rewards", "log_probs") and dtype != np.float32:
            dtype = np.dtype(np.float64)
        image_chunk = 1 if is_pixels(path) and dtype == np.uint8 else 0
        columns[path] = Column(widening.dtypes.get(path, dtype), shape, path in steps.states, image_chunk)
    if "observations" in steps.states and not widening.whole_stacks:
        columns["observations"] = _as_single_frames(layout.columns["observations"], steps.states["observations"])
    return layout.with_columns(columns)


def plain_infos(steps: CheckedEpisode, widening: Widening) -> dict[str, RowSpan]:
    """The info keys that get no mask. Images never do, since a column with a mask is held whole."""

    def is_plain(path: str, span: RowSpan) -> bool:
        holds_images = Column(span.rows.dtype, tuple(span.rows.shape[1:])).holds_images
        return path not in steps.masks and (holds_images or not widening.masked_infos)

    return {path: span for path, span in steps.infos.items() if is_plain(path, span)}


def _as_single_frames(column: Column, span: RowSpan) -> Column:
    """The column as Atari games are collected, if the first observation looks like the first stack of a game."""
    if not column.image_chunk or len(column.shape) != 3 or not 2 <= column.shape[0] <= _DEEPEST_STACK:
        return column
    stack = foreign_rows.read(span.rows, 0, 1, "observations")[0]
    is_repeated = (stack == stack[-1]).all()
    if not is_repeated and stack[:-1].any():
        return column
    return column_of_frames(column, "repeat" if is_repeated else "zeros")


def column_of_frames(stacks: Column, padding: str) -> Column:
    """The column that holds each frame once, for a column of stacked images."""
    frames = replace(stacks, shape=stacks.shape[1:], stack=stacks.shape[0], stack_padding=padding)
    return replace(frames, image_chunk=FRAMES_PER_CHUNK if frames.row_bytes <= LARGEST_GROUPED_IMAGE_BYTES else 1)
