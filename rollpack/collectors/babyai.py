"""BabyAI's levels, with minigrid's bot as their expert."""

from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollpack.collectors.base import Collector, GymnasiumSpec, ReferenceScores, TaskFamily, TaskList
from rollpack.collectors.gymnasium import GymnasiumCollector, factory_for, settled_by
from rollpack.collectors.settings import GymnasiumKeys, RecordSettings
from rollpack.common.settings import changed
from rollpack.dataset.schema.layout import GAVE_UP, Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.base import Outcome, Simulator, SimulatorWrapper
from rollpack.envs.factories import GymnasiumFactory
from rollpack.errors import import_extra
from rollpack.policies.base import TrainingEnv


class Level(NamedTuple):
    """A level's id in minigrid, and the mean returns that JAT measured on it."""

    id: str
    random_return: float
    expert_return: float


# These are the 39 levels of the JAT dataset, with the returns of jat/eval/rl/scores_dict.json in huggingface/jat.
# JAT ran v0 of Unlock and of GoToImpUnlock, which minigrid has since replaced.
LEVELS = {
    "babyai_action_obj_door": Level("BabyAI-ActionObjDoor-v0", 0.373, 0.987),
    "babyai_blocked_unlock_pickup": Level("BabyAI-BlockedUnlockPickup-v0", 0.001, 0.947),
    "babyai_boss_level": Level("BabyAI-BossLevel-v0", 0.062, 0.942),
    "babyai_boss_level_no_unlock": Level("BabyAI-BossLevelNoUnlock-v0", 0.056, 0.943),
    "babyai_find_obj_s5": Level("BabyAI-FindObjS5-v0", 0.077, 0.945),
    "babyai_go_to": Level("BabyAI-GoTo-v0", 0.131, 0.917),
    "babyai_go_to_door": Level("BabyAI-GoToDoor-v0", 0.452, 0.989),
    "babyai_go_to_imp_unlock": Level("BabyAI-GoToImpUnlock-v1", 0.071, 0.829),
    "babyai_go_to_local": Level("BabyAI-GoToLocal-v0", 0.162, 0.925),
    "babyai_go_to_obj": Level("BabyAI-GoToObj-v0", 0.134, 0.93),
    "babyai_go_to_obj_door": Level("BabyAI-GoToObjDoor-v0", 0.528, 0.991),
    "babyai_go_to_red_ball": Level("BabyAI-GoToRedBall-v0", 0.167, 0.925),
    "babyai_go_to_red_ball_grey": Level("BabyAI-GoToRedBallGrey-v0", 0.124, 0.917),
    "babyai_go_to_red_ball_no_dists": Level("BabyAI-GoToRedBallNoDists-v0", 0.136, 0.93),
    "babyai_go_to_red_blue_ball": Level("BabyAI-GoToRedBlueBall-v0", 0.124, 0.917),
    "babyai_go_to_seq": Level("BabyAI-GoToSeq-v0", 0.08, 0.939),
    "babyai_key_corridor": Level("BabyAI-KeyCorridor-v0", 0.0, 0.907),
    "babyai_mini_boss_level": Level("BabyAI-MiniBossLevel-v0", 0.07, 0.893),
    "babyai_move_two_across_s8n9": Level("BabyAI-MoveTwoAcrossS8N9-v0", 0.0, 0.964),
    "babyai_one_room_s8": Level("BabyAI-OneRoomS8-v0", 0.075, 0.918),
    "babyai_open": Level("BabyAI-Open-v0", 0.097, 0.952),
    "babyai_open_door": Level("BabyAI-OpenDoor-v0", 0.233, 0.988),
    "babyai_open_doors_order_n4": Level("BabyAI-OpenDoorsOrderN4-v0", 0.158, 0.987),
    "babyai_open_red_door": Level("BabyAI-OpenRedDoor-v0", 0.078, 0.915),
    "babyai_open_two_doors": Level("BabyAI-OpenTwoDoors-v0", 0.083, 0.983),
    "babyai_pickup": Level("BabyAI-Pickup-v0", 0.076, 0.916),
    "babyai_pickup_above": Level("BabyAI-PickupAbove-v0", 0.017, 0.908),
    "babyai_pickup_dist": Level("BabyAI-PickupDist-v0", 0.097, 0.856),
    "babyai_pickup_loc": Level("BabyAI-PickupLoc-v0", 0.085, 0.915),
    "babyai_put_next": Level("BabyAI-PutNextS7N4-v0", 0.002, 0.96),
    "babyai_put_next_local": Level("BabyAI-PutNextLocal-v0", 0.004, 0.915),
    "babyai_synth": Level("BabyAI-Synth-v0", 0.107, 0.934),
    "babyai_synth_loc": Level("BabyAI-SynthLoc-v0", 0.13, 0.94),
    "babyai_synth_seq": Level("BabyAI-SynthSeq-v0", 0.066, 0.947),
    "babyai_unblock_pickup": Level("BabyAI-UnblockPickup-v0", 0.077, 0.913),
    "babyai_unlock": Level("BabyAI-Unlock-v1", 0.032, 0.866),
    "babyai_unlock_local": Level("BabyAI-UnlockLocal-v0", 0.011, 0.978),
    "babyai_unlock_pickup": Level("BabyAI-UnlockPickup-v0", 0.0, 0.754),
    "babyai_unlock_to_unlock": Level("BabyAI-UnlockToUnlock-v0", 0.0, 0.964),
}


_ENTRY_POINT = "rollpack.envs.babyai_level:make_level"
_NAME_BY_SPELLING = {
    spelling: name for name, level in LEVELS.items() for spelling in (name, name.replace("_", "-"), level.id.lower())
}


class BabyAiFamily(TaskFamily[GymnasiumKeys]):
    """The levels of the JAT dataset, by JAT's names or minigrid's ids."""

    keys = GymnasiumKeys

    def claims(self, env: GymnasiumKeys) -> bool:
        return self.canonical_name(str(env.id)) is not None

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        import_extra("minigrid", "babyai", "BabyAI")
        name = str(self.canonical_name(str(env.id)))
        factory = factory_for(EnvSpec(_spec_id(name), _ENTRY_POINT, kwargs={"level": LEVELS[name].id}), env)
        return BabyAiCollector(factory, changed(settled_by(factory, env), id=name), record)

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
    """Runs a level, with a column that marks where the bot gave up."""

    def __init__(self, factory: GymnasiumFactory, env: GymnasiumKeys, record: RecordSettings) -> None:
        from rollpack.envs.babyai_level import BotExpert

        super().__init__(factory, env, record)
        self.instruction = attrgetter("unwrapped.mission")
        # Only the bot ever gives up, but all sources of a dataset must have the same columns.
        self.layout = self.layout.with_columns({GAVE_UP: Column(np.dtype(bool))})
        # The bot expects each of its actions to be taken once. If they are repeated, it loses its way.
        self.expert = BotExpert() if (env.frame_skip or 1) == 1 else None

    def simulator(self, lanes: int) -> Simulator:
        return TruncateOnGivingUp(super().simulator(lanes))


class TruncateOnGivingUp(SimulatorWrapper):
    """Truncates an episode at the step where the bot gives up, which its actor marks beside the action."""

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        outcome = self._simulator.step(lanes, actions)
        if GAVE_UP not in actions:
            outcome.columns[GAVE_UP] = np.zeros(len(lanes), bool)
            return outcome
        outcome.columns[GAVE_UP] = actions[GAVE_UP]
        return outcome._replace(truncated=outcome.truncated | actions[GAVE_UP])


def _spec_id(name: str) -> str:
    return f"rollpack/{name}-v0"
