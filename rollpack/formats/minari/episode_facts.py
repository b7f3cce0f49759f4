"""Puts an episode's metadata where Minari has a place for it."""

import json
from typing import Any
from urllib.parse import unquote

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.formats.own_exports import OWN_KEY

# This attribute lists the infos without a mask whose first row is the reset's, rather than a null.
HAS_RESET_ROW = "infos_with_reset_row"


def reset_rows(reset_info: dict[str, Any], layout: Layout) -> Arrays:
    """An array of one row for each info column that the reset gave a value for, and for its mask."""
    rows = {}
    for path, column in layout.columns.items():
        is_info_key = path.startswith("infos/") and column.mask != path
        row = _as_row(_value_at(reset_info, path), column) if is_info_key else None
        if row is not None:
            rows[path] = row
            if column.mask:
                rows[column.mask] = np.ones(1, bool)
    return rows


def _value_at(info: Any, path: str) -> Any:
    """A key may have been stored with env_ in front."""
    for key in map(unquote, path.split("/")[1:]):
        info = info.get(key, info.get(key.removeprefix("env_"))) if isinstance(info, dict) else None
    return info


def _as_row(value: Any, column: Column) -> np.ndarray | None:
    """It is None unless the value has the column's form. A float in a column of integers widens that."""
    try:
        row = np.array([value])
    except ValueError:
        return None
    if row.shape[1:] != column.shape or row.dtype.kind not in ("U" if column.is_text else "biuf"):
        return None
    if column.is_text:
        return row
    with np.errstate(all="ignore"):
        cast = row.astype(column.dtype)
    return cast if column.dtype.kind == "f" or np.array_equal(cast, row) else row


def attributes_for(metadata: dict[str, Any], first_rows: Arrays, layout: Layout) -> dict[str, Any]:
    """The options of the reset are spread over attributes, as Minari does it. All else goes into one, as JSON."""
    attributes: dict[str, Any] = {}
    options = trees.leaves_by_keys(metadata.get("options", {}), branches=(dict,))
    for keys, value in options.items():
        if isinstance(value, str) or _is_numeric(value):
            attributes["/".join(["options", *keys])] = value
    if metadata:
        attributes[OWN_KEY] = json.dumps(metadata)
    unmasked = [path for path in first_rows if not layout.columns[path].mask]
    return attributes | ({HAS_RESET_ROW: unmasked} if unmasked else {})


def _is_numeric(value: Any) -> bool:
    try:
        return np.array(value).dtype.kind in "biuf"
    except ValueError:
        return False
