"""How the draws of `env.vary` are stored: each key is a column, whose rows all hold the episode's value.

Numbers, booleans and lists of numbers of one shape are stored as they are. Any other value is stored as text.
"""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import local_paths
from rollpack.dataset.schema.spaces import path_part

VARIATION = "variation"
# The name of each key begins with one of these tables of `env.vary`.
TABLES = ("kwargs", "reset_options", "model")
# A digest covers a column's width, and exports do not keep that. So draws and imports take the same few widths.
TEXT_WIDTHS = (512, 4096, 2**16)


def variation_path(name: str) -> str:
    """The column of a key such as "kwargs.g"."""
    return f"{VARIATION}/{path_part(name)}"


def is_variation(path: str) -> bool:
    return path.startswith(f"{VARIATION}/")


def stored_choices(choices: Sequence[Any]) -> np.ndarray:
    """The row that stands for each of a key's possible values."""
    kinds = {type(leaf) for leaf in trees.leaves(list(choices), branches=(list,))}
    if kinds == {bool} or (kinds and kinds <= {int, float}):
        try:
            return np.array(choices, bool if bool in kinds else np.float64 if float in kinds else np.int64)
        except (ValueError, OverflowError):
            pass  # The lists differ in length, or a number is too large.
    texts = [_as_text(without_folders(choice)) for choice in choices]
    if len(set(texts)) < len(set(map(_as_text, choices))):  # Files in different folders have the same name.
        texts = [f"{position}/{text}" for position, text in enumerate(texts)]
    rows = np.array([text.encode() for text in texts], "S")
    return rows.astype(f"S{next((width for width in TEXT_WIDTHS if width >= rows.itemsize), rows.itemsize)}")


def plain_value(row: Any) -> Any:
    """The value that one row stands for, as a recipe would have it. Text must have been decoded."""
    value = np.asarray(row).tolist()
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        return value


def _as_text(value: Any) -> str:
    """A value as JSON. A text needs no quotes, unless it could be taken for JSON without them."""
    is_plain_text = isinstance(value, str) and plain_value(value) == value
    return value if is_plain_text else json.dumps(value, sort_keys=True)


def without_folders(choice: Any) -> Any:
    """A file goes by its name, so that an episode is the same on any machine and says nothing about its owner's."""

    def without_folder(value: Any) -> Any:
        is_file = isinstance(value, str) and (value.startswith(("./", "../", "~/")) or local_paths.is_local_path(value))
        return os.path.basename(value.rstrip("/")) if is_file else value

    return trees.map_document(without_folder, choice)
