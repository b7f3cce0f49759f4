"""Environments that a user's module has registered with Sample Factory."""

from pydantic import Field

from rollpack.collectors.base import Collector, GymnasiumSpec, TaskFamily, registered_spec
from rollpack.collectors.gymnasium import GymnasiumCollector
from rollpack.collectors.settings import RecordSettings, WrappingKeys
from rollpack.common import sample_factory
from rollpack.common.settings import changed
from rollpack.envs.factories import SampleFactoryFactory, find_spec
from rollpack.errors import InputError, require
from rollpack.policies.base import TrainingEnv


class SampleFactoryKeys(WrappingKeys):
    """The [env] keys of an environment that Sample Factory makes."""

    sample_factory_config: str | None = Field(
        None, description="Filled in for a custom Sample Factory environment: the config it is made with, as JSON."
    )


class SampleFactoryFamily(TaskFamily[SampleFactoryKeys]):
    """The environments that Sample Factory's `create_env` makes from a policy's config."""

    keys = SampleFactoryKeys

    def claims(self, env: SampleFactoryKeys) -> bool:
        return env.sample_factory_config is not None or sample_factory.has_custom_environment(str(env.id))

    def claims_recorded(self, env: SampleFactoryKeys) -> bool:
        # These tasks take no `kwargs`. A dataset with some is of a built-in task that a module has registered too.
        return self.claims(env) and not getattr(env, "kwargs", None)

    def require_known(self, env: SampleFactoryKeys) -> None:
        if not sample_factory.has_custom_environment(str(env.id)):
            find_spec(str(env.id))  # Usually the user's module has not been imported, and this says so.
            raise InputError(f"env.sample_factory_config does not apply to {env.id}. Remove it.")

    def collector(self, env: SampleFactoryKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        require(
            not (env.vary and env.vary.kwargs), f"env.vary.kwargs does not apply to {env.id}, which takes no arguments"
        )
        config = env.sample_factory_config or training.keys.get("sample_factory_config", "{}")
        factory = SampleFactoryFactory(str(env.id), config)
        return GymnasiumCollector(factory, changed(env, sample_factory_config=config), record)

    def gymnasium_spec(self, env: SampleFactoryKeys) -> GymnasiumSpec | None:
        # A module may have registered one of Gymnasium's own environments with Sample Factory, under its id.
        return registered_spec(env.id, {})
