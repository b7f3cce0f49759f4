"""Turns the `where` argument of a sampler into the steps that it may draw."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollpack.dataset.reading.numbering import Numbering
from rollpack.errors import require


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
    if given.dtype == bool:
        require(given.shape == (steps.total,), f"A mask for where needs {steps.total} entries")
        return np.flatnonzero(given)
    require(given.size, "where leaves no steps to sample")
    in_range = given.dtype.kind in "iu" and given.min() >= 0 and given.max() < steps.total
    require(in_range, f"The indices in where must be integers from 0 to {steps.total - 1}")
    return np.unique(given).astype(np.int64)


def _chosen_by_function(where: Callable[[Any], Any], steps: Numbering, episode_at: Callable[[int], Any]) -> np.ndarray:
    chosen = [np.zeros(0, np.int64)]
    for position, (start, length) in enumerate(zip(steps.starts, steps.counts, strict=True)):
        mask = np.asarray(where(episode_at(position)))
        require(mask.shape == (length,) and mask.dtype == bool, f"where must give {length} booleans, one for each step")
        chosen.append(start + np.flatnonzero(mask))
    return np.concatenate(chosen)


class LazyEpisode:
    """Stands for an `Episode` in a `where` function, and reads only the columns that the function looks at."""

    def __init__(self, facts: dict[str, Any], column_names: list[str], read: Callable[[str], Any]) -> None:
        self._column_names = column_names
        self._read = read
        for name, value in facts.items():
            setattr(self, name, value)

    def __len__(self) -> int:
        return self.length

    def __getattr__(self, name: str) -> Any:
        if name not in self._column_names:
            raise AttributeError(name)
        column = self._read(name)
        setattr(self, name, column)  # Python now finds it without coming here again.
        return column
