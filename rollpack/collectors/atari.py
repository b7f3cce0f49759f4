"""Atari: the policy's own pixel pipeline, whole games, and FIRE after a lost life."""

import logging
from dataclasses import fields
from operator import methodcaller
from typing import Any

import gymnasium
import numpy as np

from rollpack.collectors.base import RecordSettings, refuse_other_keys
from rollpack.dataset.files import sha256_of
from rollpack.dataset.layout import FRAMES_PER_CHUNK, Column, Layout, step_columns
from rollpack.dataset.spaces import Arrays, Spec
from rollpack.envs import names
from rollpack.envs.atari import FIRE, RAM_BYTES, AtariSimulator, Rules, game_facts, rom_path
from rollpack.envs.atari_frames import FRAME_SIZE, PIPELINES
from rollpack.envs.atari_gym import AtariEnv
from rollpack.envs.probes import Probe, picture_probe
from rollpack.envs.settings import EnvSettings
from rollpack.errors import require
from rollpack.policies.base import PolicyActor
from rollpack.settings import validate

log = logging.getLogger(__name__)

_FROM_POLICY = {"pipeline": "envpool", "frame_skip": 4, "frame_stack": 4}
_DEFAULTS = {"noop_max": 30, "sticky_actions": 0.0, "auto_fire": True}
_MAX_FRAMES, _MAX_MONTEZUMA_FRAMES = 108_000, 18_000


def collector(env: EnvSettings, record: RecordSettings, trained_on: dict[str, Any]) -> "AtariCollector | None":
    rom = names.atari_rom(env.id or "")
    registered = gymnasium.registry.get(env.id or "")
    if rom is None or (registered and "ale_py" not in str(registered.entry_point)):  # someone's own Tetris-v0
        return None
    refuse_other_keys(env, [*_FROM_POLICY, *_DEFAULTS])
    chosen = env.model_dump(exclude_none=True, exclude={"clip_actions"})
    trained = {key: trained_on[key] for key in _FROM_POLICY if key in trained_on}
    for key in trained.keys() & chosen.keys():
        if trained[key] != chosen[key]:
            log.warning("env.%s is %s, but the policy was trained with %s.", key, chosen[key], trained[key])
    if ("ale/" in chosen["id"].lower() or chosen["id"].lower().endswith("-v0")) and env.sticky_actions is None:
        log.warning("%s runs without sticky actions here. For Gymnasium's, set env.sticky_actions=0.25.", env.id)
    env = validate(EnvSettings, {**_FROM_POLICY, **_DEFAULTS, **trained, **chosen}, "the policy's config")
    limit = env.max_episode_steps or _MAX_FRAMES // (env.frame_skip or 1)
    if rom == "montezuma_revenge" and env.pipeline == "envpool":
        limit = env.max_episode_steps or _MAX_MONTEZUMA_FRAMES // 4
    return AtariCollector(rom, env.model_copy(update={"id": names.atari_name(rom), "max_episode_steps": limit}), record)


class AtariCollector:
    lanes = 16

    def __init__(self, rom: str, env: EnvSettings, record: RecordSettings) -> None:
        self.env, self._record = env, record
        self.rules = rules = Rules(rom, *(getattr(env, field.name) for field in fields(Rules)[1:]))
        self.libraries = ["ale-py", "opencv-python-headless", "opencv-python"]
        self.assets = {"rom_sha256": sha256_of(rom_path(rom))}

        self.steps_per_second = 60 / rules.frame_skip

        action_count, screen = game_facts(rom)
        byte, frame = np.dtype(np.uint8), (FRAME_SIZE, FRAME_SIZE)
        observations = Spec((rules.frame_stack, *frame), byte, np.array(0, byte), np.array(255, byte))
        actions = Spec((), np.dtype(np.int64), np.array(0), np.array(action_count - 1), "Discrete")
        padding = PIPELINES[rules.pipeline].stack_padding
        columns = {
            "observations": Column(byte, frame, True, FRAMES_PER_CHUNK, rules.frame_stack, padding),
            **step_columns(actions, record.float_dtype),
            "infos/lives": Column(np.dtype(np.int32)),
            "infos/forced": Column(np.dtype(bool)),
        }
        self.probes: dict[str, Probe] = {}
        if record.sim_state:
            self.probes["sim_state"] = Probe(Column(byte, (RAM_BYTES,), extra_row=True), methodcaller("getRAM"))
        if record.pixels:
            require(not record.pixels.camera, "record.pixels.camera is for MuJoCo; an Atari game has one screen")
            self.probes["pixels"] = picture_probe(methodcaller("getScreenRGB"), screen, record.pixels.size)
        columns |= {path: probe.column for path, probe in self.probes.items()}
        self.layout = Layout(observations, actions, columns)

    def simulator(self, lanes: int) -> AtariSimulator:
        return AtariSimulator(self.rules, lanes, infos=bool(self._record.infos))

    def actor(self, policy: PolicyActor, simulator: AtariSimulator) -> "NewLifeActor":
        return NewLifeActor(policy, simulator)

    def make_env(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        return gymnasium.wrappers.TimeLimit(AtariEnv(self.rules, **kwargs), self.env.max_episode_steps or 0)


class NewLifeActor:
    """In training, each life began with a reset that pressed FIRE and zeroed the policy's memory."""

    def __init__(self, policy: PolicyActor, simulator: AtariSimulator) -> None:
        self._policy, self._simulator = policy, simulator
        self._firing: set[int] = set()  # lanes whose latest step was forced

    def begin(self, lane: int, seed: int) -> None:
        self._firing.discard(lane)
        self._policy.begin(lane, seed)

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        games = self._simulator.games
        new_lives = lanes[self._simulator.lost_life[lanes]].tolist()
        # Sticky actions can swallow a whole step, and then it is forced again.
        swallowed = {lane for lane in self._firing if games[lane].held != FIRE}
        self._firing = swallowed | {lane for lane in new_lives if games[lane].fires}
        if unforced := [lane for lane in new_lives if lane not in self._firing]:
            self._policy.forget(np.array(unforced))
        decision = self._policy.act(lanes, observations)
        forced = np.array([lane in self._firing for lane in lanes.tolist()])
        if self._firing:
            decision["actions"][forced], decision["log_probs"][forced] = FIRE, 0
            self._policy.forget(lanes[forced])
        return {**decision, "infos/forced": forced}
