"""Any environment in Gymnasium's registry that no other family claims."""

from typing import Any

import gymnasium
from pydantic import Field

from rollpack.collectors.base import Collector, ReuseKeys
from rollpack.collectors.families.base import GymnasiumSpec, TaskFamily, registered_spec
from rollpack.collectors.gymnasium_collector import GymnasiumCollector
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common.settings import changed
from rollpack.envs.factories import GymnasiumFactory, find_spec
from rollpack.policies.base import TrainingEnv


class GymnasiumKeys(ReuseKeys):
    kwargs: dict[str, Any] | None = Field(None, description="Arguments for gymnasium.make.")


class GeneralFamily(TaskFamily[GymnasiumKeys]):
    keys = GymnasiumKeys

    def claims(self, env: GymnasiumKeys) -> bool:
        return True

    def require_known(self, env: GymnasiumKeys) -> None:
        find_spec(str(env.id))

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        factory = registered_factory(str(env.id), env)
        return GymnasiumCollector(factory, settled_by(factory, env), record)

    def known_names(self) -> list[str]:
        return list(gymnasium.registry)

    def gymnasium_spec(self, env: GymnasiumKeys) -> GymnasiumSpec | None:
        return registered_spec(env.id, env.kwargs or {})


def registered_factory(env_id: str, env: GymnasiumKeys) -> GymnasiumFactory:
    spec = find_spec(env_id)
    return GymnasiumFactory(spec, env.max_episode_steps or spec.max_episode_steps, env.kwargs or {})


def settled_by(factory: GymnasiumFactory, env: GymnasiumKeys) -> GymnasiumKeys:
    """The [env] table, with the exact id and the time limit that the factory will use."""
    return changed(env, id=factory.spec.id, max_episode_steps=factory.max_episode_steps, kwargs=factory.kwargs or None)
