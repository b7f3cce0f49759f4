"""Makes a dataset's environment again, from the recipe that the dataset has recorded."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium

from rollpack.collectors import registry
from rollpack.collectors.base import Collector, TaskFamily
from rollpack.collectors.settings import RecordSettings, Wrapper
from rollpack.common import trees
from rollpack.common.settings import changed, validate
from rollpack.common.user_modules import import_modules, module_name, split_env_id, split_reference
from rollpack.dataset.reading.episode import Episode
from rollpack.dataset.schema import local_paths, spaces
from rollpack.dataset.schema.gym_spaces import from_gymnasium
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import Provenance
from rollpack.envs.inspection import layers_of
from rollpack.envs.varied_env import VariedEnv
from rollpack.envs.wrapping import GYMNASIUM_WRAPPERS, WrapperName
from rollpack.errors import InputError, RefusedError, UnknownEnvironmentError, abridged, require
from rollpack.policies.base import TrainingEnv
from rollpack.recipes.merging import overlay
from rollpack.recipes.request import as_task
from rollpack.recipes.schema import Recipe, RunSettings


class RecordedEnvironment:
    """The environment that a dataset names.

    A dataset may come from anyone, so it has no say in what is imported, or in which files are opened.

    `recipe` is the recorded one, but with the caller's imports and with the default [run] table.
    """

    def __init__(self, recorded: Recipe, family: TaskFamily[Any] | None, imports: Sequence[str], trust: bool) -> None:
        """Without a family, it is the one that has collected the recipe."""
        if not trust:
            _refuse_text_in(recorded.env)
        import_modules(imports)
        module, env_id = split_env_id(recorded.env.id or "")
        self._recorded_imports = [*recorded.imports, module] if module else recorded.imports
        env = changed(recorded.env, id=env_id)
        if env.wrappers:
            env = changed(env, wrappers=[_allowed(wrapper, imports) for wrapper in env.wrappers])
        self.recipe = changed(recorded, env=env, imports=list(imports), run=RunSettings.model_construct())
        self.family = family or registry.family_of_dataset(env)

    @classmethod
    def of(cls, provenance: Provenance, imports: Sequence[str], trust: bool) -> "RecordedEnvironment":
        """The environment of a collected dataset."""
        document = local_paths.recalled(Recipe.recorded(provenance).document())
        return cls(validate(Recipe, document, "the recorded recipe"), None, imports, trust)

    @classmethod
    def of_origin(
        cls, origin: Origin, imports: Sequence[str], trust: bool, float64: bool = False
    ) -> "RecordedEnvironment":
        """The environment of an imported dataset. `float64` says that its observations have not been narrowed."""
        if not origin.environment.get("id"):
            no_id = "Its environment has no Gymnasium id, so make_env cannot make it."
            if origin.is_recording:
                raise InputError(f"This is a recording. {' '.join(origin.notes) or no_id}")
            raise InputError("This dataset names no environment. Import it again with --env.")
        document = {"env": origin.environment, "imports": origin.imports, "record": {"float64": float64}}
        recipe = validate(Recipe, document, "the environment that the dataset names")
        import_modules(imports)
        env = changed(recipe.env, id=split_env_id(str(recipe.env.id))[1])
        family = registry.family_for(env, TrainingEnv())
        with _naming_the_module(str(env.id), [] if imports else origin.imports):
            registry.require_known(family, env)
        # Gymnasium's spec of an environment repeats the arguments that it is registered with. Those need no trust.
        spec = gymnasium.registry.get(str(env.id))
        if spec and env.kwargs:
            registered = json.loads(json.dumps(spec.kwargs, default=str))
            env = changed(
                env, kwargs={key: value for key, value in env.kwargs.items() if registered.get(key) != value} or None
            )
        return cls(changed(recipe, env=env), family, imports, trust)

    def collector(self, record: RecordSettings | None = None) -> Collector:
        """The environment's collector. `record` replaces the recorded table of that name."""
        return self._collector(self.recipe.env, record or self.recipe.record)

    def frame_rate(self) -> float:
        """How many steps make a second of the task's own time, or 0 if the task does not say."""
        known = self.family.frame_rate(self.recipe.env)
        return known or self.collector(RecordSettings.model_construct()).frame_rate

    def make_env(self, episode: Episode | None = None, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """With `episode`, the environment is as it was for that episode."""
        env = self.recipe.env
        if episode is not None:
            unknown = sorted(episode.variation.keys() - (env.vary.by_name() if env.vary else {}).keys())
            require(
                not unknown,
                f"This episode drew {abridged(unknown)}, but the dataset does not record how, so that cannot be set "
                "again. Call make_env on the dataset that was collected, or on a selection that was saved from it",
            )
        has_pixels = self.recipe.record.pixels is not None
        require(has_pixels or not kwargs.get("pixels"), "pixels=True needs a dataset that was made with record.pixels")
        if "max_episode_steps" in kwargs:
            env = overlay(env, as_task({"env.max_episode_steps": kwargs.pop("max_episode_steps")}).env)
        made = self._collector(env, self.recipe.record).make_env(**kwargs)
        return made if episode is None or episode.seed is None else _AsInEpisode(made, episode.seed)

    def _collector(self, env: registry.EnvSettings, record: RecordSettings) -> Collector:
        with _naming_the_module(str(env.id), [] if self.recipe.imports else self._recorded_imports):
            return registry.make_collector(self.family, env, record, TrainingEnv())


class _AsInEpisode(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps one episode's draws, and gives its seed to a first reset that has none."""

    def __init__(self, env: gymnasium.Env[Any, Any], seed: int) -> None:
        super().__init__(env)
        self._first_seed: int | None = seed
        for layer in layers_of(env):
            if isinstance(layer, VariedEnv):
                layer.hold_draws_of(seed)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        seed, self._first_seed = self._first_seed if seed is None else seed, None
        return self.env.reset(seed=seed, options=options)


def make_env(
    provenance: Provenance, layout: Layout, imports: Sequence[str], trust: bool, kwargs: dict[str, Any]
) -> gymnasium.Env[Any, Any]:
    """The Gymnasium environment of a collected or an imported dataset."""
    if provenance.origin is None:
        return RecordedEnvironment.of(provenance, imports, trust).make_env(**kwargs)
    float64 = any(spec.dtype == "float64" for spec in layout.observation_specs.values())
    env = RecordedEnvironment.of_origin(provenance.origin, imports, trust, float64).make_env(**kwargs)
    found = from_gymnasium(env.observation_space)
    shapes = {path: spec.shape for path, spec in spaces.specs_by_path(found, "observations").items()}
    if any(shapes.get(path) != spec.shape for path, spec in layout.observation_specs.items()):
        env.close()
        raise InputError(
            f"{provenance.env_name} gives {spaces.describe(found)}, but the dataset has "
            f"{spaces.describe(layout.observation_space)}. Its authors must have changed the observations."
        )
    return env


def frame_rate_of(root: Provenance, imports: Sequence[str], trust: bool) -> float:
    """How many steps of a collected or an imported dataset make a second, or 0 if that is not known."""
    if root.origin and root.origin.frame_rate:
        return root.origin.frame_rate
    # A wrapper may take any number of the environment's steps for one of its own.
    if root.env_table.get("wrappers") or not root.env_table.get("id"):
        return 0
    if root.origin:
        return RecordedEnvironment.of_origin(root.origin, imports, trust).frame_rate()
    return RecordedEnvironment.of(root, imports, trust).frame_rate()


@contextmanager
def _naming_the_module(env_id: str, recorded_imports: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except UnknownEnvironmentError as error:
        if not recorded_imports:
            raise
        module, _ = split_reference(recorded_imports[0])
        raise RefusedError(
            f"{env_id} needs the module {module!s:.200}, and a dataset may not import one by itself. If you trust "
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
    drawn = env.vary.by_name() if env.vary else {}
    tables += [("vary", {name: draw.listed}) for name, draw in drawn.items()]
    for key, table in tables:
        if any(isinstance(value, str) for value in trees.leaves(table, branches=(dict, list, tuple))):
            raise RefusedError(
                f"The dataset's env.{key}, {table!s:.200}, hold text that could name a file. If you trust them, "
                "pass --trust (trust=True in Python)."
            )
