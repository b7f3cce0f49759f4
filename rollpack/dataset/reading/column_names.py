"""Columns by the names that users give them. A name such as "infos" may stand for several columns.

A column tree is nested as an episode is, and has a column path at each leaf.
"""

from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import Spec
from rollpack.errors import InputError, suggestion


def as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def column_tree(layout: Layout) -> dict[str, Any]:
    tree = trees.nested({spaces.column_keys(path): path for path in sorted(layout.columns)})
    tree.setdefault("infos", {})
    # A path cannot tell a tuple from a dict, so these two are taken from their spaces.
    tree["observations"] = spaces.map_columns(layout.observation_space, "observations", lambda path, _spec: path)
    tree["actions"] = spaces.map_columns(layout.action_space, "actions", lambda path, _spec: path)
    return tree


def subtree(tree: dict[str, Any], name: str, other_names: Iterable[str] = ()) -> Any:
    """The part of the tree that a name such as "infos/lives" means. An error also offers `other_names`."""
    branch: Any = tree
    for key in map(unquote, name.split("/")):
        if isinstance(branch, tuple):
            branch = {str(position): child for position, child in enumerate(branch)}
        if not isinstance(branch, dict) or key not in branch:
            top_names = [*tree, *other_names]
            paths = [leaf for leaf in trees.leaves(tree) if isinstance(leaf, str)]
            hint = suggestion(name, top_names + paths)
            raise InputError(f"There is no column {name}.{hint} There are: {', '.join(top_names)}.")
        branch = branch[key]
    return branch


def pruned(tree: dict[str, Any], wanted_paths: set[str]) -> dict[str, Any]:
    """Only the branches that lead to these paths. A tuple is kept whole, so that its positions stay the same."""
    return {
        key: pruned(child, wanted_paths) if isinstance(child, dict) else child
        for key, child in tree.items()
        if wanted_paths.intersection(trees.leaves(child))
    }


def column_specs(layout: Layout, actions_clipped: bool) -> dict[str, Spec]:
    """The spec of one row of each column, by path. Continuous actions have bounds only if they were clipped."""
    specs = {
        path: Spec(column.shape, np.dtype(str) if column.is_text else column.dtype)
        for path, column in layout.columns.items()
    }
    for path, spec in layout.action_specs.items():
        if actions_clipped or not spec.continuous:
            specs[path] = spec
    for path, spec in layout.observation_specs.items():
        specs[path] = Spec((), np.dtype(str), kind="Text") if spec.kind == "Text" else spec
    return specs


def check_values(specs: Any, values: Any, name: str) -> None:
    """Raises ValueError unless the values are nested as the specs are, and each array fits its spec."""
    if isinstance(specs, Spec):
        specs.check(values, name)
        return
    if isinstance(specs, tuple):
        if not isinstance(values, tuple | list) or len(values) != len(specs):
            raise ValueError(f"{name} should be a tuple of {len(specs)}")
        specs = dict(enumerate(specs))
    elif not isinstance(values, dict) or values.keys() != specs.keys():
        raise ValueError(f"{name} should be a dict with the keys {', '.join(specs)}")
    for key, child in specs.items():
        check_values(child, values[key], f"{name}/{key}")
