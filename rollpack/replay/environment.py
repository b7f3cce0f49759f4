"""Makes a dataset's environment again, from the recipe that the dataset has recorded."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from rollpack.collectors.base import Collector, Wrapper
from rollpack.collectors.families import registry
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common import trees
from rollpack.common.settings import changed
from rollpack.common.user_modules import import_modules, module_name, split_reference
from rollpack.dataset.schema.provenance import Provenance
from rollpack.envs.shaping import GYMNASIUM_WRAPPERS, WrapperName
from rollpack.errors import RefusedError, UnknownEnvironmentError, require
from rollpack.policies.base import TrainingEnv
from rollpack.recipes.merging import overlay
from rollpack.recipes.overrides import as_task
from rollpack.recipes.schema import Recipe, RunSettings


class RecordedEnvironment:
    """A dataset may come from anyone, so it has no say in what is imported, or in which files are opened.

    `recipe` is the recorded one, but with the caller's imports and with the default [run] table.
    """

    def __init__(self, provenance: Provenance, imports: Sequence[str], trust: bool) -> None:
        recorded = Recipe.recorded(provenance)
        if not trust:
            _refuse_text_in(recorded.env)
        import_modules(imports)
        module, _, env_id = (recorded.env.id or "").rpartition(":")
        self._recorded_imports = [*recorded.imports, module] if module else recorded.imports
        env = changed(recorded.env, id=env_id)
        if env.wrappers:
            env = changed(env, wrappers=[_allowed(wrapper, imports) for wrapper in env.wrappers])
        self.recipe = changed(recorded, env=env, imports=list(imports), run=RunSettings.model_construct())
        self.family = registry.family_of_dataset(env)

    def collector(self, record: RecordSettings | None = None) -> Collector:
        """`record` replaces the recorded table of that name."""
        return self._collector(self.recipe.env, record or self.recipe.record)

    def make_env(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        env = self.recipe.env
        has_pixels = self.recipe.record.pixels is not None
        require(has_pixels or not kwargs.get("pixels"), "pixels=True needs a dataset that was made with record.pixels")
        if "max_episode_steps" in kwargs:
            env = overlay(env, as_task({"env.max_episode_steps": kwargs.pop("max_episode_steps")}).env)
        return self._collector(env, self.recipe.record).make_env(**kwargs)

    def _collector(self, env: registry.EnvSettings, record: RecordSettings) -> Collector:
        try:
            return registry.make_collector(self.family, env, record, TrainingEnv())
        except UnknownEnvironmentError as error:
            if not self._recorded_imports or self.recipe.imports:
                raise
            module, _ = split_reference(self._recorded_imports[0])
            raise RefusedError(
                f"{env.id} needs the module {module!s:.200}, and a dataset may not import one by itself. If you trust "
                "it, pass --import (imports= in Python)."
            ) from error


def _allowed(wrapper: Wrapper, imports: Sequence[str]) -> Wrapper:
    """The wrapper, taken from the module of its name that the caller has imported. Gymnasium's own need none."""
    name = WrapperName.parse(wrapper.name)
    if name.module == GYMNASIUM_WRAPPERS:
        return wrapper
    for module, _ in map(split_reference, imports):
        if module_name(module) == module_name(name.module):
            return changed(wrapper, name=str(name._replace(module=module)))
    raise RefusedError(
        f"The dataset's env.wrappers need the module {name.module!s:.200}, and a dataset may not import one by itself. "
        "If you trust it, pass --import with that module (imports= in Python)."
    )


def _refuse_text_in(env: registry.EnvSettings) -> None:
    tables = [("kwargs", env.kwargs), ("reset_options", env.reset_options)]
    tables += [("wrappers", wrapper.kwargs) for wrapper in env.wrappers or []]
    for key, table in tables:
        if any(isinstance(value, str) for value in trees.leaves(table, branches=(dict, list, tuple))):
            raise RefusedError(
                f"The dataset's env.{key}, {table!s:.200}, hold text that could name a file. If you trust them, "
                "pass --trust (trust=True in Python)."
            )
