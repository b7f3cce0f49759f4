"""An agent's zip as a policy. The library builds the network, but never gets to unpickle anything untrusted."""

import base64
import hashlib
import importlib
import io
import logging
import math
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollpack.documents import MAX_MANIFEST_BYTES, parse_json, refuse_lfs_pointer
from rollpack.errors import InputError, import_extra, one_line
from rollpack.policies.actor import NetworkActor
from rollpack.policies.base import ActorRequest
from rollpack.policies.inert import Inert, as_array, read_pickle
from rollpack.policies.sb3.agent_files import NORMALISER
from rollpack.policies.sb3.zoo import read_wrappers
from rollpack.policies.torch_file import TorchFile

log = logging.getLogger(__name__)

_SERIALISED = ":serialized:"
# Modules that hold only policies and layers, so that naming one of their classes runs nobody else's code.
_SAFE_MODULE = re.compile(
    r"torch\.nn\.modules\.activation|stable_baselines3\.common\.(policies|torch_layers)|"
    r"stable_baselines3\.(sac|td3|dqn)\.policies|sb3_contrib\.(tqc|qrdqn|common\.recurrent)\.policies"
)
_TRAINING_ONLY = ("optimizer_class", "optimizer_kwargs", "ortho_init", "sde_net_arch")
_OLD_MUJOCO = re.compile(r"(Ant|HalfCheetah|Hopper|Humanoid\w*|Inverted\w+|Pusher|Reacher|Swimmer|Walker2d)-v[23]")


class Sb3Policy:
    def __init__(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> None:
        import_extra("stable_baselines3", "sb3", "A Stable-Baselines3 agent")
        refuse_lfs_pointer(content, path)
        self._path = path
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                data = parse_json(archive.open("data").read(MAX_MANIFEST_BYTES), f"{path}: data")
                file = TorchFile(archive.read("policy.pth"), path)
            self.weights = file.arrays(file.root)
            self.policy_class = self._field(data["policy_class"], trust)
            self.options = self._field(data.get("policy_kwargs", {}), trust)
            self.observation_shape = _shape(_inert(data["observation_space"]))
            self.training_return = _mean_return(_inert(data.get("ep_info_buffer")))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{path} is not a whole Stable-Baselines3 zip ({one_line(error)}). Copy it again."
            ) from error
        self.use_sde, self._exploration_rate = bool(data.get("use_sde")), as_array(_inert(data.get("exploration_rate")))
        self.wrappers = wrappers = read_wrappers(companions)
        on_policy = "n_steps" in data and "buffer_size" not in data
        if on_policy and data.get("_last_original_obs") and NORMALISER not in companions:
            log.warning("%s was trained under VecNormalize, but there is no %s beside it.", path, NORMALISER)
        if on_policy and data.get("_last_obs") and not data.get("_last_original_obs") and wrappers.statistics:
            raise InputError(
                f"{path} was trained without VecNormalize, but {companions[NORMALISER]} lies beside it. Move one."
            )

        named = re.search(r"[A-Z][A-Za-z0-9]*-v\d+$", path.stem)
        self.env_id = wrappers.env_id or (named[0] if named else None)
        if self.env_id and (old := _OLD_MUJOCO.fullmatch(self.env_id)):
            log.warning("%s needs the retired mujoco-py. Unless --env says otherwise, %s-v4 is used.", old[0], old[1])
            self.env_id = f"{old[1]}-v4"

    def _field(self, value: Any, trust: bool) -> Any:
        if trust and isinstance(value, dict) and _SERIALISED in value:
            value = pickle.loads(base64.b64decode(value[_SERIALISED]))
        value = _inert(value)
        if isinstance(value, dict):
            value = {key: each for key, each in value.items() if key not in _TRAINING_ONLY}
        return self._revived(value)

    def _revived(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._revived(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._revived(each) for each in value]
        if isinstance(value, type) and issubclass(value, Inert) and _SAFE_MODULE.fullmatch(value.module):
            module = import_extra(value.module, "sb3", "This agent")
            found = getattr(module, value.name, None)
            if isinstance(found, type) and found.__module__ == value.module:
                return found
        if isinstance(value, Inert) and (number := as_array(value)) is not None:
            return number.tolist()
        if isinstance(value, Inert) or (isinstance(value, type) and issubclass(value, Inert)):
            raise InputError(
                f"{self._path} has code of its own ({value.module!s:.80}.{value.name!s:.80}), which was not run. "
                "If you trust it, pass --trust."
            )
        return value

    @property
    def config_sha256(self) -> str:
        wrappers = self.wrappers
        numbers = {
            key: (each.mean.tolist(), each.deviation.tolist(), each.clip) for key, each in wrappers.statistics.items()
        }
        return hashlib.sha256(repr((wrappers.time_feature, wrappers.frame_stack, numbers)).encode()).hexdigest()

    @property
    def trained_on(self) -> dict[str, Any]:
        defaults = {"id": self.env_id, "pipeline": "sb3", "frame_skip": self.wrappers.frame_skip or 4}
        if len(self.observation_shape or ()) == 3:
            defaults["frame_stack"] = min(self.observation_shape or ())
        return {key: value for key, value in defaults.items() if value is not None}

    def actor(self, request: ActorRequest) -> NetworkActor:
        agent = importlib.import_module("rollpack.policies.sb3.network").Agent(self, request)
        exploration = request.exploration
        if agent.family == "deterministic":
            exploration = replace(exploration, deterministic=True)
        elif agent.family == "q" and not exploration.deterministic and exploration.temperature == 1:
            # What `predict` does: the best action, or a random one at the rate that training ended with.
            rate = exploration.epsilon or float(0 if self._exploration_rate is None else self._exploration_rate)
            exploration = replace(exploration, deterministic=True, epsilon=rate)
        return NetworkActor(agent.network(), replace(request, exploration=exploration), agent.squashed)

    def libraries(self, device: str) -> list[str]:
        return ["stable-baselines3", "torch"]


def _inert(value: Any) -> Any:
    return (
        read_pickle(base64.b64decode(value[_SERIALISED])) if isinstance(value, dict) and _SERIALISED in value else value
    )


def _mean_return(latest_episodes: Any) -> float | None:
    episodes = latest_episodes.items if isinstance(latest_episodes, Inert) else ()
    scores = [as_array(each.get("r")) for each in episodes if isinstance(each, dict)]
    known = [score.item() for score in scores if score is not None and score.size == 1]
    return round(sum(known) / len(known), 3) if known and math.isfinite(sum(known)) else None


def _shape(space: Inert) -> tuple[int, ...] | None:
    shape = space.state.get("_shape", space.state.get("shape"))
    return (
        None if shape is None else tuple(int(each if isinstance(each, int) else as_array(each) or 0) for each in shape)
    )
