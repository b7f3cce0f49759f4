"""Observation and action spaces as plain data, and the column paths that they flatten to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias
from urllib.parse import quote

import numpy as np

Arrays: TypeAlias = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Spec:
    """One array's shape and dtype, with inclusive bounds where it has any."""

    shape: tuple[int, ...]
    dtype: np.dtype
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    kind: str = "Box"  # or Discrete, MultiDiscrete, MultiBinary

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and to_json(self) == to_json(other)

    @property
    def continuous(self) -> bool:
        return self.dtype.kind == "f"

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low = -np.inf if self.low is None else self.low
        high = np.inf if self.high is None else self.high
        return np.broadcast_to(low, self.shape), np.broadcast_to(high, self.shape)

    def in_bounds(self, values: np.ndarray) -> bool:
        return self.low is None or bool(np.all((values >= self.low) & (values <= self.high)))

    def check(self, values: Any, name: str = "the array") -> None:
        """Raises ValueError unless `values` is one such array, or a batch of them."""
        array = np.asarray(values)
        if array.ndim < len(self.shape) or array.shape[array.ndim - len(self.shape) :] != self.shape:
            raise ValueError(f"{name} has shape {array.shape}, which does not end in {self.shape}")
        if array.dtype != self.dtype and not array.dtype.kind == self.dtype.kind == "U":
            raise ValueError(f"{name} has dtype {array.dtype}, not {self.dtype}")
        if not self.in_bounds(array):
            raise ValueError(f"{name} has values outside its bounds")


Space: TypeAlias = "Spec | dict[str, Space] | tuple[Space, ...]"


def path_part(key: str) -> str:
    """A dict key as one part of an HDF5 path. `urllib.parse.unquote` undoes it."""
    if key == ".":
        return "%2E"
    return "".join(quote(letter, safe="") if letter in "/%\0" else letter for letter in key)


def leaves(space: Space, path: str) -> dict[str, Spec]:
    """Each array of a space under its column path, in the space's own order."""
    flat: dict[str, Spec] = {}
    map_leaves(space, path, flat.__setitem__)
    return flat


def map_leaves(space: Space, path: str, function: Callable[[str, Spec], Any]) -> Any:
    """`function(path, spec)` of each array, nested as the space is."""
    if isinstance(space, Spec):
        return function(path, space)
    if isinstance(space, dict):
        return {key: map_leaves(child, f"{path}/{path_part(key)}", function) for key, child in space.items()}
    return tuple(map_leaves(child, f"{path}/{index}", function) for index, child in enumerate(space))


def nest(space: Space, path: str, flat: Mapping[str, Any]) -> Any:
    return map_leaves(space, path, lambda leaf, _: flat[leaf])


def flatten(space: Space, path: str, value: Any) -> dict[str, Any]:
    if isinstance(space, Spec):
        return {path: value}
    flat = {}
    for key, child in space.items() if isinstance(space, dict) else enumerate(space):
        flat.update(flatten(child, f"{path}/{path_part(str(key))}", value[key]))
    return flat


def as_float32(space: Space, *, inward: bool = False) -> Space:
    """With `inward`, the bounds are rounded so that whatever is within them is within the original ones too."""

    def narrow(_: str, spec: Spec) -> Spec:
        if spec.dtype != np.float64:
            return spec
        with np.errstate(over="ignore"):
            low, high = (bound.astype(np.float32) for bound in spec.bounds())
        if inward:
            low = np.where(low < spec.bounds()[0], np.nextafter(low, high), low)
            high = np.where(high > spec.bounds()[1], np.nextafter(high, low), high)
        return replace(spec, dtype=np.dtype(np.float32), low=low, high=high)

    return map_leaves(space, "", narrow)


def describe(space: Space) -> str:
    if isinstance(space, dict):
        return "{" + ", ".join(f"{key}: {describe(child)}" for key, child in space.items()) + "}"
    if isinstance(space, tuple):
        return "(" + ", ".join(map(describe, space)) + ")"
    if space.kind == "Discrete":
        low, high = space.bounds()
        return f"Discrete({high - low + 1})"
    return f"{space.dtype}{list(space.shape)}"


def to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, dict):
        return {"type": "Dict", "spaces": {key: to_json(child) for key, child in space.items()}}
    if isinstance(space, tuple):
        return {"type": "Tuple", "spaces": [to_json(child) for child in space]}
    bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    return {"type": space.kind, "shape": list(space.shape), "dtype": space.dtype.name, **bounds}


def from_json(document: dict[str, Any]) -> Space:
    if document["type"] == "Dict":
        return {key: from_json(child) for key, child in document["spaces"].items()}
    if document["type"] == "Tuple":
        return tuple(from_json(child) for child in document["spaces"])
    shape, dtype = tuple(document["shape"]), np.dtype(document["dtype"])
    low, high = (_bound_from_json(document[side], shape, dtype) for side in ("low", "high"))
    return Spec(shape, dtype, low, high, document["type"])


def _bound_to_json(bound: np.ndarray | None) -> Any:
    """One number where all are equal, else a flat list. JSON has no infinity, so that is a string."""
    if bound is None:
        return None
    flat = np.ravel(bound)
    uniform = bool((flat == flat[0]).all())
    numbers = [str(number) if abs(number) == np.inf else number for number in flat[: 1 if uniform else None].tolist()]
    return numbers[0] if uniform else numbers


def _bound_from_json(bound: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    if bound is None:
        return None
    array = np.array(bound, dtype)
    return array.reshape(shape) if array.ndim else np.broadcast_to(array, shape)
