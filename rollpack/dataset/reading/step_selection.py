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
