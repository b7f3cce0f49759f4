"""Atari games just as `gymnasium.make` gives them, with whole screens or the RAM, and without rollpack's pipelines."""

import importlib
from typing import Annotated, Any, Literal

from pydantic import Field

from rollpack.collectors.base import Collector, EnvKeys
from rollpack.collectors.families.atari import names
from rollpack.collectors.families.base import GymnasiumSpec
from rollpack.collectors.families.general import GeneralFamily, GymnasiumKeys
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common.settings import Lowercase, changed
from rollpack.errors import require
from rollpack.policies.base import TrainingEnv

_PLAIN = "gymnasium"


class PipelineKeys(EnvKeys):
    pipeline: Annotated[Literal["envpool", "sample-factory", "sb3", "gymnasium"] | None, Lowercase] = Field(
        None, description="Atari: which library's preprocessing of the screen to reproduce. gymnasium has none."
    )


class PlainAtariKeys(GymnasiumKeys, PipelineKeys):
    pass


class PlainAtariFamily(GeneralFamily):
    keys = PlainAtariKeys

    def claims(self, env: Any) -> bool:
        """Arguments or wrappers for a Gymnasium id can only be meant for Gymnasium's own environment."""
        is_implied = env.pipeline is None and (env.kwargs or env.wrappers) and names.is_gymnasium_id(env.id)
        return bool(env.pipeline == _PLAIN or is_implied) and names.is_game(env.id)

    def claims_for(self, env: Any, training: TrainingEnv) -> bool:
        is_as_trained = env.pipeline is None and training.keys.get("pipeline") == _PLAIN
        return self.claims(changed(env, pipeline=_PLAIN) if is_as_trained else env)

    def require_known(self, env: GymnasiumKeys) -> None:
        require(
            names.is_gymnasium_id(str(env.id)),
            f"Without preprocessing, a game needs its Gymnasium id, such as ALE/Pong-v5, and not {env.id}",
        )
        _register_games()
        super().require_known(_with_namespace(env))

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        as_trained = {"obs_type": training.keys["obs_type"]} if "obs_type" in training.keys else {}
        env = changed(_with_namespace(env), pipeline=_PLAIN, kwargs=as_trained | (env.kwargs or {}))
        return super().collector(env, record, training)

    def known_names(self) -> list[str]:
        return []

    def gymnasium_spec(self, env: GymnasiumKeys) -> GymnasiumSpec | None:
        _register_games()
        return super().gymnasium_spec(env)


def _with_namespace(env: GymnasiumKeys) -> GymnasiumKeys:
    """An agent's file is named Pong-v5, since it cannot be named ALE/Pong-v5."""
    env_id = str(env.id)
    return changed(env, id=f"ALE/{env_id}") if env_id.endswith("-v5") and "/" not in env_id else env


def _register_games() -> None:
    importlib.import_module("ale_py")
