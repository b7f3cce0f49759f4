"""Atari games: their keys and defaults, and how lists and exports name them."""

import logging
from typing import Any

from pydantic import Field

from rollpack.collectors.base import Collector
from rollpack.collectors.families.atari import names
from rollpack.collectors.families.atari.plain import PipelineKeys
from rollpack.collectors.families.atari.scores import RANDOM_AND_HUMAN_SCORES
from rollpack.collectors.families.base import GymnasiumSpec, ReferenceScores, TaskFamily, TaskList
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common.settings import changed, validate
from rollpack.errors import require
from rollpack.policies.base import TrainingEnv

log = logging.getLogger(__name__)

_DEFAULTS = {
    "pipeline": "envpool",
    "noop_max": 30,
    "sticky_actions": 0.0,
    "auto_fire": True,
    "frame_skip": 4,
    "frame_stack": 4,
}
_MAX_FRAMES = 108_000
# Under the envpool pipeline, Sample Factory's name for this one game means a limit of 18,000 frames.
_ENVPOOL_MONTEZUMA_STEPS = 4500


class AtariKeys(PipelineKeys):
    noop_max: int | None = Field(None, ge=0, le=1000, description="Atari: the most frames to idle at the start.")
    sticky_actions: float | None = Field(
        None, ge=0, lt=1, description="Atari: the chance, at each frame, that the previous action is repeated."
    )
    auto_fire: bool | None = Field(None, description="Atari: press FIRE at the start and after each lost life.")


class AtariFamily(TaskFamily[AtariKeys]):
    keys = AtariKeys
    known_to_repeat = True
    spec_covers_frames = True
    training_keys = ("pipeline", "frame_skip", "frame_stack")

    def claims(self, env: AtariKeys) -> bool:
        return names.is_game(str(env.id))

    def claims_recorded(self, env: AtariKeys) -> bool:
        """Only a real game records a pipeline. That tells it from a namesake whose module is not imported now."""
        return env.pipeline is not None and self.claims(env)

    def require_as_named(self, env: AtariKeys, training: TrainingEnv) -> None:
        if env.frame_skip is None:
            _require_known_frame_skip(str(env.id), training)

    def collector(self, env: AtariKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        from rollpack.collectors.families.atari.collector import AtariCollector

        rom = str(names.rom_of(str(env.id)))
        env = self._with_defaults(env, training)
        limit = env.max_episode_steps or _default_time_limit(rom, env)
        env = changed(env, id=names.task_name(rom), max_episode_steps=limit, clip_actions=None)
        return AtariCollector(_rules(env), env, record)

    def canonical_name(self, name: str) -> str | None:
        return names.rom_of(name)

    def task_list(self) -> TaskList:
        tasks = {name: f"{names.camel_case(rom)}NoFrameskip-v4" for name, rom in names.ROM_BY_TASK.items()}
        return TaskList("Atari tasks (ids such as ALE/Pong-v5 work too, and have sticky actions)", tasks)

    def known_names(self) -> list[str]:
        return [*names.ROM_BY_TASK, *(f"{names.camel_case(rom)}NoFrameskip-v4" for rom in names.ROM_BY_TASK.values())]

    def reference_scores(self, env_id: str) -> ReferenceScores | None:
        scores = RANDOM_AND_HUMAN_SCORES.get(env_id)
        if scores is None:
            return None
        return ReferenceScores(
            *scores, "Human-normalised", "0 is random play and 100 a human tester, without sticky actions."
        )

    def makes_task_harder(self, env: AtariKeys) -> bool:
        usual_limit = _default_time_limit(str(names.rom_of(str(env.id))), env)
        return bool(env.sticky_actions) or (env.max_episode_steps or usual_limit) < usual_limit

    def advice_for_variety(self, env: AtariKeys) -> str | None:
        return None if env.sticky_actions else "env.sticky_actions=0.25 makes games differ."

    def jat_name(self, env_id: str) -> str | None:
        rom = names.rom_of(env_id)
        return None if rom is None else f"atari-{rom.replace('_', '')}"

    def gymnasium_spec(self, env: AtariKeys) -> GymnasiumSpec:
        return GymnasiumSpec(f"rollpack/{env.id}-v0", "rollpack.envs.atari_gym:AtariEnv", {"rules": _rules(env)})

    def _with_defaults(self, env: AtariKeys, training: TrainingEnv) -> AtariKeys:
        """A key that the recipe leaves out is as the policy was trained, or as the id means, or has its default."""
        defaults = _DEFAULTS | _keys_meant_by(str(env.id))
        missing = {key: default for key, default in defaults.items() if getattr(env, key) is None}
        for key in self.training_keys:
            if key not in training.keys:
                continue
            if key in missing:
                missing[key] = training.keys[key]
            elif getattr(env, key) != training.keys[key]:
                log.warning(
                    "env.%s is %s, but the policy was trained with %s.", key, getattr(env, key), training.keys[key]
                )
        checked = validate(AtariKeys, missing, "the policy's config")
        return changed(env, **{key: getattr(checked, key) for key in missing})


def _keys_meant_by(env_id: str) -> dict[str, Any]:
    meaning = names.meaning_of(env_id)
    if meaning is None:
        return {}
    # An id without a frame skip is there to leave the skipping to the preprocessing.
    frame_skip = _DEFAULTS["frame_skip"] if meaning.frame_skip in (1, None) else meaning.frame_skip
    return {"sticky_actions": meaning.sticky_actions, "frame_skip": frame_skip}


def _require_known_frame_skip(env_id: str, training: TrainingEnv) -> None:
    """For a recipe that does not set `frame_skip`."""
    asked_for, trained_on = names.meaning_of(env_id), names.meaning_of(training.id or env_id)
    require(
        asked_for is None or asked_for.frame_skip is not None,
        f"{env_id} repeats each action for a random number of frames, which no pipeline does. Set env.pipeline = "
        '"gymnasium" for that very environment, or env.frame_skip for a fixed number',
    )
    require(
        trained_on is None or trained_on.frame_skip == 1 or training.keys.get("pipeline") != "sb3",
        f"{training.id or env_id} skips frames unless it is told not to, and in training AtariWrapper skipped "
        "them too. Set env.frame_skip to the product of the two: 16 if both skipped 4, and 4 if only one did",
    )


def _default_time_limit(rom: str, env: AtariKeys) -> int:
    if rom == "montezuma_revenge" and env.pipeline == "envpool" and not names.is_gymnasium_id(str(env.id)):
        return _ENVPOOL_MONTEZUMA_STEPS
    return _MAX_FRAMES // (env.frame_skip or 1)


def _rules(env: AtariKeys) -> dict[str, Any]:
    """The fields of a `GameRules`."""
    return {"rom": names.rom_of(str(env.id))} | {key: getattr(env, key) for key in _DEFAULTS}
