"""A Stable-Baselines3 agent as a policy."""

import hashlib
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rollpack.errors import InputError, import_extra
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.base import ActorRequest, TrainingEnv
from rollpack.policies.sb3.agent_zip import read_agent_zip
from rollpack.policies.sb3.zoo import NORMALISER, read_wrappers

log = logging.getLogger(__name__)

_ENV_ID_AT_END = re.compile(r"[A-Z][A-Za-z0-9]*-v\d+$")
_OLD_MUJOCO_TASK = re.compile(
    r"(?P<task>Ant|HalfCheetah|Hopper|Humanoid\w*|Inverted\w+|Pusher|Reacher|Swimmer|Walker2d)-v[23]"
)
_ATARI_WRAPPER_FRAME_SKIP = 4


class Sb3Policy:
    def __init__(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> None:
        import_extra("stable_baselines3", "sb3", "A Stable-Baselines3 agent")
        self._zip = read_agent_zip(path, content, trust)
        self._wrappers = read_wrappers(companions)
        if self._zip.used_vec_normalize and NORMALISER not in companions:
            log.warning("%s was trained under VecNormalize, but there is no %s beside it.", path, NORMALISER)
        if self._zip.used_vec_normalize is False and self._wrappers.normalisers:
            raise InputError(
                f"{path} was trained without VecNormalize, but {companions[NORMALISER]} lies beside it. Move one."
            )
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
        keys = {"pipeline": "sb3", "frame_skip": self._wrappers.frame_skip or _ATARI_WRAPPER_FRAME_SKIP}
        shape = self._zip.observation_shape or ()
        if len(shape) == 3:
            keys["frame_stack"] = min(shape)  # The frames are the shortest axis, whether that comes first or last.
        notice = f"{self._trained_env_id} needs the retired mujoco-py, so {self._env_id} is used."
        return TrainingEnv(self._env_id, keys, None if self._env_id == self._trained_env_id else notice)

    def actor(self, request: ActorRequest) -> NetworkActor:
        from rollpack.policies.sb3.network import AgentKind, AgentNetwork

        agent = AgentNetwork(self._zip, self._wrappers, self._env_id, request)
        exploration = request.exploration
        if agent.kind is AgentKind.DETERMINISTIC_ACTOR:
            exploration = replace(exploration, deterministic=True)
        elif agent.kind is AgentKind.Q_NETWORK and not exploration.deterministic and exploration.temperature == 1:
            # The library's `predict` takes the best action, or a random one at the rate that training ended with.
            epsilon = exploration.epsilon or self._zip.final_exploration_rate
            exploration = replace(exploration, deterministic=True, epsilon=epsilon)
        return NetworkActor(agent.on_device(), replace(request, exploration=exploration), agent.squashed)

    def libraries(self, device: str) -> list[str]:
        return ["stable-baselines3", "torch"]


def _env_id_in_name(path: Path) -> str | None:
    match = _ENV_ID_AT_END.search(path.stem)
    return match[0] if match else None


def _runnable(env_id: str | None) -> str | None:
    old = _OLD_MUJOCO_TASK.fullmatch(env_id or "")
    return f"{old['task']}-v4" if old else env_id
