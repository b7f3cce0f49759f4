"""Atari games, either preprocessed as a policy was trained or just as `gymnasium.make` gives them.

Their names and scores are in atari_games.py, and the emulator is run by envs/atari.py.
"""

import importlib
import logging
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Annotated, Any, Literal

import gymnasium
import numpy as np
from pydantic import Field

from rollpack.collectors import atari_games
from rollpack.collectors.base import (
    Collector,
    GymnasiumSpec,
    Instruction,
    ReferenceScores,
    TaskFamily,
    TaskList,
    VectorFacts,
)
from rollpack.collectors.gymnasium import GymnasiumFamily
from rollpack.collectors.settings import EnvKeys, GymnasiumKeys, RecordSettings
from rollpack.common import versions
from rollpack.common.settings import Lowercase, changed, validate
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage.files import sha256_of
from rollpack.envs.as_stored import PixelsAsStored
from rollpack.envs.probes import Probe, picture_probe
from rollpack.errors import require
from rollpack.policies.base import PolicyActor, TrainingEnv

if TYPE_CHECKING:
    from rollpack.envs.atari import AtariSimulator

log = logging.getLogger(__name__)

_DEFAULTS = {
    "pipeline": "envpool",
    "noop_max": 30,
    "sticky_actions": 0.0,
    "auto_fire": True,
    "frame_skip": 4,
    "frame_stack": 4,
}
_PLAIN = "gymnasium"  # This pipeline does no preprocessing.
_FORCED = "infos/forced"  # This column marks the steps at which rollpack pressed FIRE for the policy.
_MAX_FRAMES = 108_000
# Under the envpool pipeline, Sample Factory's name for this one game means a limit of 18,000 frames.
_ENVPOOL_MONTEZUMA_STEPS = 4500


class PipelineKeys(EnvKeys):
    """The key that chooses between the two Atari families."""

    pipeline: Annotated[Literal["envpool", "sample-factory", "sb3", "gymnasium"] | None, Lowercase] = Field(
        None,
        description="Atari: which library's preprocessing of the screen to reproduce. `gymnasium` has none, and gives "
        "whole screens or the RAM. Default: as in training.",
    )


class AtariKeys(PipelineKeys):
    """The [env] keys of a preprocessed game."""

    noop_max: int | None = Field(
        None,
        ge=0,
        le=1000,
        description="Atari: a game starts with a random number of idle frames, up to this many. Default: 30.",
    )
    sticky_actions: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Atari: the chance, at each frame, that the previous action is repeated. Default: what the id has "
        "in Gymnasium, such as 0.25 for `ALE/Pong-v5`, and 0 for a name such as `atari_pong`.",
    )
    auto_fire: bool | None = Field(
        None, description="Atari: press FIRE at the start and after each lost life. Default: true."
    )


class PlainAtariKeys(GymnasiumKeys, PipelineKeys):
    """The [env] keys of a game that runs through `gymnasium.make`."""


class AtariFamily(TaskFamily[AtariKeys]):
    """Atari games as policies are usually trained on them, with stacks of gray 84 by 84 frames."""

    keys = AtariKeys
    known_to_repeat = True
    spec_covers_frames = True
    training_keys = ("pipeline", "frame_skip", "frame_stack")

    def claims(self, env: AtariKeys) -> bool:
        return atari_games.is_game(str(env.id))

    def claims_recorded(self, env: AtariKeys) -> bool:
        # Only a real game records a pipeline. That tells it from a namesake whose module is not imported now.
        return env.pipeline is not None and self.claims(env)

    def require_as_named(self, env: AtariKeys, training: TrainingEnv) -> None:
        if env.frame_skip is None:
            _require_known_frame_skip(str(env.id), training)

    def collector(self, env: AtariKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        rom = str(atari_games.rom_of(str(env.id)))
        env = self._with_defaults(env, training)
        limit = env.max_episode_steps or _default_time_limit(rom, env)
        env = changed(env, id=atari_games.task_name(rom), max_episode_steps=limit, clip_actions=None)
        return AtariCollector(env, record)

    def canonical_name(self, name: str) -> str | None:
        return atari_games.rom_of(name)

    def task_list(self) -> TaskList:
        tasks = {name: f"{atari_games.camel_case(rom)}NoFrameskip-v4" for name, rom in atari_games.ROM_BY_TASK.items()}
        return TaskList("Atari tasks (ids such as ALE/Pong-v5 work too, and have sticky actions)", tasks)

    def known_names(self) -> list[str]:
        tasks = self.task_list().tasks
        return [*tasks, *tasks.values()]

    def reference_scores(self, env_id: str) -> ReferenceScores | None:
        scores = atari_games.RANDOM_AND_HUMAN_SCORES.get(env_id)
        if scores is None:
            return None
        return ReferenceScores(
            *scores, "Human-normalised", "0 is random play and 100 a human tester, without sticky actions."
        )

    def makes_task_harder(self, env: AtariKeys) -> bool:
        usual_limit = _default_time_limit(str(atari_games.rom_of(str(env.id))), env)
        return bool(env.sticky_actions) or (env.max_episode_steps or usual_limit) < usual_limit

    def advice_for_variety(self, env: AtariKeys) -> str | None:
        return None if env.sticky_actions else "env.sticky_actions=0.25 makes games differ."

    def jat_name(self, env_id: str) -> str | None:
        rom = atari_games.rom_of(env_id)
        return None if rom is None else f"atari-{rom.replace('_', '')}"

    def gymnasium_spec(self, env: AtariKeys) -> GymnasiumSpec:
        return GymnasiumSpec(f"rollpack/{env.id}-v0", "rollpack.envs.atari_gym:AtariEnv", {"rules": _rules(env)})

    def _with_defaults(self, env: AtariKeys, training: TrainingEnv) -> AtariKeys:
        """Fills in each missing key as the policy was trained, or else as the id means, or else by default."""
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


class AtariCollector:
    """Runs a game with the policy's own preprocessing, through all of its lives."""

    lanes = 16
    known_to_repeat = True
    indifferent_to = versions.HARDWARE | {"libm"}
    expert: Callable[..., Any] | None = None
    has_action_masks = False
    may_report_success = False
    vector: VectorFacts | None = None

    def __init__(self, env: AtariKeys, record: RecordSettings) -> None:
        from rollpack.envs.atari import RAM_COLUMN, GameRules, game_facts, layout_of, rom_path

        self.env = env
        self._rules = rules = GameRules(**_rules(env))
        self._with_infos = bool(record.infos)
        self.libraries = ["ale-py", "opencv-python-headless", "opencv-python"]
        self.assets = {"rom_sha256": sha256_of(rom_path(rules.rom))}
        self.frame_rate = rules.steps_per_second
        self.instruction: Instruction = None

        self.probes: dict[str, Probe] = {}
        if record.sim_state:
            self.probes["sim_state"] = Probe(RAM_COLUMN, methodcaller("getRAM"))
        if record.pixels:
            require(record.pixels.camera is None, "record.pixels.camera is for MuJoCo; an Atari game has one screen")
            screen_size = game_facts(rules.rom).screen_size
            self.probes["pixels"] = picture_probe(methodcaller("getScreenRGB"), screen_size, record.pixels.size)
        probed = {path: probe.column for path, probe in self.probes.items()}
        self.layout = layout_of(rules, record.float_dtype).with_columns({_FORCED: Column(np.dtype(bool))} | probed)

    def simulator(self, lanes: int) -> "AtariSimulator":
        from rollpack.envs.atari import AtariSimulator

        return AtariSimulator(self._rules, lanes, with_infos=self._with_infos)

    def actor(self, policy: PolicyActor, simulator: "AtariSimulator") -> "NewLifeActor":
        return NewLifeActor(policy, simulator)

    def make_env(self, pixels: bool = False, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        from rollpack.envs.atari_gym import AtariEnv

        env = gymnasium.wrappers.TimeLimit(AtariEnv(self._rules, **kwargs), self.env.max_episode_steps or 0)
        return PixelsAsStored(env, self.probes, attrgetter("unwrapped.ale")) if pixels else env


class NewLifeActor:
    """Presses FIRE and clears the policy's memory after a lost life.

    In training, each life began with a reset that did both, so a policy may never have learnt to press FIRE itself.
    """

    def __init__(self, policy: PolicyActor, simulator: "AtariSimulator") -> None:
        self._policy = policy
        self._simulator = simulator
        self._forced_lanes: set[int] = set()  # On these lanes, the latest action was a forced FIRE.

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._forced_lanes.discard(lane)
        self._policy.begin(lane, episode_id, noise_seed)

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        simulator = self._simulator
        if not simulator.lost_life and not self._forced_lanes:
            return {**self._policy.act(lanes, observations), _FORCED: np.zeros(len(lanes), bool)}
        new_lives = [lane for lane in lanes.tolist() if lane in simulator.lost_life]
        # With sticky actions, a forced FIRE may never have reached the game. It is then forced again.
        swallowed = {lane for lane in self._forced_lanes if not simulator.is_holding_fire(lane)}
        self._forced_lanes = swallowed | {lane for lane in new_lives if simulator.presses_fire(lane)}

        # The policy should begin a life with no memory, at the first step that it chooses itself.
        starting_at_once = [lane for lane in new_lives if lane not in self._forced_lanes]
        if starting_at_once:
            self._policy.forget(np.array(starting_at_once))
        decision = self._policy.act(lanes, observations)
        forced = np.array([lane in self._forced_lanes for lane in lanes.tolist()])
        if self._forced_lanes:
            decision["actions"][forced] = simulator.fire_action
            decision["log_probs"][forced] = 0
            self._policy.forget(lanes[forced])
        return {**decision, _FORCED: forced}


class PlainAtariFamily(GymnasiumFamily):
    """Atari games just as `gymnasium.make` gives them, with whole screens or the RAM."""

    keys = PlainAtariKeys

    def claims(self, env: Any) -> bool:
        # Arguments or wrappers for a Gymnasium id can only be meant for Gymnasium's own environment.
        is_set_up = env.kwargs or env.wrappers or env.vary
        is_implied = env.pipeline is None and is_set_up and atari_games.is_gymnasium_id(env.id)
        return bool(env.pipeline == _PLAIN or is_implied) and atari_games.is_game(env.id)

    def claims_for(self, env: Any, training: TrainingEnv) -> bool:
        is_as_trained = env.pipeline is None and training.keys.get("pipeline") == _PLAIN
        return self.claims(changed(env, pipeline=_PLAIN) if is_as_trained else env)

    def require_known(self, env: GymnasiumKeys) -> None:
        require(
            atari_games.is_gymnasium_id(str(env.id)),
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


def _keys_meant_by(env_id: str) -> dict[str, Any]:
    meaning = atari_games.meaning_of(env_id)
    if meaning is None:
        return {}
    # An id without a frame skip is there to leave the skipping to the preprocessing.
    frame_skip = _DEFAULTS["frame_skip"] if meaning.frame_skip in (1, None) else meaning.frame_skip
    return {"sticky_actions": meaning.sticky_actions, "frame_skip": frame_skip}


def _require_known_frame_skip(env_id: str, training: TrainingEnv) -> None:
    """Refuses an id that leaves it unclear how many frames to skip, where the recipe does not say."""
    asked_for, trained_on = atari_games.meaning_of(env_id), atari_games.meaning_of(training.id or env_id)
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
    if rom == "montezuma_revenge" and env.pipeline == "envpool" and not atari_games.is_gymnasium_id(str(env.id)):
        return _ENVPOOL_MONTEZUMA_STEPS
    return _MAX_FRAMES // (env.frame_skip or 1)


def _rules(env: AtariKeys) -> dict[str, Any]:
    """The fields of a `GameRules`."""
    return {"rom": atari_games.rom_of(str(env.id))} | {key: getattr(env, key) for key in _DEFAULTS}


def _with_namespace(env: GymnasiumKeys) -> GymnasiumKeys:
    """Turns Pong-v5 into ALE/Pong-v5. An agent's file has the shorter name, since it cannot hold a slash."""
    env_id = str(env.id)
    return changed(env, id=f"ALE/{env_id}") if env_id.endswith("-v5") and "/" not in env_id else env


def _register_games() -> None:
    importlib.import_module("ale_py")
