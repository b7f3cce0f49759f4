"""Any environment in Gymnasium's registry that no other family claims."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from pydantic import Field

from rollpack.collectors.base import Collector, WrappingKeys
from rollpack.collectors.families.base import GymnasiumSpec, TaskFamily, in_agent_steps, registered_spec
from rollpack.collectors.gymnasium_collector import GymnasiumCollector
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common.settings import changed
from rollpack.envs.factories import GymnasiumFactory, find_spec
from rollpack.policies.base import TrainingEnv


class GymnasiumKeys(WrappingKeys):
    kwargs: dict[str, Any] | None = Field(None, description="Arguments for gymnasium.make.")


class GeneralFamily(TaskFamily[GymnasiumKeys]):
    keys: type[GymnasiumKeys] = GymnasiumKeys

    def claims(self, env: GymnasiumKeys) -> bool:
        return True

    def require_known(self, env: GymnasiumKeys) -> None:
        find_spec(str(env.id))

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        factory = factory_for(find_spec(str(env.id)), env)
        return GymnasiumCollector(factory, settled_by(factory, env), record)

    def known_names(self) -> list[str]:
        return list(gymnasium.registry)

    def gymnasium_spec(self, env: GymnasiumKeys) -> GymnasiumSpec | None:
        return registered_spec(env.id, env.kwargs or {})


def factory_for(spec: EnvSpec, env: GymnasiumKeys) -> GymnasiumFactory:
    """The factory's time limit counts frames, while the recipe's counts the agent's steps."""
    frame_limit = spec.max_episode_steps
    if env.max_episode_steps and env.max_episode_steps != in_agent_steps(frame_limit, env):
        frame_limit = env.max_episode_steps * (env.frame_skip or 1)
    return GymnasiumFactory(spec, frame_limit, env.kwargs or {})


def settled_by(factory: GymnasiumFactory, env: GymnasiumKeys) -> GymnasiumKeys:
    """The [env] table, with the exact id and the time limit that the factory will use."""
    limit = in_agent_steps(factory.max_episode_steps, env)
    return changed(env, id=factory.spec.id, max_episode_steps=limit, kwargs=factory.kwargs or None)
