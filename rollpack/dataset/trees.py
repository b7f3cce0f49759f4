"""Columns by the names that users give them. A name stands for one column, or for a nest of them."""

from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote

import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.layout import Layout
from rollpack.dataset.spaces import Spec
from rollpack.errors import InputError, suggestion


def column_tree(layout: Layout) -> dict[str, Any]:
    """Nested dicts and tuples, with column paths as their leaves."""
    tree: dict[str, Any] = {"infos": {}}
    for path in sorted(layout.columns):
        *parents, last = map(unquote, path.split("/"))
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = path
    for name, space in (("observations", layout.observation_space), ("actions", layout.action_space)):
        tree[name] = spaces.map_leaves(space, name, lambda path, _: path)
    return tree


def subtree(tree: dict[str, Any], name: str, others: Iterable[str] = ()) -> Any:
    """`others` are more names that the caller accepts, to suggest for a misspelt one."""
    branch: Any = tree
    for key in map(unquote, name.split("/")):
        children = {str(index): child for index, child in enumerate(branch)} if isinstance(branch, tuple) else branch
        if not isinstance(children, dict) or key not in children:
            known = [*tree, *others, *(path for path in paths(tree) if isinstance(path, str))]
            raise InputError(
                f"There is no column {name}.{suggestion(name, known)} There are: {', '.join([*tree, *others])}."
            )
        branch = children[key]
    return branch


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_tree(function, child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_tree(function, child) for child in tree)
    return function(tree)


def paths(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tree(found.append, tree)
    return found


def column_specs(layout: Layout, clipped: bool) -> dict[str, Spec]:
    specs = {
        path: Spec(column.shape, np.dtype(str) if column.dtype.kind == "S" else column.dtype)
        for path, column in layout.columns.items()
    }
    actions = spaces.leaves(layout.action_space, "actions")
    specs |= {path: spec for path, spec in actions.items() if clipped or not spec.continuous}
    return specs | spaces.leaves(layout.observation_space, "observations")


def check_tree(specs: Any, values: Any, name: str) -> None:
    if isinstance(specs, Spec):
        specs.check(values, name)
    elif isinstance(specs, tuple):
        if not isinstance(values, tuple | list) or len(values) != len(specs):
            raise ValueError(f"{name} should be a tuple of {len(specs)}")
        for index, (spec, value) in enumerate(zip(specs, values, strict=True)):
            check_tree(spec, value, f"{name}/{index}")
    else:
        if not isinstance(values, dict) or values.keys() != specs.keys():
            raise ValueError(f"{name} should be a dict with the keys {', '.join(specs)}")
        for key, spec in specs.items():
            check_tree(spec, values[key], f"{name}/{key}")


def pruned(tree: dict[str, Any], wanted: set[str]) -> dict[str, Any]:
    """Only the branches that lead to these paths. A tuple is kept whole, so that its positions hold."""
    return {
        key: pruned(child, wanted) if isinstance(child, dict) else child
        for key, child in tree.items()
        if wanted.intersection(paths(child))
    }
