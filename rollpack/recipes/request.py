"""Reads what a user has asked to collect, and gives a `Recipe` for each dataset.

`overrides_of` turns flags and `--set` into recipe keys. `read_request` lays those over the recipe file, if any.
resolve.py then loads what each recipe names.
"""

import copy
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.common.documents import read_toml
from rollpack.common.settings import validate
from rollpack.dataset.schema import local_paths
from rollpack.dataset.schema.compatibility import with_detail_of_pictures
from rollpack.errors import InputError, abridged, require, suggestion
from rollpack.policies.python.network import Network
from rollpack.recipes.env_functions import id_of_function
from rollpack.recipes.merging import keeping_digest_if_it_applies, merge_recipe, narrowed, overlay
from rollpack.recipes.paths import with_absolute_paths
from rollpack.recipes.policy_files import PolicyAccess
from rollpack.recipes.recipe_file import has_first_words
from rollpack.recipes.schema import Recipe, RecipeFile, Task

# A recipe that is not a suite has one task, of this name. Its dataset lies in the output folder itself.
ONLY_TASK = ""

# Any other flag has the name of its key.
_KEY_OF_FLAG = {
    "env": "env.id",
    "workers": "run.workers",
    "device": "run.device",
    "compression": "run.compression",
    "executor": "run.executor",
}
# These keys keep the text that was typed, even where it looks like a number. Counts are parsed later, from text.
_TEXT_KEYS = (
    *("policy", "checkpoint", "revision", "id", "partition", "account", "expected_digest"),
    *("episodes", "steps", "max_attempts"),
)
_MAX_SETTING_LENGTH = 2**16
_MAX_KEY_DEPTH = 16


@dataclass(frozen=True)
class CollectRequest:
    """The datasets that one command is to collect."""

    recipes: dict[str, Recipe]  # There is one for each task.
    access: PolicyAccess

    @property
    def is_suite(self) -> bool:
        return ONLY_TASK not in self.recipes


def read_request(
    target: Any, overrides: Mapping[str, Any], tasks: Sequence[str] = (), trust: bool = False
) -> CollectRequest:
    """Merges the overrides into `target`, which is a recipe file or a policy. A policy may be an object.

    `tasks` picks among the tasks of a suite.
    """
    if isinstance(target, str | os.PathLike):
        name, policy_object = os.fspath(target), None
    else:
        name, policy_object = _name_of_object(target), target
    path = Path(os.path.expanduser(name))
    if path.suffix.lower() == ".toml":
        file, base = _read_recipe_file(path), path.absolute().parent
        # The recipe may be a dataset's own recipe.toml, with a copy of the weights beside it.
        access = PolicyAccess((base,), trust, policy_object)
    else:
        file, base = RecipeFile.model_construct(policy=name), Path.cwd()
        access = PolicyAccess((), trust, policy_object)

    shared = narrowed(file, Task)
    if not file.tasks:
        require(not tasks, f"--tasks picks among the tasks of a suite, and {name} lists none")
        return CollectRequest({ONLY_TASK: _recipe_of(ONLY_TASK, shared, as_task(overrides), base, name)}, access)

    require(
        not file.expected_digest and "expected_digest" not in overrides,
        f"{name} is a suite, whose tasks each have a digest of their own. Set tasks.NAME.expected_digest",
    )
    recipes = {}
    for task in [_task_called(wanted, file) for wanted in tasks] or list(file.tasks):
        written = overlay(overlay(as_task({"env.id": task}), shared), file.tasks[task])
        flags = _flags_for_task(task, overrides, file)
        recipes[task] = _recipe_of(task, written, flags, base, f"{name}, task {task}")
    return CollectRequest(recipes, access)


def _name_of_object(policy: Any) -> str:
    function = policy._function if isinstance(policy, Network) else policy
    require(callable(function), f"A policy is a path, a name, a Network or a callable, not {policy!r:.80}")
    return f"object:{getattr(function, '__name__', type(function).__name__)}"


def _read_recipe_file(path: Path) -> RecipeFile:
    document = read_toml(path)
    if has_first_words(path):
        document = with_detail_of_pictures(document)
    file = validate(RecipeFile, document, str(path))
    # A dataset's own recipe has short paths, whose originals this user may have noted.
    return validate(RecipeFile, local_paths.recalled(document), str(path)) if file.paths else file


def _recipe_of(task: str, written: Task, flags: Task, base: Path, where: str) -> Recipe:
    """One task's recipe. Paths in `written` start at `base`, and those in `flags` at the working folder."""
    written = with_absolute_paths(written, base, task)
    recipe = merge_recipe(written, with_absolute_paths(flags, Path.cwd(), task), where)
    if recipe.expected_digest and not flags.expected_digest:
        recipe = keeping_digest_if_it_applies(recipe, written, where)
    # A source without a budget takes that of the folder, which may have grown.
    has_budgets = all(source.has_budget for source in recipe.sources.values())
    require(has_budgets or not recipe.expected_digest, f"{where}: expected_digest needs `episodes` or `steps`")
    return recipe


def _task_called(wanted: str, file: RecipeFile) -> str:
    """The task's name as the recipe spells it. Any letter case finds it."""
    by_lowercase = {name.lower(): name for name in file.tasks}
    if wanted.lower() not in by_lowercase:
        hint = suggestion(wanted, file.tasks) or f" It has {abridged(file.tasks)}."
        raise InputError(f"The recipe has no task {wanted}.{hint}")
    return by_lowercase[wanted.lower()]


def _flags_for_task(name: str, overrides: Mapping[str, Any], file: RecipeFile) -> Task:
    """The overrides that apply to one task. One such as tasks.pong.seed wins over those for all tasks."""
    for_all, for_this_task = {}, {}
    for key, value in overrides.items():
        if not key.startswith("tasks."):
            for_all[key] = value
            continue
        task, _, inner_key = key.removeprefix("tasks.").partition(".")
        if _task_called(task, file) == name:
            for_this_task[inner_key] = value
    return overlay(as_task(for_all), as_task(for_this_task))


def as_task(overrides: Mapping[str, Any]) -> Task:
    """The overrides as a recipe in which only those keys are set."""
    document: dict[str, Any] = {}
    for key, value in overrides.items():
        *table_names, last = key.split(".", _MAX_KEY_DEPTH)
        table = document
        for name in table_names:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise InputError(f"{key} cannot be set, since {name} has a value of its own.")
        # Two keys may share a table, as env.vary.model.body_mass.torso and env.vary.model.body_mass do.
        are_tables = isinstance(table.get(last), dict) and isinstance(value, dict)
        require(are_tables or not isinstance(table.get(last), dict), f"{key} cannot be set beside keys within it")
        table[last] = table[last] | copy.deepcopy(value) if are_tables else copy.deepcopy(value)
    return validate(Task, document)


def overrides_of(
    settings: Mapping[str, Any] | None = None, imports: Sequence[str] = (), **flags: Any
) -> dict[str, Any]:
    """The recipe keys, by dotted name, that a command's flags or the arguments of `rollpack.collect` stand for.

    A flag of None was not given. `settings` has any other keys, as `--set` gives them.
    """
    overrides = {key: _plain(value) for key, value in (settings or {}).items()}
    modules = _plain(imports)
    flags["imports"] = [modules] if isinstance(modules, str) else modules or None
    if not isinstance(flags.get("env"), str | None):
        flags["env"] = id_of_function(flags["env"])
    for flag, given in flags.items():
        if given is None:
            continue
        key, value = _KEY_OF_FLAG.get(flag, flag), _plain(given)
        if (key, value) == ("keep", "success"):  # Other limits may be set beside it.
            key, value = "keep.successful", True
        if key in overrides and overrides[key] != value:
            raise InputError(f"{key} is given twice, as {value} and as {overrides[key]}. Keep one.")
        overrides.setdefault(key, value)
    return overrides


def _plain(value: Any) -> Any:
    """Turns what Python callers pass, such as paths, tuples and NumPy numbers, into what TOML would have given."""

    def plain_leaf(_keys: trees.Keys, leaf: Any) -> Any:
        if isinstance(leaf, os.PathLike):
            return os.fspath(leaf)
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    return trees.fold(value, plain_leaf, on_sequence=list, branches=(list, tuple))


def parse_settings(texts: Iterable[str]) -> dict[str, Any]:
    """Reads the texts of `--set`. Each is KEY=VALUE, where the value is TOML or else plain text."""
    settings = {}
    for text in texts:
        key, equals_sign, value = text.partition("=")
        key = key.strip()
        if not key or not equals_sign or len(text) > _MAX_SETTING_LENGTH:
            raise InputError(f"--set takes KEY=VALUE, as in env.noop_max=0, not {text!r:.80}.")
        settings[key] = _parse_value(key, value.strip())
    return settings


def _parse_value(key: str, text: str) -> Any:
    as_toml = text.lower() if text.lower() in ("true", "false") else text
    try:
        value = tomllib.loads(f"value = {as_toml}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        is_fraction = text.startswith(".") and text[1:].isdecimal()  # TOML refuses .5, and people type it.
        return float(text) if is_fraction else text
    if key.rpartition(".")[2] in _TEXT_KEYS and not isinstance(value, str):
        return text
    return value
