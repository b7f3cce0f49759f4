"""Decides whether a recipe's `expected_digest` still applies once flags have changed the recipe."""

import logging
from typing import Any

from rollpack.common.settings import changed
from rollpack.errors import abridged, require
from rollpack.recipes.merging import merge_recipe
from rollpack.recipes.schema import Recipe, Source, Task

log = logging.getLogger(__name__)

# These keys of a source change the data without being part of the identity. Its hashes are filled in only later.
_CHOICES_OF_DATA = ("policy", "policy_index", "revision", "files", "episodes", "steps")


def keeping_digest_if_it_applies(recipe: Recipe, written: Task, where: str) -> Recipe:
    """For a digest that stands in a file. `written` is what the file says, and `recipe` has the flags too."""
    ours, theirs = _what_decides_the_data(recipe), _what_decides_the_data(_without_flags(recipe, written, where))
    changes = [key.removeprefix("sources.default.") for key in ours if key in theirs and ours[key] != theirs[key]]
    if not changes:
        return recipe
    log.warning("%s: a flag overrides %s, so expected_digest is not checked.", where, abridged(changes))
    return changed(recipe, expected_digest=None)


def require_own_budget(recipe: Recipe, where: str) -> None:
    """A source without a budget takes that of the folder, which may have grown."""
    has_budgets = all(source.has_budget for source in recipe.sources.values())
    require(has_budgets or not recipe.expected_digest, f"{where}: expected_digest needs `episodes` or `steps`")


def _without_flags(recipe: Recipe, written: Task, where: str) -> Recipe:
    """Where the file leaves a policy to a flag, its digest must be meant for that policy."""
    supplied = {
        name: Source.model_construct(policy=source.policy)
        for name, source in recipe.sources.items()
        if not (written.policy or written.sources.get(name, written).policy)
    }
    return merge_recipe(written, Task.model_construct(sources=supplied), where)


def _what_decides_the_data(recipe: Recipe) -> dict[str, Any]:
    keys = recipe.identity()
    for name, source in recipe.sources.items():
        keys |= {f"sources.{name}.{key}": getattr(source, key) for key in _CHOICES_OF_DATA}
        keys[f"sources.{name}.checkpoint"] = source.checkpoint or "latest"
        del keys[f"sources.{name}.config_sha256"]  # It can refuse a policy, but not choose one.
        if source.portable:
            del keys[f"sources.{name}.tile"]
        else:
            keys["run.device"] = recipe.run.device
    return keys
