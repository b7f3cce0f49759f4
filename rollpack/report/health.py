"""Looks for what ruins datasets. It reads only a few episodes, so that `collect` can afford it every time."""

import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.manifest import Catalog
from rollpack.dataset.store import Store

_SAMPLED_EPISODES = 32
_STALL_STEPS = 2000  # over two minutes of a game
_SATURATED_SHARE = 0.5
_SCORE_SHORTFALL = 0.5


def spread(rows: np.ndarray, most: int = _SAMPLED_EPISODES) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)]


def warnings_about(catalog: Catalog) -> list[str]:
    store, recipe, found = Store.of(catalog), catalog.header.recipe, []
    for index, name in enumerate(store.sources):
        if len(rows := np.flatnonzero(store.table["source"] == index)):
            own = _identical(store, rows), _stalled(store, rows), _saturated(store, rows)
            own_score = _low_score(store, rows, recipe["sources"][name].get("training_return"))
            found += [f"{name}: {text}" if len(store.sources) > 1 else text for text in (*own, own_score) if text]
    return found + _absent_infos(store, recipe.get("record", {}).get("infos"))


def _absent_infos(store: Store, listed: object) -> list[str]:
    stored = {path.split("/")[1].removeprefix("env_") for path in store.layout.columns if path.startswith("infos/")}
    keys = [str(key) for key in listed] if isinstance(listed, list) and len(store.table) else []
    absent = [key for key in keys if spaces.path_part(key).removeprefix("env_") not in stored]
    return [f"record.infos lists {key}, which no step had. Check its spelling." for key in absent]


def _identical(store: Store, rows: np.ndarray) -> str | None:
    copies = len(rows) - len(np.unique(store.table["digest"][rows]))
    if not copies:
        return None
    return (
        f"{copies:,} of {len(rows):,} episodes are exact copies of others. A deterministic policy in a deterministic "
        "game has few starts: sample its actions, or set epsilon or env.sticky_actions."
    )


def _stalled(store: Store, rows: np.ndarray) -> str | None:
    if "infos/lives" not in store.layout.columns:
        return None
    timed_out = rows[~store.table["terminated"][rows] & (store.lengths[rows] >= _STALL_STEPS)]
    sample = spread(timed_out)
    stalled = sum(not store.frames("rewards", row)[-_STALL_STEPS:].any() for row in sample)
    if not stalled:
        return None
    count = f"{stalled}" if len(sample) == len(timed_out) else f"About {stalled * len(timed_out) // len(sample):,}"
    return (
        f"{count} of {len(rows):,} games stalled: they hit the time limit with no reward in their last "
        f"{_STALL_STEPS:,} steps. Check env.auto_fire, or lower env.max_episode_steps."
    )


def _saturated(store: Store, rows: np.ndarray) -> str | None:
    at_bounds = total = 0
    for path, spec in spaces.leaves(store.layout.action_space, "actions").items():
        for row in spread(rows) if spec.continuous else ():
            actions, (low, high) = store.frames(path, row), spec.bounds()
            at_bounds, total = at_bounds + int(((actions <= low) | (actions >= high)).sum()), total + actions.size
    if at_bounds <= _SATURATED_SHARE * total:
        return None
    return (
        f"{at_bounds / total:.0%} of action values are saturated, at or past their bounds. Check noise and temperature."
    )


def _low_score(store: Store, rows: np.ndarray, training_return: object) -> str | None:
    mean = store.table["return"][rows].mean()
    if not isinstance(training_return, int | float) or mean >= training_return - _SCORE_SHORTFALL * abs(
        training_return
    ):
        return None
    return (
        f"The mean return, {mean:,.1f}, is far below the {training_return:,.1f} that the policy reached in training. "
        "Unless exploration or a time limit explains that, check the environment and its settings."
    )
