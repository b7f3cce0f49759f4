"""Makes the paths in a recipe absolute, so that it means the same in any working folder and on any node."""

import os
from pathlib import Path
from typing import Any, TypeVar

from rollpack.common.settings import changed
from rollpack.common.user_modules import split_reference
from rollpack.policies.locations import references
from rollpack.recipes.schema import Source, Task

_CHECKPOINT_KINDS = ("latest", "best", "milestones")

SourceKeys = TypeVar("SourceKeys", bound=Source)


def with_absolute_paths(task: Task, base: Path, task_name: str) -> Task:
    """Relative paths start at `base`. In a suite, `task_name` also takes the place of {name} in each policy."""
    task = _with_absolute_policy(task, base, task_name)
    if task.sources:
        sources = {name: _with_absolute_policy(source, base, task_name) for name, source in task.sources.items()}
        task = changed(task, sources=sources)
    if task.imports:
        task = changed(task, imports=[absolute_import(reference, base) for reference in task.imports])
    kwargs = getattr(task.env, "kwargs", None)
    if kwargs:
        absolute_kwargs = {key: _absolute_argument(value, base) for key, value in kwargs.items()}
        task = changed(task, env=changed(task.env, kwargs=absolute_kwargs))
    return task


def _with_absolute_policy(source: SourceKeys, base: Path, task_name: str) -> SourceKeys:
    if source.policy is not None:
        policy = source.policy.replace("{name}", task_name) if task_name else source.policy
        source = changed(source, policy=references.normalise(policy, base))
    if source.checkpoint is not None:
        source = changed(source, checkpoint=_absolute_checkpoint(source.checkpoint, base))
    return source


def _absolute_checkpoint(checkpoint: str, base: Path) -> str:
    """A name that is no file here is left alone, to be looked up among the policy's own files."""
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
    """Text in `env.kwargs` counts as a path only if it plainly begins as one."""
    is_path = isinstance(value, str) and value.startswith(("./", "../", "~/"))
    return references.absolute(value, base) if is_path else value
