"""Episodes that a program hands to `rollpack.write`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.reading.dataset import Dataset
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.dataset.storage import episode_metadata
from rollpack.errors import InputError, require, suggestion
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, ReadContext, naming_faults
from rollpack.formats.foreign.layouts import text_dtype
from rollpack.formats.foreign.rows import as_rows

_NAME = "what was given to write"
_KEYS = [field.name for field in fields(ForeignEpisode) if field.name != "name"] + ["next_observations", "instruction"]
_REQUIRED = ("observations", "actions")
# Episodes of rollpack and of Minari have these too. They follow from the rest.
_IGNORED = ("id", "length", "score")


def given_dataset(episodes: Iterable[Any], observation_space: Any, action_space: Any) -> ForeignDataset:
    is_one_episode = isinstance(episodes, Mapping) or hasattr(episodes, "actions")
    can_be_iterated = hasattr(episodes, "__iter__") or hasattr(episodes, "__getitem__")
    require(can_be_iterated and not is_one_episode, "write takes an iterable of episodes, such as a list of dicts")
    observation_space = _space(observation_space, "observation_space")
    action_space = _space(action_space, "action_space")
    spaces = {
        "observations": observation_space,
        "next_observations": observation_space,
        "actions": action_space,
        "pixels": None,
    }

    def read(_context: ReadContext) -> Iterator[ForeignEpisode]:
        for position, given in enumerate(episodes):
            with naming_faults(_NAME, f"episode {position}"):
                episode = _episode(f"episode {position}", given, spaces)
            yield episode

    origin = Origin("Written from arrays, with rollpack.write.")
    # Any other iterable may be spent after one reading, or give other episodes the second time.
    can_be_read_again = isinstance(episodes, Sequence | Dataset)
    return ForeignDataset(
        _NAME, read, origin, None, observation_space, action_space, can_be_read_again, masks_all_infos=True
    )


def _space(given: Any, name: str) -> Space | None:
    """A space from one of Gymnasium's, or from the specs of another dataset."""
    if given is None:
        return None
    if all(isinstance(leaf, Spec) for leaf in trees.leaves(given)):
        return trees.map_leaves(_storable, given)
    import gymnasium

    from rollpack.dataset.schema.gym_spaces import from_gymnasium

    if not isinstance(given, gymnasium.Space):
        raise InputError(f"{name} must be a Gymnasium space, not {given!r:.80}.")
    return from_gymnasium(given)


def _storable(spec: Spec) -> Spec:
    """Gives text a fixed width, since users see it as `str`, which has none."""
    return Spec(spec.shape, text_dtype(0, ""), kind="Text") if spec.kind == "Text" else spec


def _episode(name: str, given: Any, spaces: dict[str, Space | None]) -> ForeignEpisode:
    if isinstance(given, Mapping):
        for key in given.keys() - {*_KEYS, *_IGNORED}:
            raise ValueError(f"has the unknown key {key}.{suggestion(str(key), _KEYS)} Other columns go in infos")
        values = {key: given.get(key) for key in _KEYS}
    else:
        values = {key: getattr(given, key, None) for key in _KEYS}
    for key in _REQUIRED:
        if values[key] is None:
            raise ValueError(f"lacks {key}")
    # An object may have any other attributes, so a misspelt one would pass for no rewards.
    if not isinstance(given, Mapping) and not hasattr(given, "rewards"):
        raise ValueError("lacks rewards. If it has none, set that attribute to None")
    if values["terminations"] is None and values["truncations"] is None:
        raise ValueError("lacks terminations and truncations. It needs one of them, to say how it ended")
    numbers = next(values[key] for key in ("rewards", "terminations", "truncations") if values[key] is not None)
    if isinstance(numbers, tuple):  # `zip(*steps)` gives every column as a tuple of its steps.
        values = {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}
    values |= {key: _as_columns(values[key], space, key) for key, space in spaces.items()}
    values["infos"] = _as_info_columns(values["infos"])
    for key in ("infos", "metadata", "variation"):
        if not isinstance(values[key], dict | None):
            raise ValueError(f"has {key} that are not a dict")
    instruction = values.pop("instruction")
    if instruction is not None:
        if not isinstance(instruction, str):
            raise ValueError(f"has the instruction {instruction!r:.80}, which is not text")
        values["metadata"] = (values["metadata"] or {}) | {episode_metadata.INSTRUCTION: instruction}
    episode_metadata.require_storable(values["metadata"])
    next_observations = values.pop("next_observations")
    if next_observations is not None:
        values["observations"] = _with_final(values["observations"], next_observations)
    return ForeignEpisode(name, **{key: value for key, value in values.items() if value is not None})


def _has_for_each_step(values: Any, kind: Any) -> bool:
    return isinstance(values, list | tuple) and bool(values) and all(isinstance(step, kind) for step in values)


def _as_columns(values: Any, space: Any, name: str) -> Any:
    """A list with a dict or a tuple for each step, as a loop over an environment gives, becomes one of lists."""
    if isinstance(values, tuple) and not isinstance(space, tuple | None):
        values = list(values)
    if isinstance(values, list) and _has_for_each_step(values, Mapping):
        if any(step.keys() != values[0].keys() for step in values):
            raise ValueError(f"has {name} whose keys change from step to step")
        values = {key: [step[key] for step in values] for key in values[0]}
    elif isinstance(values, list) and isinstance(space, tuple) and _has_for_each_step(values, tuple):
        if any(len(step) != len(space) for step in values):
            raise ValueError(f"has {name} that are not tuples of {len(space)}, as their space is")
        values = tuple(map(list, zip(*values, strict=True)))
    parts = space if isinstance(space, dict) else dict(enumerate(space)) if isinstance(space, tuple) else {}
    if isinstance(values, Mapping):
        return {key: _as_columns(child, parts.get(key), name) for key, child in values.items()}
    if isinstance(values, tuple):
        return tuple(_as_columns(child, parts.get(position), name) for position, child in enumerate(values))
    return values


def _as_info_columns(infos: Any) -> Any:
    """The same for infos, where a key that only some steps have gets a mask."""
    if isinstance(infos, Mapping):
        return {key: _as_info_columns(child) for key, child in infos.items()}
    if not _has_for_each_step(infos, Mapping):
        return infos
    columns: dict[Any, Any] = {}
    for key in dict.fromkeys(key for step in infos for key in step):
        present = [key in step for step in infos]
        first = infos[present.index(True)][key]
        stand_in = {} if isinstance(first, Mapping) else first
        columns[key] = _as_info_columns([step.get(key, stand_in) for step in infos])
        if not all(present) and not isinstance(first, Mapping):
            columns[f"_{key}"] = present
    return columns


def _with_final(observations: Any, next_observations: Any) -> Any:
    """The observations, followed by the last of the next observations. The others must repeat the observations."""
    followers = trees.leaves_by_keys(next_observations)
    if followers.keys() != trees.leaves_by_keys(observations).keys():
        raise ValueError("has next_observations with other keys than its observations")

    def extended(keys: trees.Keys, values: Any) -> np.ndarray:
        states, following = as_rows(values, "observations")[:], as_rows(followers[keys], "next_observations")[:]
        if states.shape == following.shape:
            states = np.concatenate([states, following[-1:]])
        if not np.array_equal(states[1:], following, equal_nan=following.dtype.kind == "f"):
            raise ValueError("has next_observations that are not the observations of the steps that follow")
        return states

    return trees.fold(observations, extended)
