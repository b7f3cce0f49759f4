"""Makes a dataset's environment again, from the recipe that the dataset has recorded."""

from collections.abc import Sequence
from typing import Any

import gymnasium

from rollpack.collectors.base import Collector
from rollpack.collectors.families import registry
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common import trees
from rollpack.common.settings import changed
from rollpack.common.user_modules import import_modules, split_reference
from rollpack.dataset.schema.provenance import Provenance
from rollpack.errors import RefusedError, UnknownEnvironmentError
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
            _refuse_text_in(getattr(recorded.env, "kwargs", None) or {})
        import_modules(imports)
        module, _, env_id = (recorded.env.id or "").rpartition(":")
        self._recorded_imports = [*recorded.imports, module] if module else recorded.imports
        env = changed(recorded.env, id=env_id)
        self.recipe = changed(recorded, env=env, imports=list(imports), run=RunSettings.model_construct())
        self.family = registry.family_of_dataset(env)

    def collector(self, record: RecordSettings | None = None) -> Collector:
        """`record` replaces the recorded table of that name."""
        return self._collector(self.recipe.env, record or self.recipe.record)

    def make_env(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        env = self.recipe.env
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


def _refuse_text_in(env_kwargs: dict[str, Any]) -> None:
    if any(isinstance(value, str) for value in trees.leaves(env_kwargs, branches=(dict, list, tuple))):
        raise RefusedError(
            f"The dataset's env.kwargs, {env_kwargs!s:.200}, hold text that could name a file. If you trust them, "
            "pass --trust (trust=True in Python)."
        )
