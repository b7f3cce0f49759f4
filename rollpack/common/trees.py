"""Walks nested values, such as a Dict space, an observation of it, or a batch.

A tree is a dict or a tuple of trees, or else a leaf. All walking is done by `fold`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

# The dict keys and tuple positions that lead from the root of a tree to one of its leaves.
Keys: TypeAlias = tuple[Any, ...]
Branches: TypeAlias = tuple[type, ...]

_DICTS_AND_TUPLES = (dict, tuple)


def fold(
    tree: Any,
    on_leaf: Callable[[Keys, Any], Any],
    on_dict: Callable[[dict[Any, Any]], Any] = dict,
    on_sequence: Callable[[list[Any]], Any] = tuple,
    branches: Branches = _DICTS_AND_TUPLES,
    keys: Keys = (),
) -> Any:
    """Builds a result from the leaves up. By default the result is nested as the tree is.

    `on_dict` and `on_sequence` get the results for a branch's children. `branches` are the types to descend into.
    """
    if not isinstance(tree, branches):
        return on_leaf(keys, tree)

    def descend(key: Any, child: Any) -> Any:
        return fold(child, on_leaf, on_dict, on_sequence, branches, (*keys, key))

    if isinstance(tree, dict):
        return on_dict({key: descend(key, child) for key, child in tree.items()})
    return on_sequence([descend(position, child) for position, child in enumerate(tree)])  # type: ignore[arg-type, var-annotated]


def map_leaves(function: Callable[[Any], Any], tree: Any, branches: Branches = _DICTS_AND_TUPLES) -> Any:
    """The same tree, with `function(leaf)` in the place of each leaf."""
    return fold(tree, lambda _keys, leaf: function(leaf), branches=branches)


def map_document(function: Callable[[Any], Any], document: Any) -> Any:
    """The same for what TOML or JSON gives, which has lists rather than tuples."""
    return fold(document, lambda _keys, leaf: function(leaf), on_sequence=list, branches=(dict, list))


def leaves_by_keys(tree: Any, branches: Branches = _DICTS_AND_TUPLES) -> dict[Keys, Any]:
    found: dict[Keys, Any] = {}
    fold(tree, found.__setitem__, branches=branches)
    return found


def nested(leaves: dict[Keys, Any]) -> dict[Any, Any]:
    """The dicts within dicts that have these leaves. It undoes `leaves_by_keys`."""
    tree: dict[Any, Any] = {}
    for (*parents, last), leaf in leaves.items():
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, {})
        branch[last] = leaf
    return tree


def leaves(tree: Any, branches: Branches = _DICTS_AND_TUPLES) -> list[Any]:
    return list(leaves_by_keys(tree, branches).values())


def value_at(tree: Any, keys: Keys) -> Any:
    for key in keys:
        tree = tree[key]
    return tree


def unzip(tree: Any, count: int) -> list[Any]:
    """Turns one tree, whose leaves each hold `count` items, into `count` trees of single items."""
    return fold(
        tree,
        on_leaf=lambda _keys, items: list(items),
        on_dict=lambda lists: [{key: items[index] for key, items in lists.items()} for index in range(count)],
        on_sequence=lambda lists: [tuple(items[index] for items in lists) for index in range(count)],
    )
