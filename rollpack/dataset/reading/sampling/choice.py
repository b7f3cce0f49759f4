"""Chooses what a sampler draws: the steps that `where` allows, and then items by step, by episode or by source."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset.reading.numbering import Numbering
from rollpack.errors import InputError, abridged, require, suggestion


def integers_below(limits: Any, uniforms: np.ndarray) -> np.ndarray:
    """Turns uniform numbers in [0, 1) into uniform integers from 0 up to, but not including, the limits."""
    return (uniforms * limits).astype(np.int64)


class SourceWeights(NamedTuple):
    """A user's weight for each source, and the source of each episode."""

    weights: Mapping[str, float]  # They go by name, as the user gave them.
    names: list[str]
    of_episodes: np.ndarray  # Each episode has the position of its source among `names` here.


class ItemChooser:
    """Draws items, such as steps or windows. Items are numbered through all episodes, which have `counts` of them.

    With `by="step"`, all items are equally likely. With "episode", it draws an episode, and then an item in it. With
    weights, it first draws a source, and then does either within that source.
    """

    def __init__(self, counts: np.ndarray, by: str, sources: SourceWeights | None) -> None:
        require(by in ("step", "episode"), f"by takes 'step' or 'episode', not {by!r}")
        self._by_episode = by == "episode"
        self._thresholds: np.ndarray | None = None
        # The episodes that have items are put in groups. There is one group for each source, or else one in all.
        episodes = np.flatnonzero(counts)
        group_sizes = np.array([len(episodes)])
        if sources:
            episodes = episodes[np.argsort(sources.of_episodes[episodes], kind="stable")]
            present, group_sizes = np.unique(sources.of_episodes[episodes], return_counts=True)
            running_total = np.cumsum(_weights_of([sources.names[position] for position in present], sources))
            self._thresholds = running_total / running_total[-1]
        self._groups = Numbering(group_sizes)
        self._grouped_items = Numbering(counts[episodes])
        self._first_items = Numbering(counts).starts[episodes]
        self.uniforms_per_item = (2 if self._by_episode else 1) + (1 if sources else 0)

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        """One item for each column of `uniforms`, which has `uniforms_per_item` rows."""
        items = self._grouped_items
        if self._thresholds is None and not self._by_episode:
            return integers_below(items.total, uniforms[0])
        group = 0 if self._thresholds is None else self._thresholds.searchsorted(uniforms[-1], side="right")
        first_episode, end_episode = self._groups.starts[group], self._groups.ends[group]
        if self._by_episode:
            episodes = first_episode + integers_below(end_episode - first_episode, uniforms[0])
            within = integers_below(items.counts[episodes], uniforms[1])
        else:
            first_item, end_item = items.starts[first_episode], items.ends[end_episode - 1]
            episodes, within = items.locate(first_item + integers_below(end_item - first_item, uniforms[0]))
        return self._first_items[episodes] + within


def _weights_of(present: list[str], sources: SourceWeights) -> np.ndarray:
    given = sources.weights
    require(isinstance(given, Mapping), "source_weights takes a dict with a weight for each source")
    for name, weight in given.items():
        if name not in sources.names:
            raise InputError(f"There is no source {name}.{suggestion(str(name), sources.names)}")
        is_valid = isinstance(weight, int | float | np.number) and 0 <= weight < np.inf
        require(is_valid, f"The weight of source {name} must be a finite number of at least 0, not {weight!r}")
        require(name in present or not weight, f"Source {name} has a weight, but nothing to sample")
    missing = [name for name in present if name not in given]
    require(not missing, f"source_weights lacks {abridged(missing)}. Give 0 to leave a source out")
    require(any(given.values()), "source_weights are all zero")
    return np.array([given[name] for name in present], np.float64)


def selected_steps(where: Any, lengths: np.ndarray, episode_at: Callable[[int], Any]) -> np.ndarray | None:
    """The steps as ascending numbers, counted through all episodes. None stands for every step."""
    if where is None:
        return None
    steps = Numbering(lengths)
    if isinstance(where, str):
        require(where in ("first", "last"), f"where takes 'first', 'last', indices or a function, not {where!r}")
        return steps.starts if where == "first" else steps.ends - 1
    if callable(where):
        return _chosen_by_function(where, steps, episode_at)
    given = np.asarray(where)
    if given.dtype == bool or is_mask_of_integers(given, steps.total):
        require(given.shape == (steps.total,), f"A mask for where needs {steps.total} entries")
        return np.flatnonzero(given)
    require(given.size, "where leaves no steps to sample")
    in_range = given.dtype.kind in "iu" and given.min() >= 0 and given.max() < steps.total
    require(in_range, f"The indices in where must be integers from 0 to {steps.total - 1}")
    steps_given = np.unique(given).astype(np.int64)
    looks_like_a_mask = given.size > 2 and steps_given[-1] <= 1 < steps.total - 1
    require(not looks_like_a_mask, f"where has only zeros and ones, but a mask needs {steps.total} entries")
    return steps_given


def _chosen_by_function(where: Callable[[Any], Any], steps: Numbering, episode_at: Callable[[int], Any]) -> np.ndarray:
    chosen = [np.zeros(0, np.int64)]
    for position, (start, length) in enumerate(zip(steps.starts, steps.counts, strict=True)):
        mask = np.asarray(where(episode_at(position)))
        require(mask.shape == (length,) and mask.dtype == bool, f"where must give {length} booleans, one for each step")
        chosen.append(start + np.flatnonzero(mask))
    return np.concatenate(chosen)


def is_mask_of_integers(values: np.ndarray, total: int) -> bool:
    """Whether it has a 0 or a 1 for each of `total` items. With two items or fewer, those may well be indices."""
    return values.dtype.kind in "iu" and values.shape == (total,) and total > 2 and bool(np.isin(values, (0, 1)).all())
