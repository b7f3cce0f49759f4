"""Picklable makers of single environments, from Gymnasium's registry or Sample Factory's."""

import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rollpack.documents import parse_json
from rollpack.envs import names
from rollpack.errors import InputError, suggestion
from rollpack.plugins import import_modules, sample_factory_config

_STOCK_FACTORIES = ("sf_examples.atari.", "sf_examples.mujoco.", "sf_examples.envpool.")


@dataclass(frozen=True)
class GymnasiumFactory:
    """Carries the spec itself, so that what a script has registered exists in its workers too."""

    spec: EnvSpec
    max_episode_steps: int | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, **extra: Any) -> gymnasium.Env[Any, Any]:
        if "mujoco" in sys.modules or "mujoco" in str(self.spec.entry_point):
            from rollpack.envs.mujoco_health import silence_mujoco

            silence_mujoco()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # chiefly that a newer version of the task exists
            return gymnasium.make(
                self.spec, max_episode_steps=self.max_episode_steps, disable_env_checker=True, **self.kwargs, **extra
            )


@dataclass(frozen=True)
class SampleFactoryFactory:
    name: str
    config_json: str

    def __call__(self, **extra: Any) -> gymnasium.Env[Any, Any]:
        config = sample_factory_config(parse_json(self.config_json, "env.sample_factory_config"))
        from sample_factory.envs.create_env import create_env

        # The same for every lane, since an episode must not depend on where it runs.
        position = type(config)(worker_index=0, vector_index=0, env_id=0)
        env = create_env(self.name, config, position, **extra)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if getattr(env, "is_multiagent", False) or getattr(env, "num_agents", 1) > 1:
                raise InputError(f"{self.name} has several agents or is vectorised. rollpack needs a single agent.")
        return env


def is_custom_sample_factory_env(name: str) -> bool:
    """Whether a module has registered this name with Sample Factory, other than for one of its stock tasks."""
    context = sys.modules.get("sample_factory.algo.utils.context")
    factory = context.global_env_registry().get(name) if context else None
    return factory is not None and not getattr(factory, "__module__", "").startswith(_STOCK_FACTORIES)


def find_spec(env_id: str) -> EnvSpec:
    """Takes any letter case, an id without a version, and Gymnasium's MODULE:ID."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_modules([module])
    specs = list(gymnasium.registry.values())
    matches = [spec for spec in specs if spec.id == name] or [
        spec for spec in specs if name.lower() in (spec.id.lower(), spec.id.lower().rpartition("-v")[0])
    ]
    if matches:
        return max(matches, key=lambda spec: spec.version or 0)
    known = [*names.ATARI_TASKS, *names.MUJOCO_TASKS, *gymnasium.registry]
    known += [rom.title().replace("_", "") + "NoFrameskip-v4" for rom in names.ATARI_TASKS.values()]
    raise InputError(
        f"Unknown environment {env_id}.{suggestion(name, known)} `rollpack list` shows the built-in tasks; for one "
        "of your own, pass --import MODULE with the module that registers it."
    )
