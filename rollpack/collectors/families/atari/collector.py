"""Runs an Atari game: the policy's own preprocessing, whole games, and FIRE after a lost life."""

from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import gymnasium
import numpy as np

from rollpack.collectors.base import EnvKeys
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common import versions
from rollpack.dataset.schema.layout import FRAMES_PER_CHUNK, Column, Layout
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.dataset.storage.files import sha256_of
from rollpack.envs.as_stored import PixelsAsStored
from rollpack.envs.atari.frames import FRAME_SIZE, PIPELINES
from rollpack.envs.atari.game import FIRE, RAM_BYTES, GameRules, game_facts, rom_path
from rollpack.envs.atari.simulator import AtariSimulator
from rollpack.envs.atari_gym import AtariEnv
from rollpack.envs.probes import Probe, picture_probe
from rollpack.errors import require
from rollpack.policies.base import PolicyActor

_BYTE = np.dtype(np.uint8)


class AtariCollector:
    lanes = 16
    known_to_repeat = True
    indifferent_to = versions.HARDWARE | {"libm"}
    expert: Callable[..., Any] | None = None
    has_action_masks = False

    def __init__(self, rules: dict[str, Any], env: EnvKeys, record: RecordSettings) -> None:
        self.env = env
        self._rules = GameRules(**rules)
        self._with_infos = bool(record.infos)
        self.libraries = ["ale-py", "opencv-python-headless", "opencv-python"]
        self.assets = {"rom_sha256": sha256_of(rom_path(self._rules.rom))}
        self.playback_rate = self._rules.steps_per_second
        self.probes = _probes(self._rules, record)
        layout = _layout(self._rules, record.float_dtype)
        self.layout = layout.with_columns({path: probe.column for path, probe in self.probes.items()})

    def simulator(self, lanes: int) -> AtariSimulator:
        return AtariSimulator(self._rules, lanes, with_infos=self._with_infos)

    def actor(self, policy: PolicyActor, simulator: AtariSimulator) -> "NewLifeActor":
        return NewLifeActor(policy, simulator)

    def make_env(self, pixels: bool = False, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        env = gymnasium.wrappers.TimeLimit(AtariEnv(self._rules, **kwargs), self.env.max_episode_steps or 0)
        return PixelsAsStored(env, self.probes["pixels"], attrgetter("unwrapped.ale")) if pixels else env


def _layout(rules: GameRules, float_dtype: np.dtype) -> Layout:
    frame_shape = (FRAME_SIZE, FRAME_SIZE)
    observations = Spec((rules.frame_stack, *frame_shape), _BYTE, np.array(0, _BYTE), np.array(255, _BYTE))
    last_action = game_facts(rules.rom).action_count - 1
    actions = Spec((), np.dtype(np.int64), np.array(0), np.array(last_action), "Discrete")
    # Each frame is stored once, and readers rebuild the stacks.
    single_frames = Column(
        _BYTE,
        frame_shape,
        extra_row=True,
        image_chunk=FRAMES_PER_CHUNK,
        stack=rules.frame_stack,
        stack_padding=PIPELINES[rules.pipeline].stack_padding,
    )
    own_columns = {
        "observations": single_frames,
        "infos/lives": Column(np.dtype(np.int32)),
        "infos/forced": Column(np.dtype(bool)),
    }
    return Layout.of_spaces(observations, actions, float_dtype).with_columns(own_columns)


def _probes(rules: GameRules, record: RecordSettings) -> dict[str, Probe]:
    probes = {}
    if record.sim_state:
        probes["sim_state"] = Probe(Column(_BYTE, (RAM_BYTES,), extra_row=True), methodcaller("getRAM"))
    if record.pixels:
        require(record.pixels.camera is None, "record.pixels.camera is for MuJoCo; an Atari game has one screen")
        screen_size = game_facts(rules.rom).screen_size
        probes["pixels"] = picture_probe(methodcaller("getScreenRGB"), screen_size, record.pixels.size)
    return probes


class NewLifeActor:
    """After a lost life, it presses FIRE and clears the policy's memory.

    In training, each life began with a reset that did both, so a policy may never have learnt to press FIRE itself.
    """

    def __init__(self, policy: PolicyActor, simulator: AtariSimulator) -> None:
        self._policy = policy
        self._simulator = simulator
        self._forced_lanes: set[int] = set()  # On these lanes, the latest action was a forced FIRE.

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._forced_lanes.discard(lane)
        self._policy.begin(lane, episode_id, noise_seed)

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        simulator = self._simulator
        if not simulator.lost_life and not self._forced_lanes:
            return {**self._policy.act(lanes, observations), "infos/forced": np.zeros(len(lanes), bool)}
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
            decision["actions"][forced] = FIRE
            decision["log_probs"][forced] = 0
            self._policy.forget(lanes[forced])
        return {**decision, "infos/forced": forced}
