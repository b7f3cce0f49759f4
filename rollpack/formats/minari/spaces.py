"""Spaces as Minari's metadata describes them."""

import string
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.formats.foreign.layouts import text_dtype


def to_json(space: Space) -> dict[str, Any]:
    return trees.fold(
        space,
        _spec_to_json,
        on_dict=lambda children: {"type": "Dict", "subspaces": children},
        on_sequence=lambda children: {"type": "Tuple", "subspaces": children},
    )


def _spec_to_json(_keys: trees.Keys, spec: Spec) -> dict[str, Any]:
    if spec.kind == "Text":
        return {"type": "Text", "max_length": spec.dtype.itemsize, "min_length": 0, "charset": string.printable}
    low, high = spec.bounds()
    if spec.kind == "Box":
        details = {"shape": list(spec.shape), "low": low.tolist(), "high": high.tolist()}
    elif spec.kind == "MultiBinary":
        details = {"n": spec.shape[0] if len(spec.shape) == 1 else list(spec.shape)}
    else:
        count_key = "n" if spec.kind == "Discrete" else "nvec"
        details = {count_key: (high - low + 1).tolist(), "start": low.tolist()}
    return {"type": spec.kind, "dtype": spec.dtype.name, **details}


def from_json(document: dict[str, Any]) -> Space:
    kind = document["type"]
    if kind == "Dict":
        return {key: from_json(child) for key, child in document["subspaces"].items()}
    if kind == "Tuple":
        return tuple(map(from_json, document["subspaces"]))
    if kind == "Text":
        return Spec((), text_dtype(0, ""), kind="Text")
    if kind == "MultiBinary":
        dtype = np.dtype(np.int8)
        return Spec(tuple(np.ravel(document["n"]).tolist()), dtype, np.array(0, dtype), np.array(1, dtype), kind)
    dtype = np.dtype(document.get("dtype", "int64"))
    if kind == "Box":
        return Spec(
            tuple(document["shape"]), dtype, np.array(document["low"], dtype), np.array(document["high"], dtype)
        )
    if kind not in ("Discrete", "MultiDiscrete"):
        raise ValueError(f"it has a space of the unknown type {kind}")
    counts = np.array(document["n" if kind == "Discrete" else "nvec"], dtype)
    low = np.full(counts.shape, document.get("start", 0), dtype)
    return Spec(counts.shape, dtype, low, np.array(low + counts - 1), kind)
