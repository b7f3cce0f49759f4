"""Episodes that a program hands to `rollpack.write`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from typing import Any

from rollpack.common import trees
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.errors import InputError, require, suggestion
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, Reading, naming_faults
from rollpack.formats.foreign.layouts import text_dtype

_NAME = "what was given to write"
_KEYS = [field.name for field in fields(ForeignEpisode) if field.name != "name"]
_REQUIRED = ("observations", "actions", "rewards")
# Episodes of rollpack and of Minari have these too. They follow from the rest.
_IGNORED = ("id", "length", "score")


def given_dataset(episodes: Iterable[Any], observation_space: Any, action_space: Any) -> ForeignDataset:
    is_one_episode = isinstance(episodes, Mapping) or hasattr(episodes, "rewards")
    can_be_iterated = hasattr(episodes, "__iter__") or hasattr(episodes, "__getitem__")
    require(can_be_iterated and not is_one_episode, "write takes an iterable of episodes, such as a list of dicts")

    def read(_reading: Reading) -> Iterator[ForeignEpisode]:
        for position, given in enumerate(episodes):
            with naming_faults(_NAME, f"episode {position}"):
                episode = _episode(f"episode {position}", given)
            yield episode

    origin = Origin("Written from arrays, with rollpack.write.")
    spaces = _space(observation_space, "observation_space"), _space(action_space, "action_space")
    return ForeignDataset(_NAME, read, origin, None, *spaces, can_be_read_again=False)


def _space(given: Any, name: str) -> Space | None:
    """It takes Gymnasium's spaces, and the specs of another dataset."""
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
    """Users see text as `str`, of no fixed width."""
    return Spec(spec.shape, text_dtype(0, ""), kind="Text") if spec.kind == "Text" else spec


def _episode(name: str, given: Any) -> ForeignEpisode:
    if isinstance(given, Mapping):
        for key in given.keys() - {*_KEYS, *_IGNORED}:
            raise ValueError(f"has the unknown key {key}.{suggestion(str(key), _KEYS)} Other columns go in infos")
        values = {key: given.get(key) for key in _KEYS}
    else:
        values = {key: getattr(given, key, None) for key in _KEYS}
    for key in _REQUIRED:
        if values[key] is None:
            raise ValueError(f"lacks {key}")
    if values["terminations"] is None and values["truncations"] is None:
        raise ValueError("lacks terminations and truncations. It needs one of them, to say how it ended")
    values |= {key: _by_key(values[key]) for key in ("observations", "actions", "infos")}
    for key in ("infos", "metadata"):
        if not isinstance(values[key], dict | None):
            raise ValueError(f"has {key} that are not a dict")
    return ForeignEpisode(name, **{key: value for key, value in values.items() if value is not None})


def _by_key(values: Any) -> Any:
    """A list with a dict for each step, as a loop over an environment gives, becomes a dict of lists."""
    if isinstance(values, Mapping):
        return {key: _by_key(child) for key, child in values.items()}
    if not isinstance(values, list) or not values or not all(isinstance(step, Mapping) for step in values):
        return values
    columns: dict[Any, Any] = {}
    for key in dict.fromkeys(key for step in values for key in step):
        present = [key in step for step in values]
        stand_in = values[present.index(True)][key]
        columns[key] = _by_key([step.get(key, stand_in) for step in values])
        if not all(present):
            if isinstance(stand_in, Mapping):
                raise ValueError(f"has the dict {key} in only some of its steps")
            columns[f"_{key}"] = present
    return columns
