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
# Under the envpool pipeline, this one game has a limit of 18,000 frames.
_ENVPOOL_MONTEZUMA_STEPS = 4500


class AtariKeys(PipelineKeys):
    noop_max: int | None = Field(None, ge=0, le=1000, description="Atari: the most frames to idle at the start.")
    sticky_actions: float | None = Field(
        None, ge=0, lt=1, description="Atari: the chance, at each frame, that the previous action is repeated."
    )
    auto_fire: bool | None = Field(None, description="Atari: press FIRE at the start and after each lost life.")
    portable_resize: bool | None = Field(
        None, description="Atari: resize without OpenCV, which rounds otherwise on ARM. A portable source turns it on."
    )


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

    def collector(self, env: AtariKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        from rollpack.collectors.families.atari.collector import AtariCollector

        typed_id = str(env.id).lower()
        if ("ale/" in typed_id or typed_id.endswith("-v0")) and env.sticky_actions is None:
            log.warning("%s runs without sticky actions here. For Gymnasium's, set env.sticky_actions=0.25.", env.id)
        rom = str(names.rom_of(str(env.id)))
        env = self._with_defaults(env, training)
        limit = env.max_episode_steps or _default_time_limit(rom, env)
        env = changed(env, id=names.task_name(rom), max_episode_steps=limit, clip_actions=None)
        return AtariCollector(_rules(env), env, record)

    def canonical_name(self, name: str) -> str | None:
        return names.rom_of(name)

    def task_list(self) -> TaskList:
        tasks = {name: f"ALE/{names.camel_case(rom)}-v5" for name, rom in names.ROM_BY_TASK.items()}
        return TaskList("Atari tasks (the NoFrameskip-v4 ids work too)", tasks)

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
        """A key that the recipe leaves out is as the policy was trained, or else has its default."""
        missing = {key: default for key, default in _DEFAULTS.items() if getattr(env, key) is None}
        for key in self.training_keys:
            if key not in training.keys:
                continue
            if key in missing:
                missing[key] = training.keys[key]
            elif getattr(env, key) != training.keys[key]:
                log.warning(
                    "env.%s is %s, but the policy was trained with %s.", key, getattr(env, key), training.keys[key]
                )
        if env.portable_resize is None and training.wants_portable:
            missing["portable_resize"] = True
        checked = validate(AtariKeys, missing, "the policy's config")
        return changed(env, **{key: getattr(checked, key) for key in missing})


def _default_time_limit(rom: str, env: AtariKeys) -> int:
    if rom == "montezuma_revenge" and env.pipeline == "envpool":
        return _ENVPOOL_MONTEZUMA_STEPS
    return _MAX_FRAMES // (env.frame_skip or 1)


def _rules(env: AtariKeys) -> dict[str, Any]:
    """The fields of a `GameRules`. Earlier releases lack `portable_resize`, so it is left out unless it is on."""
    rules = {"rom": names.rom_of(str(env.id))} | {key: getattr(env, key) for key in _DEFAULTS}
    return rules | {"portable_resize": True} if env.portable_resize else rules
