"""Chooses among items that belong to episodes, such as steps or windows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset.reading.numbering import Numbering
from rollpack.errors import InputError, abridged, require, suggestion


def integers_below(limits: Any, uniforms: np.ndarray) -> np.ndarray:
    """Turns uniform numbers in [0, 1) into uniform integers from 0 up to, but not including, the limits."""
    return (uniforms * limits).astype(np.int64)


class SourceWeights(NamedTuple):
    weights: Mapping[str, float]  # They go by name, as the user gave them.
    names: list[str]
    of_episodes: np.ndarray  # Each episode has the position of its source among `names` here.


class Choice:
    """Items are numbered through all episodes, which have `counts` of them.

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
        """`uniforms` has `uniforms_per_item` rows."""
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
