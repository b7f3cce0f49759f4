"""A Stable-Baselines3 agent as a policy."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollpack.errors import abridged, import_extra, require
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.base import ActorRequest, Policy, ScoresToReach, TrainingEnv
from rollpack.policies.sb3.acting import AgentAsGraph
from rollpack.policies.sb3.agent_zip import read_agent_zip
from rollpack.policies.sb3.normaliser_check import NormaliserCheck
from rollpack.policies.sb3.zoo import Wrappers, read_wrappers

if TYPE_CHECKING:
    from rollpack.policies.sb3.network import AgentNetwork

_ENV_ID_AT_END = re.compile(r"[A-Z][A-Za-z0-9]*-v\d+$")
_OLD_MUJOCO_TASK = re.compile(
    r"(?P<task>Ant|HalfCheetah|Hopper|Humanoid\w*|Inverted\w+|Pusher|Reacher|Swimmer|Walker2d)-v[23]"
)
_ATARI_WRAPPER_FRAME_SKIP = 4
_ATARI_RAM_SHAPE = (128,)
_ATARI_SCREEN_WIDTH = 160


class Sb3Policy:
    """A Stable-Baselines3 agent, with what its files say about its training."""

    def __init__(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> None:
        import_extra("stable_baselines3", "sb3", "A Stable-Baselines3 agent")
        self._zip = read_agent_zip(path, content, trust)
        self._wrappers = read_wrappers(companions)
        self._normaliser_check = NormaliserCheck(self._zip, self._wrappers, path, companions)
        self._wrappers.normalisers = self._normaliser_check.normalisers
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
        settings = _env_settings(self._wrappers)
        return TrainingEnv(self._env_id, keys, None if self._env_id == self._trained_env_id else notice, settings)

    def check_normaliser(self, vec_normalize: bool | None) -> ScoresToReach | None:
        return self._normaliser_check.scores_to_reach(vec_normalize)

    def actor(self, request: ActorRequest) -> NetworkActor:
        agent = self._network(request)
        return agent.way_of_acting.actor(agent.on_device(), request)

    def translated_for(self, request: ActorRequest) -> Policy:
        is_for_images = len(self._zip.observation_shape or ()) == 3
        if not is_for_images:
            return self
        agent = self._network(request)
        graph = agent.as_graph()
        return AgentAsGraph(graph, agent.way_of_acting, self.training_env) if graph else self

    def _network(self, request: ActorRequest) -> "AgentNetwork":
        from rollpack.policies.sb3.network import AgentNetwork

        return AgentNetwork(self._zip, self._wrappers, self._trained_env_id, request)

    def libraries(self, device: str) -> list[str]:
        return ["stable-baselines3", "torch"]


def _env_settings(wrappers: Wrappers) -> dict[str, Any]:
    """The Zoo's `env_kwargs`, as values of [env]."""
    if wrappers.env_kwargs is None:
        return {"kwargs": None}
    arguments = dict(wrappers.env_kwargs)
    # Gymnasium takes this argument for itself.
    limit = arguments.pop("max_episode_steps", None)
    if not wrappers.has_atari_wrapper:
        settings = {f"kwargs.{name}": value for name, value in arguments.items()}
        return settings | {"max_episode_steps": limit} if limit else settings

    settings, frame_skip = {}, wrappers.frame_skip or _ATARI_WRAPPER_FRAME_SKIP
    if limit:
        settings["max_episode_steps"] = limit // frame_skip
    if "repeat_action_probability" in arguments:
        settings["sticky_actions"] = arguments.pop("repeat_action_probability")
    if "frameskip" in arguments:
        # If the game skipped frames too, no pipeline does the same, so the recipe must set the key.
        settings["frame_skip"] = frame_skip if arguments.pop("frameskip") == 1 else None
    require(
        not arguments,
        f"The agent's game was made with {abridged(arguments)}, which rollpack's Atari pipelines do not take. Register "
        "the wrapped game under an id of its own, and take env_kwargs and AtariWrapper out of a copy of the run",
    )
    return settings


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
