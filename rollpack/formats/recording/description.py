"""Describes a running environment: the columns that it needs, and how to make it again where its spec says that."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from rollpack.common import trees
from rollpack.dataset.schema.gym_spaces import from_gymnasium
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.origin import Origin
from rollpack.envs.inspection import layers_of
from rollpack.errors import abridged, require
from rollpack.formats.foreign.layouts import column_of_frames
from rollpack.formats.minari.reader import environment_of_spec

# These wrappers, of Gymnasium, Stable-Baselines3 and rollpack, leave each episode as it is.
_PASSIVE_WRAPPERS = {
    *("PassiveEnvChecker", "OrderEnforcing", "Autoreset", "AutoResetWrapper", "DictInfoToList", "VectorListInfo"),
    *("RecordEpisodeStatistics", "RecordVideo", "HumanRendering", "RenderCollection"),
    *("Monitor", "VecMonitor", "VecCheckNan", "VecVideoRecorder", "RecordedEnv", "RecordedVectorEnv"),
}
_FRAME_STACKS = ("FrameStackObservation", "FrameStack")
_DEFAULT_PADDING = ("padding_type", "reset")
# These wrappers take no function as an argument, so their specs can be pickled.
_PLAIN_WRAPPERS = {
    *_FRAME_STACKS,
    *("AtariPreprocessing", "GrayscaleObservation", "ResizeObservation", "FlattenObservation", "NormalizeObservation"),
    *("ClipAction", "RescaleAction", "ClipReward", "NormalizeReward"),
}
_ARGUMENTS_OF_MAKE_VEC = ("num_envs", "vectorization_mode")


class Description(NamedTuple):
    """What a recording's header says of its environment."""

    layout: Layout
    env_id: str | None
    origin: Origin


class Member(NamedTuple):
    """The environment of one lane."""

    spec: EnvSpec
    obstacle: str = ""  # This is something that the spec does not say, and that `make_env` would need.
    is_made_up: bool = False  # If true, only the spec's id and the names of its wrappers are known to be right.


def active_names(wrappers: Iterable[str]) -> list[str]:
    """Of these names of wrappers, those that may change an episode."""
    return [name for name in wrappers if name not in _PASSIVE_WRAPPERS]


def describe(
    observation_space: Any, action_space: Any, members: Sequence[Member | None], vector_wrappers: list[str]
) -> Description:
    """`vector_wrappers` are the active wrappers around all of the members."""
    layout = Layout.of_spaces(from_gymnasium(observation_space), from_gymnasium(action_space), np.dtype(np.float64))
    layout = layout.without(["log_probs"])
    has_text_actions = any(spec.kind == "Text" for spec in trees.leaves(layout.action_space))
    require(not has_text_actions, "The actions are text, and rollpack stores text in observations only")
    origin = Origin("Recorded from a running environment, with rollpack.record.", is_recording=True)
    known = [member for member in members if member is not None]
    specs = [member.spec for member in known]
    if len(known) < len(members) or len({spec.id for spec in specs}) != 1:
        return Description(layout, None, origin)
    origin = replace(origin, recorded_with=_settings_of(known[0], vector_wrappers))

    paddings = {_padding_of_stacks(spec) for spec in specs}
    column = layout.columns.get("observations")
    is_stack_of_images = column and column.image_chunk and len(column.shape) > 2 and not vector_wrappers
    if column and is_stack_of_images and len(paddings) == 1 and (padding := paddings.pop()):
        layout = layout.with_columns({"observations": column_of_frames(column, padding)})

    obstacles = [*vector_wrappers, *dict.fromkeys(name for member in known for name in _not_repeatable(member))]
    if not obstacles and any(_environment_of(spec) != _environment_of(specs[0]) for spec in specs):
        obstacles = ["lanes with different settings"]
    if obstacles:
        note = f"make_env cannot make its environment, which had {abridged(obstacles, 8)}."
        return Description(layout, specs[0].id, replace(origin, notes=[note]))
    environment, imports = _environment_of(specs[0])
    return Description(layout, specs[0].id, replace(origin, environment=environment, imports=imports))


def member_of(env: gymnasium.Env[Any, Any]) -> Member | None:
    return _member(env.spec, [type(layer).__name__ for layer in layers_of(env)[:-1]])


def members_in_other_processes(texts: Sequence[str], fetch: Callable[[], Sequence[Any]]) -> list[Member | None]:
    """The members of a vector environment with workers, given what `str` gives for each. `fetch` gives their specs.

    A worker dies if it is asked for a spec that cannot be pickled, as with a lambda among a wrapper's arguments. Where
    that may be so, the spec is made up from the text, which is like "<TimeLimit<CartPoleEnv<CartPole-v1>>>".
    """
    members: list[Member | None] = []
    wrappers_of_each = []
    can_be_fetched = True
    for text in texts:
        *classes, env_id = re.findall(r"[^<>]+", text) or [""]
        registered = gymnasium.registry.get(env_id)
        if registered is None:
            return [None]
        wrappers_of_each.append(classes[:-1])
        names = [name for name in active_names(classes[:-1]) if name != "TimeLimit"]
        has_video = "RecordVideo" in classes  # It is passive, but takes functions.
        can_be_fetched &= isinstance(registered.entry_point, str) and set(names) <= _PLAIN_WRAPPERS and not has_video
        made_up = replace(registered, additional_wrappers=tuple(WrapperSpec(name, "", None) for name in names[::-1]))
        members.append(Member(made_up, "processes of its own", is_made_up=True))
    return list(map(_member, fetch(), wrappers_of_each)) if can_be_fetched else members


def member_of_batched(spec: Any) -> Member | None:
    """One lane of an environment that steps all of its lanes itself, if `make_vec` has made that."""
    if not isinstance(spec, EnvSpec):
        return None
    kwargs = {key: value for key, value in spec.kwargs.items() if key not in _ARGUMENTS_OF_MAKE_VEC}
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    # Another package's may differ from its single environment, as ALE's does by its preprocessing.
    is_gymnasiums = str(spec.vector_entry_point).startswith("gymnasium.")
    single = replace(spec, kwargs=kwargs, max_episode_steps=limit, additional_wrappers=())
    return Member(single, "" if is_gymnasiums else "a vector implementation of its own")


def _member(spec: EnvSpec | None, wrappers: list[str]) -> Member | None:
    """`wrappers` are in order from the outermost. A spec has one time limit, which lies under all of them."""
    if spec is None:
        return None
    if "TimeLimit" in active_names(wrappers)[:-1]:
        return Member(spec, "a TimeLimit around other wrappers")
    registered = gymnasium.registry.get(spec.id)
    has_lost_its_limit = registered and registered.max_episode_steps and not spec.max_episode_steps
    return Member(spec, "no time limit" if has_lost_its_limit else "")


def _settings_of(member: Member, vector_wrappers: list[str]) -> dict[str, Any]:
    """What a later run must share to add to the recording. What is not known is left out."""
    spec, wrappers = member.spec, _active_wrappers(member.spec)
    names = {"wrappers": [wrapper.name for wrapper in wrappers] + vector_wrappers}
    if member.is_made_up:
        return names
    return {
        **names,
        "arguments": _plain_part_of({**spec.kwargs, "render_mode": None}),
        "time limit": spec.max_episode_steps,
        "wrappers' arguments": [_plain_part_of(wrapper.kwargs or {}) for wrapper in wrappers],
    }


def _plain_part_of(kwargs: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in kwargs.items() if value is not None and _is_plain_data(value)}
    return json.loads(json.dumps(plain))


def _active_wrappers(spec: EnvSpec) -> list[WrapperSpec]:
    """They are in order from the innermost."""
    return [wrapper for wrapper in spec.additional_wrappers if wrapper.name not in _PASSIVE_WRAPPERS]


def _is_gymnasiums(wrapper: WrapperSpec) -> bool:
    return wrapper.entry_point.startswith("gymnasium.wrappers") and wrapper.kwargs is not None


def _padding_of_stacks(spec: EnvSpec) -> str | None:
    """What comes before an episode's first frame, if the observations are known to be stacks that overlap."""
    wrappers = _active_wrappers(spec)
    if not wrappers or wrappers[-1].name not in _FRAME_STACKS or not _is_gymnasiums(wrappers[-1]):
        return None
    padding = (wrappers[-1].kwargs or {}).get(*_DEFAULT_PADDING)
    return {"reset": "repeat", "zero": "zeros"}.get(padding) if isinstance(padding, str) else None


def _not_repeatable(member: Member) -> list[str]:
    """What a header cannot say about this environment. A wrapper that normalises has statistics that it has learned."""
    names = [
        wrapper.name
        for wrapper in _active_wrappers(member.spec)
        if not _is_gymnasiums(wrapper) or not _is_plain_data(wrapper.kwargs) or wrapper.name.startswith("Normalize")
    ]
    if not _is_plain_data(member.spec.kwargs):
        names.append("arguments that are not plain data")
    return [*names, member.obstacle] if member.obstacle else names


def _is_plain_data(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def _environment_of(spec: EnvSpec) -> tuple[dict[str, Any], list[str]]:
    entry_point = spec.entry_point if isinstance(spec.entry_point, str) else getattr(spec.entry_point, "__module__", "")
    # The default padding is left out, since `make_env` would ask for trust in any text.
    wrappers = [
        {**vars(wrapper), "kwargs": dict(item for item in (wrapper.kwargs or {}).items() if item != _DEFAULT_PADDING)}
        for wrapper in _active_wrappers(spec)
    ]
    document = {
        "id": spec.id,
        "entry_point": entry_point,
        "kwargs": spec.kwargs,
        "max_episode_steps": spec.max_episode_steps,
        "additional_wrappers": wrappers,
    }
    return environment_of_spec(json.loads(json.dumps(document)))
