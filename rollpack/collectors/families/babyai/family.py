"""BabyAI's levels: their names, their reference scores, and the mark on an episode that the bot gave up."""

from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollpack.collectors.base import Collector
from rollpack.collectors.families.babyai.levels import LEVELS
from rollpack.collectors.families.base import GymnasiumSpec, ReferenceScores, TaskFamily, TaskList
from rollpack.collectors.families.general import GymnasiumKeys, factory_for, settled_by
from rollpack.collectors.gymnasium_collector import GymnasiumCollector
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common.settings import changed
from rollpack.dataset.schema.layout import GAVE_UP, Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.base import Simulator
from rollpack.errors import import_extra
from rollpack.policies.base import Actor, PolicyActor, TrainingEnv

_ENTRY_POINT = "rollpack.envs.babyai_level:make_level"
_NAME_BY_SPELLING = {
    spelling: name for name, level in LEVELS.items() for spelling in (name, name.replace("_", "-"), level.id.lower())
}


class BabyAiFamily(TaskFamily[GymnasiumKeys]):
    keys = GymnasiumKeys

    def claims(self, env: GymnasiumKeys) -> bool:
        return self.canonical_name(str(env.id)) is not None

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        import_extra("minigrid", "babyai", "BabyAI")
        from rollpack.envs.babyai_level import BotExpert

        name = str(self.canonical_name(str(env.id)))
        factory = factory_for(EnvSpec(_spec_id(name), _ENTRY_POINT, kwargs={"level": LEVELS[name].id}), env)
        collector = BabyAiCollector(factory, changed(settled_by(factory, env), id=name), record)
        collector.layout = collector.layout.with_columns({GAVE_UP: Column(np.dtype(bool))})
        # The bot expects each of its actions to be taken once. If they are repeated, it loses its way.
        collector.expert = BotExpert() if (env.frame_skip or 1) == 1 else None
        return collector

    def canonical_name(self, name: str) -> str | None:
        return _NAME_BY_SPELLING.get(name.lower())

    def task_list(self) -> TaskList:
        return TaskList("BabyAI levels (with the extra [babyai])", {name: level.id for name, level in LEVELS.items()})

    def reference_scores(self, env_id: str) -> ReferenceScores | None:
        level = LEVELS.get(env_id)
        if level is None:
            return None
        explanation = "0 is random play and 100 the bot, as JAT measured them."
        return ReferenceScores(level.random_return, level.expert_return, "Expert-normalised", explanation)

    def jat_name(self, env_id: str) -> str | None:
        return env_id.replace("_", "-") if env_id in LEVELS else None

    def gymnasium_spec(self, env: GymnasiumKeys) -> GymnasiumSpec:
        kwargs: dict[str, Any] = {"level": LEVELS[str(env.id)].id, **(env.kwargs or {})}
        return GymnasiumSpec(_spec_id(str(env.id)), _ENTRY_POINT, kwargs)


class BabyAiCollector(GymnasiumCollector):
    def actor(self, policy: PolicyActor, simulator: Simulator) -> Actor:
        return GiveUpMarkingActor(super().actor(policy, simulator))


class GiveUpMarkingActor:
    """Only the expert ever gives up, but all sources of a dataset must have the same columns."""

    def __init__(self, policy: Actor) -> None:
        self._policy = policy

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._policy.begin(lane, episode_id, noise_seed)

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        return {GAVE_UP: np.zeros(len(lanes), bool)} | self._policy.act(lanes, observations)


def _spec_id(name: str) -> str:
    return f"rollpack/{name}-v0"
