"""Makes the paths in a recipe absolute, so that it means the same in any working folder and on any node."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from rollpack.collectors.registry import EnvSettings
from rollpack.collectors.settings import Wrapper
from rollpack.collectors.vary_settings import Draw
from rollpack.common import trees
from rollpack.common.settings import changed
from rollpack.common.user_modules import split_reference
from rollpack.dataset.schema.local_paths import path_in
from rollpack.policies import references
from rollpack.recipes.schema import Task
from rollpack.recipes.source_keys import PolicyKeys

_CHECKPOINT_KINDS = ("latest", "best", "milestones")


def with_absolute_paths(task: Task, base: Path, task_name: str) -> Task:
    """The task with its paths made absolute, from `base`. In a suite, `task_name` also takes the place of {name}."""
    policies = [keys for source in (task, *task.sources.values()) for keys in source.policies]
    listed_files = [file for keys in policies for file in keys.files or []]
    rewriter = _PathRewriter(base, task_name, listed_files, task.paths)
    task = task.with_each_policy(rewriter.policy)
    if task.sources:
        sources = {name: source.with_each_policy(rewriter.policy) for name, source in task.sources.items()}
        task = changed(task, sources=sources)
    if task.imports:
        task = changed(task, imports=[rewriter.located(reference, absolute_import) for reference in task.imports])
    env = rewriter.env(task.env)
    return task if env == task.env else changed(task, env=env)


class _PathRewriter(NamedTuple):
    """Finds the paths in each kind of table of one task, and makes them absolute."""

    base: Path
    task_name: str
    listed_files: list[str]
    shortened: Collection[str]  # A dataset's recipe has these paths in the place of absolute ones.

    def located(self, text: Any, absolute: Callable[[Any, Path], Any]) -> Any:
        """The text as `absolute` gives it from the right folder.

        A shortened path starts at the working folder. If it leads nowhere, it goes on standing for the original.
        """
        path = path_in(text) if isinstance(text, str) else None
        if path not in self.shortened:
            return absolute(text, self.base)
        return absolute(text, Path.cwd()) if os.path.exists(str(path)) else text

    def named(self, text: str) -> str:
        return text.replace("{name}", self.task_name) if self.task_name else text

    def file(self, text: str) -> str:
        is_on_hub = references.scheme_of(text) == "hf"
        return self.named(text) if is_on_hub else self.located(self.named(text), references.absolute)

    def policy(self, keys: PolicyKeys) -> PolicyKeys:
        if keys.policy is not None:
            keys = changed(keys, policy=self.located(self.named(keys.policy), references.normalise))
        if keys.checkpoint is not None:
            keys = changed(keys, checkpoint=self.located(keys.checkpoint, _absolute_checkpoint))
        if keys.files:
            keys = changed(keys, files=[self.file(file) for file in keys.files])
        if keys.kwargs:
            keys = changed(keys, kwargs=trees.map_document(self._factory_argument, keys.kwargs))
        return keys

    def env(self, env: EnvSettings) -> EnvSettings:
        if env.id:
            env_id = self.named(env.id)
            env = changed(env, id=self.located(env_id, references.normalise) if env_id.startswith("py:") else env_id)
        for key in ("kwargs", "reset_options"):
            if getattr(env, key):
                env = changed(env, **{key: self._arguments(getattr(env, key))})
            if env.vary and getattr(env.vary, key):
                draws = {name: self._draw(draw) for name, draw in getattr(env.vary, key).items()}
                env = changed(env, vary=changed(env.vary, **{key: draws}))
        if env.wrappers:
            env = changed(env, wrappers=[self._wrapper(wrapper) for wrapper in env.wrappers])
        return env

    def _draw(self, draw: Draw) -> Draw:
        choices = [self._arguments({"value": value})["value"] for value in draw.choice or ()]
        return draw.model_copy(update={"choice": choices}) if choices else draw

    def _wrapper(self, wrapper: Wrapper) -> Wrapper:
        name = self.located(wrapper.name, absolute_import)
        return changed(wrapper, name=name, kwargs=self._arguments(wrapper.kwargs))

    def _arguments(self, table: dict[str, Any]) -> dict[str, Any]:
        named = trees.map_document(lambda value: self.named(value) if isinstance(value, str) else value, table)
        return {key: self.located(value, _absolute_argument) for key, value in named.items()}

    def _factory_argument(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        is_listed = os.path.normpath(value) in map(os.path.normpath, self.listed_files)
        return self.file(value) if is_listed else self.located(self.named(value), _absolute_argument)


def _absolute_checkpoint(checkpoint: str, base: Path) -> str:
    """The checkpoint's absolute path. A name that is no file here is left to be found among the policy's files."""
    if checkpoint.lower() in _CHECKPOINT_KINDS:
        return checkpoint.lower()
    path = references.absolute(checkpoint, base)
    return path if os.path.isfile(path) else checkpoint


def absolute_import(reference: str, base: Path) -> str:
    module, function = split_reference(reference)
    if not module.endswith(".py"):
        return reference
    path = references.absolute(module, base)
    return f"{path}:{function}" if function else path


def _absolute_argument(value: Any, base: Path) -> Any:
    """Makes an argument absolute, if it is a text that plainly begins as a path."""
    is_path = isinstance(value, str) and value.startswith(("./", "../", "~/"))
    return references.absolute(value, base) if is_path else value
