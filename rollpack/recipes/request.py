"""Reads what a user has asked to collect: a policy or a recipe file, and the overrides."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollpack.common.documents import read_toml
from rollpack.common.settings import validate
from rollpack.dataset.schema import local_paths
from rollpack.errors import InputError, abridged, require, suggestion
from rollpack.policies.python.network import Network
from rollpack.recipes.expected_digest import keeping_digest_if_it_applies, require_own_budget
from rollpack.recipes.loaded_source import PolicyAccess
from rollpack.recipes.merging import merge_recipe, narrowed, overlay
from rollpack.recipes.overrides import as_task
from rollpack.recipes.paths import with_absolute_paths
from rollpack.recipes.schema import Recipe, RecipeFile, Task

# A recipe that is not a suite has one task, of this name. Its dataset lies in the output folder itself.
ONLY_TASK = ""


@dataclass(frozen=True)
class CollectRequest:
    recipes: dict[str, Recipe]  # There is one for each task.
    access: PolicyAccess

    @property
    def is_suite(self) -> bool:
        return ONLY_TASK not in self.recipes


def read_request(
    target: Any, overrides: Mapping[str, Any], tasks: Sequence[str] = (), trust: bool = False
) -> CollectRequest:
    """`target` is a recipe file or a policy, which may be an object. `tasks` picks among the tasks of a suite."""
    policy_object = None
    if not isinstance(target, str | os.PathLike):
        policy_object = target
        function = target._function if isinstance(target, Network) else target
        require(callable(function), f"A policy is a path, a name, a Network or a callable, not {target!r:.80}")
        target = f"object:{getattr(function, '__name__', type(function).__name__)}"
    target = os.fspath(target)
    path = Path(os.path.expanduser(target))
    if path.suffix.lower() == ".toml":
        document = read_toml(path)
        file = validate(RecipeFile, document, str(path))
        if file.paths:
            file = validate(RecipeFile, local_paths.recalled(document), str(path))
        base = path.absolute().parent
        # The recipe may be a dataset's own recipe.toml, with a copy of the weights beside it.
        access = PolicyAccess((base,), trust, policy_object)
    else:
        file = RecipeFile.model_construct(policy=target)
        base = Path.cwd()
        access = PolicyAccess((), trust, policy_object)

    def recipe_for(name: str, written: Task, flags: Task) -> Recipe:
        where = f"{target}, task {name}" if name else target
        written = with_absolute_paths(written, base, name)
        recipe = merge_recipe(written, with_absolute_paths(flags, Path.cwd(), name), where)
        if recipe.expected_digest and not flags.expected_digest:
            recipe = keeping_digest_if_it_applies(recipe, written, where)
        require_own_budget(recipe, where)
        return recipe

    shared = narrowed(file, Task)
    if not file.tasks:
        require(not tasks, f"--tasks picks among the tasks of a suite, and {target} lists none")
        return CollectRequest({ONLY_TASK: recipe_for(ONLY_TASK, shared, as_task(overrides))}, access)

    require(
        not file.expected_digest and "expected_digest" not in overrides,
        f"{target} is a suite, whose tasks each have a digest of their own. Set tasks.NAME.expected_digest",
    )
    recipes = {}
    for name in [_task_called(wanted, file) for wanted in tasks] or list(file.tasks):
        written = overlay(overlay(as_task({"env.id": name}), shared), file.tasks[name])
        recipes[name] = recipe_for(name, written, _flags_for_task(name, overrides, file))
    return CollectRequest(recipes, access)


def _task_called(wanted: str, file: RecipeFile) -> str:
    """The task's name as the recipe spells it. Any letter case finds it."""
    by_lowercase = {name.lower(): name for name in file.tasks}
    if wanted.lower() not in by_lowercase:
        hint = suggestion(wanted, file.tasks) or f" It has {abridged(file.tasks)}."
        raise InputError(f"The recipe has no task {wanted}.{hint}")
    return by_lowercase[wanted.lower()]


def _flags_for_task(name: str, overrides: Mapping[str, Any], file: RecipeFile) -> Task:
    """An override such as tasks.pong.seed is for one task, and wins over those for all tasks."""
    for_all, for_this_task = {}, {}
    for key, value in overrides.items():
        if not key.startswith("tasks."):
            for_all[key] = value
            continue
        task, _, inner_key = key.removeprefix("tasks.").partition(".")
        if _task_called(task, file) == name:
            for_this_task[inner_key] = value
    return overlay(as_task(for_all), as_task(for_this_task))
