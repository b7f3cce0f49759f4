"""Reads an agent's zip. Nothing in it is unpickled for real, unless the user trusts it."""

import base64
import io
import math
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollpack.common import trees
from rollpack.common.documents import MAX_MANIFEST_BYTES, parse_json, refuse_lfs_pointer
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.errors import InputError, UntrustedCodeError, import_extra, one_line
from rollpack.policies.safe_loading import Inert, TorchFile, as_array, read_pickle

_PICKLED = ":serialized:"
# These modules hold only policies and layers, so naming one of their classes runs nobody else's code.
_SAFE_MODULE = re.compile(
    r"torch\.nn\.modules\.activation|stable_baselines3\.common\.(policies|torch_layers)|"
    r"stable_baselines3\.(sac|td3|dqn)\.policies|"
    r"sb3_contrib\.(ars|crossq|tqc|qrdqn|common\.maskable|common\.recurrent)\.policies"
)
_TRAINING_ONLY_OPTIONS = ("optimizer_class", "optimizer_kwargs", "ortho_init", "sde_net_arch", "device")


class TrainingEpisode(NamedTuple):
    """The return and the length of an episode of training."""

    score: float
    length: int


@dataclass(frozen=True)
class AgentZip:
    """What rollpack reads from an agent's zip."""

    is_of_version_1: bool  # Such an agent was trained with Gym, and not with Gymnasium.
    policy_class: Any
    policy_options: dict[str, Any]
    weights: Arrays
    observation_shape: tuple[int, ...] | None  # It is None for a Dict space.
    shapes_by_key: dict[str, tuple[int, ...] | None]  # It is in the order of training, and empty for any other space.
    observation_boxes: dict[str | None, Spec]  # They go by key, which is None for a single array.
    action_space: Spec | None  # It is None for a space that the library does not support.
    joins_goal: bool  # Up to version 1.0, a HER agent saw its observation and its desired goal as one vector.
    last_observation: Any  # This is what the agent saw last, as an array or a dict of them, where the zip has it.
    last_raw_observation: Any  # Under VecNormalize, this is the same observation before it was normalised.
    use_sde: bool
    final_exploration_rate: float
    is_off_policy: bool
    training_steps: int
    finished_episodes: int  # Only an off-policy agent counts them.
    latest_episodes: list[TrainingEpisode]  # There are none unless the environment was in a Monitor.

    @property
    def training_return(self) -> float | None:
        total = sum(episode.score for episode in self.latest_episodes)
        return round(total / len(self.latest_episodes), 3) if self.latest_episodes and math.isfinite(total) else None


def read_agent_zip(path: Path, content: bytes, trust: bool) -> AgentZip:
    refuse_lfs_pointer(content, path)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            data = parse_json(archive.open("data").read(MAX_MANIFEST_BYTES), f"{path}: data")
            weights_file = TorchFile(archive.read("policy.pth"), path)
        exploration_rate = as_array(_inert(data.get("exploration_rate")))
        space = _inert(data["observation_space"])
        return AgentZip(
            is_of_version_1=space.module.startswith("gym."),
            weights=weights_file.arrays(weights_file.root),
            policy_class=_usable(data["policy_class"], path, trust),
            policy_options=_usable(data.get("policy_kwargs", {}), path, trust),
            observation_shape=_shape_of(space),
            shapes_by_key=_shapes_by_key(space),
            observation_boxes=_boxes(space),
            action_space=_spec_of(_inert(data.get("action_space"))),
            joins_goal="goal_selection_strategy" in data and _shape_of(space) is not None,
            last_observation=_arrays(data.get("_last_obs")),
            last_raw_observation=_arrays(data.get("_last_original_obs")),
            use_sde=bool(data.get("use_sde")),
            final_exploration_rate=0.0 if exploration_rate is None else float(exploration_rate),
            is_off_policy="buffer_size" in data,
            training_steps=_count(data.get("num_timesteps")),
            finished_episodes=_count(data.get("_episode_num")),
            latest_episodes=_episodes(_inert(data.get("ep_info_buffer"))),
        )
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} is not a whole Stable-Baselines3 zip ({one_line(error)}). Copy it again.") from error


def _is_pickled(field: Any) -> bool:
    return isinstance(field, dict) and _PICKLED in field


def _inert(field: Any) -> Any:
    """A field of the zip's data, with stand-ins for whatever its pickle names."""
    return read_pickle(base64.b64decode(field[_PICKLED])) if _is_pickled(field) else field


def _usable(field: Any, path: Path, trust: bool) -> Any:
    """A field that the library will be given, and so must hold real classes and numbers."""
    value = pickle.loads(base64.b64decode(field[_PICKLED])) if trust and _is_pickled(field) else _inert(field)
    if isinstance(value, dict):
        value = {key: option for key, option in value.items() if key not in _TRAINING_ONLY_OPTIONS}
    return trees.fold(value, lambda _keys, leaf: _real(leaf, path), on_sequence=list, branches=(dict, list, tuple))


def _real(value: Any, path: Path) -> Any:
    """Replaces a stand-in with the safe class or the numbers that it stands for. Any other stand-in is refused."""
    if isinstance(value, Inert):
        numbers = as_array(value)
        if numbers is not None:
            return numbers.tolist()
    elif isinstance(value, type) and issubclass(value, Inert):
        if _SAFE_MODULE.fullmatch(value.module):
            found = getattr(import_extra(value.module, "sb3", "This agent"), value.name, None)
            if isinstance(found, type) and found.__module__ == value.module:
                return found
    else:
        return value
    raise UntrustedCodeError(
        f"{path} has code of its own ({value.module!s:.80}.{value.name!s:.80}), which was not run. "
        "If you trust it, pass --trust."
    )


def _count(field: Any) -> int:
    return int(as_array(_inert(field)) or 0)


def _episodes(buffer: Any) -> list[TrainingEpisode]:
    episodes = []
    for entry in buffer.items if isinstance(buffer, Inert) else ():
        score = as_array(entry.get("r")) if isinstance(entry, dict) else None
        if score is not None and score.size == 1:
            episodes.append(TrainingEpisode(score.item(), _count(entry.get("l"))))
    return episodes


def _arrays(field: Any) -> Any:
    return trees.map_leaves(as_array, _inert(field), branches=(dict,))


def _shapes_by_key(space: Inert) -> dict[str, tuple[int, ...] | None]:
    children = space.state.get("spaces")
    return {key: _shape_of(child) for key, child in children.items()} if isinstance(children, dict) else {}


def _boxes(space: Inert) -> dict[str | None, Spec]:
    children = space.state.get("spaces")
    specs = {key: _spec_of(child) for key, child in (children if isinstance(children, dict) else {None: space}).items()}
    return {key: spec for key, spec in specs.items() if spec and spec.kind == "Box"}


def _spec_of(space: Any) -> Spec | None:
    if not isinstance(space, Inert) or not isinstance(space.state, dict):
        return None
    numbers: dict[str, Any] = {name: as_array(space.state.get(name)) for name in ("low", "high", "n", "nvec", "start")}
    if numbers["low"] is not None and numbers["high"] is not None:
        return Spec(numbers["low"].shape, numbers["low"].dtype, numbers["low"], numbers["high"])
    if space.name == "MultiBinary":
        return Spec(_shape_of(space) or (), np.dtype(np.int8), np.array(0), np.array(1), space.name)
    counts = {"Discrete": numbers["n"], "MultiDiscrete": numbers["nvec"]}.get(space.name)
    if counts is None:
        return None
    start = np.array(0) if numbers["start"] is None else numbers["start"]
    return Spec(counts.shape, np.dtype(np.int64), start, start + counts - 1, space.name)


def _shape_of(space: Inert) -> tuple[int, ...] | None:
    shape = space.state.get("_shape", space.state.get("shape"))
    if shape is None:
        return None
    return tuple(int(as_array(size) or 0) for size in shape)
