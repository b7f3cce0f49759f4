"""A Stable-Baselines3 agent as a policy."""

import hashlib
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollpack.errors import import_extra
from rollpack.policies.acting.masks import from_the_environment
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.base import ActorRequest, TrainingEnv
from rollpack.policies.sb3.agent_zip import read_agent_zip
from rollpack.policies.sb3.normaliser_check import own_normalisers
from rollpack.policies.sb3.zoo import read_wrappers

log = logging.getLogger(__name__)

_ENV_ID_AT_END = re.compile(r"[A-Z][A-Za-z0-9]*-v\d+$")
_OLD_MUJOCO_TASK = re.compile(
    r"(?P<task>Ant|HalfCheetah|Hopper|Humanoid\w*|Inverted\w+|Pusher|Reacher|Swimmer|Walker2d)-v[23]"
)
_ATARI_WRAPPER_FRAME_SKIP = 4
_ATARI_RAM_SHAPE = (128,)
_ATARI_SCREEN_WIDTH = 160


class Sb3Policy:
    def __init__(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> None:
        import_extra("stable_baselines3", "sb3", "A Stable-Baselines3 agent")
        self._zip = read_agent_zip(path, content, trust)
        self._wrappers = read_wrappers(companions)
        self._wrappers.normalisers = own_normalisers(self._zip, self._wrappers, path, companions)
        self._trained_env_id = self._wrappers.env_id or _env_id_in_name(path)
        self._env_id = _runnable(self._trained_env_id)
        self.training_return = self._zip.training_return

    @property
    def config_sha256(self) -> str:
        wrappers = self._wrappers
        numbers = {
            key: (normaliser.mean.tolist(), normaliser.deviation.tolist(), normaliser.clip)
            for key, normaliser in wrappers.normalisers.items()
        }
        return hashlib.sha256(repr((wrappers.time_feature, wrappers.frame_stack, numbers)).encode()).hexdigest()

    @property
    def training_env(self) -> TrainingEnv:
        keys = _atari_keys(self._zip.observation_shape or (), self._wrappers.frame_skip)
        notice = f"{self._trained_env_id} needs the retired mujoco-py, so {self._env_id} is used."
        return TrainingEnv(self._env_id, keys, None if self._env_id == self._trained_env_id else notice)

    def actor(self, request: ActorRequest) -> NetworkActor:
        from rollpack.policies.sb3.network import AgentKind, AgentNetwork

        agent = AgentNetwork(self._zip, self._wrappers, self._trained_env_id, request)
        exploration = request.exploration
        if agent.kind is AgentKind.DETERMINISTIC_ACTOR:
            exploration = replace(exploration, deterministic=True)
        elif agent.kind is AgentKind.Q_NETWORK and not exploration.deterministic and exploration.temperature == 1:
            # The library's `predict` takes the best action, or a random one at the rate that training ended with.
            epsilon = exploration.epsilon or self._zip.final_exploration_rate
            exploration = replace(exploration, deterministic=True, epsilon=epsilon)
        masks = None
        if agent.is_maskable and request.has_action_masks:
            masks = from_the_environment
        elif agent.is_maskable:
            log.warning("The environment has no method action_masks, so this MaskablePPO agent may take any action.")
        return NetworkActor(agent.on_device(), replace(request, exploration=exploration), agent.squashed, masks=masks)

    def libraries(self, device: str) -> list[str]:
        return ["stable-baselines3", "torch"]


def _atari_keys(shape: tuple[int, ...], frame_skip: int | None) -> dict[str, Any]:
    """The [env] keys that give observations of this shape, should the task be an Atari game."""
    if shape == _ATARI_RAM_SHAPE:
        return {"pipeline": "gymnasium", "obs_type": "ram"}
    if len(shape) > 1 and _ATARI_SCREEN_WIDTH in shape:
        return {"pipeline": "gymnasium", "obs_type": "rgb" if len(shape) == 3 else "grayscale"}
    keys = {"pipeline": "sb3", "frame_skip": frame_skip or _ATARI_WRAPPER_FRAME_SKIP}
    if len(shape) == 3:
        keys["frame_stack"] = min(shape)  # The frames are the shortest axis, whether that comes first or last.
    return keys


def _env_id_in_name(path: Path) -> str | None:
    match = _ENV_ID_AT_END.search(path.stem)
    return match[0] if match else None


def _runnable(env_id: str | None) -> str | None:
    old = _OLD_MUJOCO_TASK.fullmatch(env_id or "")
    return f"{old['task']}-v4" if old else env_id
