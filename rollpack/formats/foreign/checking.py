"""Checks a foreign episode against the rules of the format, and says which of its rows make up each column."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.variation import stored_choices, variation_path
from rollpack.dataset.storage.episode_metadata import RESET_INFO
from rollpack.formats.foreign import rows as foreign_rows
from rollpack.formats.foreign.episodes import ForeignEpisode, Notes
from rollpack.formats.foreign.rows import Rows, as_rows

_NO_FINAL = (
    "The source has no final observation for EPISODES. Every step is kept, and the last observation is repeated to "
    "fill the place, which must not be learned from. In index.h5, lacks_final_observation marks these episodes."
)
_UNFLAGGED = "EPISODES had neither a termination nor a truncation at the end, which counts as a truncation."


class RowSpan(NamedTuple):
    """The rows of an array that make up one column of an episode."""

    rows: Rows
    start: int
    stop: int
    repeats_last: bool = False

    def whole(self, name: str) -> np.ndarray:
        return foreign_rows.read(self.rows, self.start, self.stop, name)


@dataclass
class CheckedEpisode:
    """A foreign episode that keeps the rules, as the rows that make up each column, by path."""

    length: int
    states: dict[str, RowSpan]  # These give T+1 rows.
    per_step: dict[str, RowSpan]  # These give T rows.
    infos: dict[str, RowSpan]
    masks: dict[str, np.ndarray]  # Where the source says which steps had an info key, this has that, by the key's path.
    metadata: dict[str, Any]
    has_final_observation: bool


class _Length(NamedTuple):
    """An episode's number of steps, and the column that it was counted in."""

    steps: int
    counted: str

    def require_rows(self, arrays: dict[str, Rows], extra_rows: int = 0) -> None:
        count = self.steps + extra_rows
        for path, rows in arrays.items():
            if len(rows) != count:
                raise ValueError(
                    f"has {len(rows):,} rows of {path}, where its {self.steps:,} {self.counted} call for {count:,}"
                )


def checked_episode(episode: ForeignEpisode, notes: Notes) -> CheckedEpisode:
    """Checks an episode. A fault is a ValueError, with the rest of a sentence about the episode."""
    per_step = _by_path(episode.actions, "actions")
    if episode.rewards is not None:
        per_step["rewards"] = _finite_rewards(episode.rewards)
    counted = "rewards" if "rewards" in per_step else next(iter(per_step))
    length = len(per_step[counted])
    if not length:
        raise ValueError("has no steps")
    expected = _Length(length, counted)
    terminated = _last_flag(episode.terminations, "terminations", expected)
    truncated = _last_flag(episode.truncations, "truncations", expected)
    if not terminated and not truncated:
        notes.add(_UNFLAGGED)
        truncated = True

    states = _by_path(episode.observations, "observations")
    if isinstance(episode.pixels, dict):
        states |= _by_path(episode.pixels, "pixels")
    elif episode.pixels is not None:
        states["pixels"] = as_rows(episode.pixels, "pixels")
    if episode.sim_state is not None:
        states["sim_state"] = as_rows(episode.sim_state, "sim_state")
    has_extra_row = len(next(iter(states.values()))) != length
    expected.require_rows(states, int(has_extra_row))
    has_final = has_extra_row and bool(episode.has_final_observation)
    if not has_final:
        notes.add(_NO_FINAL)
    if episode.log_probs is not None:
        per_step["log_probs"] = _numbers(episode.log_probs, "log_probs")
    for name, value in episode.variation.items():
        row = np.asarray(value)[None] if isinstance(value, np.ndarray | np.generic) else stored_choices([value])
        per_step[variation_path(name)] = as_rows(np.repeat(row, length, axis=0), variation_path(name))
    expected.require_rows(per_step)
    is_last = np.arange(length) == length - 1
    per_step |= {"terminations": is_last & terminated, "truncations": is_last & truncated}

    steps = CheckedEpisode(
        length,
        {path: RowSpan(rows, 0, length + has_final, repeats_last=not has_final) for path, rows in states.items()},
        {path: RowSpan(rows, 0, length) for path, rows in per_step.items()},
        {},
        {},
        dict(episode.metadata),
        has_final,
    )
    reset_info = _add_infos(steps, episode.infos, "infos", expected)
    if reset_info:
        steps.metadata[RESET_INFO] = reset_info | steps.metadata.get(RESET_INFO, {})
    return steps


def _is_mask(key: Any, infos: dict[str, Any]) -> bool:
    """Whether a key is a mask. As in Gymnasium's vector environments, `_cost` says which steps have `cost`."""
    return str(key).startswith("_") and str(key)[1:] in infos and not isinstance(infos[key], dict)


def _by_path(tree: Any, root: str) -> dict[str, Rows]:
    leaves = trees.leaves_by_keys(tree)
    if not leaves or tree is None:
        raise ValueError(f"lacks {root}")
    paths = {spaces.column_path(root, keys): values for keys, values in leaves.items()}
    if any(path.endswith("/") or "//" in path for path in paths):
        raise ValueError(f"has {root} with an empty key")
    found = {path: as_rows(values, path) for path, values in paths.items()}
    for path, rows in found.items():
        if 0 in rows.shape[1:]:
            raise ValueError(f"has {path} with empty rows")
    return found


def _numbers(values: Any, name: str) -> np.ndarray:
    """One number for each step. Many libraries give each in a row of its own."""
    rows = as_rows(values, name)
    if rows.shape[1:] not in ((), (1,)) or rows.dtype.kind == "S":
        raise ValueError(f"has {name} as {rows.dtype}{list(rows.shape)}, and not as one number for each step")
    return foreign_rows.read(rows, 0, len(rows), name).ravel()


def _finite_rewards(values: Any) -> np.ndarray:
    rewards = _numbers(values, "rewards")
    if not np.isfinite(rewards).all():
        raise ValueError(f"has rewards that are NaN or infinite, first at step {np.isfinite(rewards).argmin()}")
    return rewards


def _last_flag(values: Any, name: str, expected: _Length) -> bool:
    if values is None:
        return False
    flags = _numbers(values, name)
    expected.require_rows({name: flags})
    if not np.isin(flags, (0, 1)).all():
        raise ValueError(f"has {name} that are neither true nor false")
    if flags[:-1].any():
        raise ValueError(f"has {name} set at step {flags.argmax()}, but goes on until step {len(flags) - 1}")
    return bool(flags[-1])


def _add_infos(steps: CheckedEpisode, infos: dict[str, Any], parent: str, expected: _Length) -> dict[str, Any]:
    """Adds an episode's infos to its columns, and returns what they say of the reset."""
    reset_info: dict[str, Any] = {}
    for key, values in infos.items():
        if _is_mask(key, infos):
            continue
        name = spaces.path_part(str(key))
        path = f"{parent}/env_{name}" if not name or name.startswith("_") else f"{parent}/{name}"
        if isinstance(values, dict):
            inner = _add_infos(steps, values, path, expected)
            reset_info |= {key: inner} if inner else {}
            continue
        rows = as_rows(values, path)
        start = 1 if len(rows) == steps.length + 1 else 0
        expected.require_rows({path: rows}, start)
        if 0 in rows.shape:  # It holds no values.
            continue
        steps.infos[path] = RowSpan(rows, start, start + steps.length)
        present = np.ones(len(rows), bool)
        if f"_{key}" in infos:
            present = _numbers(infos[f"_{key}"], f"{parent}/_{name}").astype(bool)
            expected.require_rows({f"{parent}/_{name}": present}, start)
            steps.masks[path] = present[start : start + steps.length]
        if start and present[0]:
            reset_info[key] = foreign_rows.read(rows, 0, 1, path)[0]
    return reset_info
