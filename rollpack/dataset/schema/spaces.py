"""Observation and action spaces as plain data, and the column paths that they flatten to.

A space is a tree (see common/trees.py) with a `Spec` at each leaf. Each leaf is stored as one column, whose path is a
root such as "observations" followed by the keys that lead to the leaf, as in "observations/camera".
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias
from urllib.parse import quote, unquote

import numpy as np

from rollpack.common import trees

# Arrays by column path.
Arrays: TypeAlias = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Spec:
    """The shape, dtype and bounds of one row of a column, as `Dataset.specs` gives them.

    Attributes:
        shape: The shape of one row.
        dtype: Its NumPy dtype.
        low: The inclusive lower bound, or None if there is none.
        high: The inclusive upper bound, or None if there is none.
        kind: "Box", "Discrete", "MultiDiscrete", "MultiBinary" or "Text", as in Gymnasium.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    kind: str = "Box"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and to_json(self) == to_json(other)

    @property
    def continuous(self) -> bool:
        """Whether it holds floating-point numbers."""
        return self.dtype.kind == "f"

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper bounds as arrays of the spec's shape. They are infinite where it has none."""
        low = -np.inf if self.low is None else self.low
        high = np.inf if self.high is None else self.high
        return np.broadcast_to(low, self.shape), np.broadcast_to(high, self.shape)

    def in_bounds(self, values: np.ndarray) -> bool:
        """Whether all the values lie within the bounds."""
        return self.low is None or bool(np.all((values >= self.low) & (values <= self.high)))

    def check(self, values: Any, name: str = "the array") -> None:
        """Raises ValueError unless `values` is one such array, or a batch of them. The message calls it `name`."""
        array = np.asarray(values)
        batch_axes = array.ndim - len(self.shape)
        if batch_axes < 0 or array.shape[batch_axes:] != self.shape:
            raise ValueError(f"{name} has shape {array.shape}, which does not end in {self.shape}")
        both_text = array.dtype.kind == "U" and self.dtype.kind == "U"
        if array.dtype != self.dtype and not both_text:
            raise ValueError(f"{name} has dtype {array.dtype}, not {self.dtype}")
        if not self.in_bounds(array):
            raise ValueError(f"{name} has values outside its bounds")


Space: TypeAlias = Spec | dict[str, "Space"] | tuple["Space", ...]


def path_part(key: str) -> str:
    """A dict key as one part of an HDF5 path. `urllib.parse.unquote` undoes it."""
    if key == ".":
        return "%2E"
    return "".join(quote(letter, safe="") if letter in "/%\0" else letter for letter in key)


def column_keys(path: str) -> tuple[str, ...]:
    """The root and the keys that `column_path` has made this path of."""
    return tuple(map(unquote, path.split("/")))


def column_path(root: str, keys: trees.Keys) -> str:
    return "/".join([root, *(path_part(str(key)) for key in keys)])


def keys_by_path(space: Space, root: str) -> dict[str, trees.Keys]:
    """For each column of a space, the keys that lead to its array in an observation or action."""
    return {column_path(root, keys): keys for keys in trees.leaves_by_keys(space)}


def specs_by_path(space: Space, root: str) -> dict[str, Spec]:
    """The spec of each column of a space, in the space's own order."""
    return {column_path(root, keys): spec for keys, spec in trees.leaves_by_keys(space).items()}


def map_columns(space: Space, root: str, function: Callable[[str, Spec], Any]) -> Any:
    """Calls `function(path, spec)` for each column, and nests the results as the space is."""
    return trees.fold(space, lambda keys, spec: function(column_path(root, keys), spec))


def nest(space: Space, root: str, by_path: Mapping[str, Any]) -> Any:
    """Turns values by column path into a value that is nested as the space is."""
    return map_columns(space, root, lambda path, _spec: by_path[path])


def flatten(space: Space, root: str, value: Any) -> dict[str, Any]:
    """The opposite of `nest`."""
    return {path: trees.value_at(value, keys) for path, keys in keys_by_path(space, root).items()}


def as_float32(space: Space, *, inward: bool = False) -> Space:
    """Narrows a space's float64 to float32. With `inward`, the new bounds lie within the original ones."""

    def narrow(spec: Spec) -> Spec:
        if spec.dtype != np.float64:
            return spec
        exact_low, exact_high = spec.bounds()
        with np.errstate(over="ignore"):
            low, high = exact_low.astype(np.float32), exact_high.astype(np.float32)
        if inward:
            low = np.where(low < exact_low, np.nextafter(low, high), low)
            high = np.where(high > exact_high, np.nextafter(high, low), high)
        return replace(spec, dtype=np.dtype(np.float32), low=low, high=high)

    return trees.map_leaves(narrow, space)


def widened(first: Space, second: Space) -> Space | None:
    """A space that holds the values of both. It is None unless they differ at most in width and in a Box's bounds."""
    ours, theirs = trees.leaves_by_keys(first), trees.leaves_by_keys(second)
    if ours.keys() != theirs.keys():
        return None
    specs = {keys: _widened_spec(spec, theirs[keys]) for keys, spec in ours.items()}
    return None if None in specs.values() else trees.fold(first, lambda keys, _spec: specs[keys])


def _widened_spec(first: Spec, second: Spec) -> Spec | None:
    if first == second:
        return first
    dtype = wider_dtype(first.dtype, second.dtype)
    if dtype is None or first.shape != second.shape or first.kind != second.kind or first.kind not in ("Box", "Text"):
        return None
    if first.low is None or second.low is None:
        return Spec(first.shape, dtype, kind=first.kind)
    (first_low, first_high), (second_low, second_high) = first.bounds(), second.bounds()
    return Spec(first.shape, dtype, np.minimum(first_low, second_low), np.maximum(first_high, second_high))


def wider_dtype(first: np.dtype, second: np.dtype) -> np.dtype | None:
    """The dtype that holds the values of both, or None. Only floats and text widen without changing a value."""
    can_widen = first.kind == second.kind and first.kind in "fS"
    return np.result_type(first, second) if first == second or can_widen else None


def stacked(space: Space, depth: int) -> Space:
    """The space of `depth` observations in a row, along a new first axis. Text is not stacked."""

    def stack(spec: Spec) -> Spec:
        if spec.kind == "Text":
            return spec
        shape = (depth, *spec.shape)
        low, high = (np.broadcast_to(bound, shape) for bound in spec.bounds())
        return Spec(shape, spec.dtype, low, high, "MultiDiscrete" if spec.kind == "Discrete" else spec.kind)

    return trees.map_leaves(stack, space)


def decoded(values: np.ndarray) -> np.ndarray:
    """Turns stored text, which is UTF-8 bytes of a fixed width, into `str`. Other arrays stay as they are."""
    return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values


def describe(space: Space) -> str:
    """A short text for messages, such as "{camera: uint8[32, 32, 3], gear: Discrete(5)}"."""

    def describe_spec(_keys: trees.Keys, spec: Spec) -> str:
        if spec.kind == "Discrete":
            low, high = spec.bounds()
            return f"Discrete({high - low + 1})"
        return "Text" if spec.kind == "Text" else f"{spec.dtype}{list(spec.shape)}"

    return trees.fold(
        space,
        describe_spec,
        on_dict=lambda texts: "{" + ", ".join(f"{key}: {text}" for key, text in texts.items()) + "}",
        on_sequence=lambda texts: "(" + ", ".join(texts) + ")",
    )


def to_json(space: Space) -> dict[str, Any]:
    def spec_to_json(_keys: trees.Keys, spec: Spec) -> dict[str, Any]:
        bounds = {"low": _bound_to_json(spec.low), "high": _bound_to_json(spec.high)}
        dtype = spec.dtype.str if spec.kind == "Text" else spec.dtype.name
        return {"type": spec.kind, "shape": list(spec.shape), "dtype": dtype, **bounds}

    return trees.fold(
        space,
        spec_to_json,
        on_dict=lambda children: {"type": "Dict", "spaces": children},
        on_sequence=lambda children: {"type": "Tuple", "spaces": children},
    )


def from_json(document: dict[str, Any]) -> Space:
    if document["type"] == "Dict":
        return {key: from_json(child) for key, child in document["spaces"].items()}
    if document["type"] == "Tuple":
        return tuple(from_json(child) for child in document["spaces"])
    shape, dtype = tuple(document["shape"]), np.dtype(document["dtype"])
    low = _bound_from_json(document["low"], shape, dtype)
    high = _bound_from_json(document["high"], shape, dtype)
    return Spec(shape, dtype, low, high, document["type"])


def _bound_to_json(bound: np.ndarray | None) -> Any:
    """One number where all entries are equal, and otherwise a flat list."""
    if bound is None:
        return None
    flat = np.ravel(bound)
    if (flat == flat[0]).all():
        return _number_to_json(flat[0].item())
    return [_number_to_json(number) for number in flat.tolist()]


def _number_to_json(number: float) -> float | str:
    """A number for JSON, which has no infinity. That is written as text."""
    return str(number) if abs(number) == np.inf else number


def _bound_from_json(bound: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    if bound is None:
        return None
    array = np.array(bound, dtype)
    return array.reshape(shape) if array.ndim else np.broadcast_to(array, shape)
