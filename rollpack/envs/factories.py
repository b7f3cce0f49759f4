"""Makes environments from Gymnasium's registry, Sample Factory's or a function, also on a machine without a screen."""

import copy
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rollpack.common import sample_factory
from rollpack.common.documents import parse_json
from rollpack.common.user_modules import import_modules
from rollpack.errors import InputError, UnknownEnvironmentError, require


@dataclass(frozen=True)
class GymnasiumFactory:
    """Makes an environment with `gymnasium.make`, and can be pickled for workers.

    It holds the spec and not just the id, so that an environment which a script has registered reaches them too.
    """

    spec: EnvSpec
    max_episode_steps: int | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, **extra: Any) -> gymnasium.Env[Any, Any]:
        if "mujoco" in str(self.spec.entry_point):
            importlib.import_module("mujoco")
        _silence_any_mujoco()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Gymnasium warns whenever a newer version of the task exists.
            return gymnasium.make(
                self.spec, max_episode_steps=self.max_episode_steps, disable_env_checker=True, **self.kwargs | extra
            )

    @property
    def arguments(self) -> dict[str, Any]:
        """The environment's arguments, from the registry and the recipe together."""
        return self.spec.kwargs | self.kwargs


@dataclass(frozen=True)
class SampleFactoryFactory:
    """Makes an environment that is registered with Sample Factory, and can be pickled for workers."""

    name: str
    config_json: str

    def __call__(self, **extra: Any) -> gymnasium.Env[Any, Any]:
        config = sample_factory.full_config(parse_json(self.config_json, "env.sample_factory_config"))
        from sample_factory.envs.create_env import create_env
        from sample_factory.utils.attr_dict import AttrDict

        # Every lane is told the same place, since an episode must not depend on where it runs.
        place = AttrDict(worker_index=0, vector_index=0, env_id=0)
        env = create_env(self.name, config, place, **extra)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Gymnasium warns when an attribute is looked up through a wrapper.
            if getattr(env, "is_multiagent", False) or getattr(env, "num_agents", 1) > 1:
                raise InputError(f"{self.name} has several agents or is vectorised. rollpack needs a single agent.")
        return env


@dataclass(frozen=True)
class FunctionFactory:
    """Makes an environment with a function of the user's, and can be pickled for workers."""

    function: Callable[..., Any]
    arguments: dict[str, Any]

    def __call__(self, **extra: Any) -> Any:
        arguments = copy.deepcopy(self.arguments | extra)
        if "seed" in self._parameters and self._parameters["seed"].default is inspect.Parameter.empty:
            arguments.setdefault("seed", 0)
        # A function that takes no render mode may have chosen the wanted one itself.
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        is_unheard = "render_mode" in extra and not (takes_any or "render_mode" in self._parameters)
        render_mode = arguments.pop("render_mode") if is_unheard else None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Gymnasium warns whenever a newer version of the task exists.
            env = self.function(**arguments)
        require(
            render_mode is None or env.render_mode == render_mode,
            "To draw pictures, the function that makes the environment needs an argument `render_mode`",
        )
        _silence_any_mujoco()
        return env

    def with_seed(self, seed: int) -> "FunctionFactory":
        """The same factory, but its function gets this seed if it takes one that the recipe leaves open."""
        return replace(self, arguments={"seed": seed} | self.arguments) if "seed" in self._parameters else self

    @property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters


def _silence_any_mujoco() -> None:
    if "mujoco" in sys.modules:
        from rollpack.envs.mujoco.stability import silence_mujoco

        silence_mujoco()


def newer_versions(env_id: str) -> list[str]:
    """The registered ids of the same task with a higher version, nearest first."""
    task, _, version = env_id.rpartition("-v")
    if not version.isdecimal():
        return []
    specs = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0].lower() == task.lower()]
    by_version = {spec.version or 0: spec.id for spec in specs}
    return [by_version[number] for number in sorted(by_version) if number > int(version)]


def find_spec(env_id: str) -> EnvSpec:
    """Looks up an id in any letter case, or Gymnasium's MODULE:ID. An id without a version means the newest."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_modules([module])
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    matches = []
    for spec in gymnasium.registry.values():
        with_version = spec.id.lower()
        if name.lower() in (with_version, with_version.rpartition("-v")[0]):
            matches.append(spec)
    if not matches:
        raise UnknownEnvironmentError(f"Unknown environment {env_id}.")
    return max(matches, key=lambda spec: spec.version or 0)


def has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def renders_off_screen(env_kwargs: dict[str, Any]) -> bool:
    return env_kwargs.get("render_mode") not in (None, "human")


def choose_mujoco_backend() -> None:
    """Keeps Gymnasium and DeepMind Control from opening a window where there is no screen. Workers inherit this."""
    if has_display():
        return
    from rollpack.envs.mujoco.camera import find_driver

    os.environ["MUJOCO_GL"] = backend = find_driver().backend
    # DeepMind Control reads the variable as this module is imported.
    chooser = sys.modules.get("dm_control._render")
    if chooser is not None and backend != chooser.BACKEND:
        importlib.reload(chooser)
