"""Checks a foreign episode against the rules of the format, and says which of its rows make up each column."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.storage.episode_metadata import RESET_INFO
from rollpack.formats.foreign import rows as foreign_rows
from rollpack.formats.foreign.episodes import ForeignEpisode, Notes
from rollpack.formats.foreign.rows import Rows, as_rows

DROPPED_STEP = "dropped_step"
_REPEATED = (
    "The source has no final observation for EPISODES that terminated. There the last observation is repeated, and "
    "every step keeps its reward. Nothing is bootstrapped from a terminal state."
)
_DROPPED = (
    "The source has no final observation for EPISODES that did not terminate. There the last step's observation "
    f"is the final one, and the rest of that step has moved to the episode's metadata, as {DROPPED_STEP}."
)
_LEFT_OUT = "EPISODES had one step, no termination and no final observation, and so no transition to keep."
_UNFLAGGED = "EPISODES had neither a termination nor a truncation at the end, which counts as a truncation."
# An info of more bytes than this, such as a picture, is too large for an episode's metadata.
_LARGEST_INFO_IN_METADATA = 2**16


class Span(NamedTuple):
    """The rows of an array that make up one column of an episode."""

    rows: Rows
    start: int
    stop: int
    repeats_last: bool = False

    def whole(self, name: str) -> np.ndarray:
        return foreign_rows.read(self.rows, self.start, self.stop, name)


@dataclass
class Steps:
    """Its spans go by column path."""

    length: int
    states: dict[str, Span]  # These give T+1 rows.
    per_step: dict[str, Span]  # These give T rows.
    infos: dict[str, Span]
    masks: dict[str, np.ndarray]  # Where the source says which steps had an info key, this has that, by the key's path.
    metadata: dict[str, Any]


def steps_of(episode: ForeignEpisode, notes: Notes) -> Steps | None:
    """It is None if no step is left. Raises ValueError, with the rest of a sentence about the episode."""
    rewards = _numbers(episode.rewards, "rewards", None)
    given = len(rewards)
    if not given:
        raise ValueError("has no steps")
    if not np.isfinite(rewards).all():
        raise ValueError(f"has rewards that are NaN or infinite, first at step {np.isfinite(rewards).argmin()}")
    terminated = _last_flag(episode.terminations, "terminations", given)
    truncated = _last_flag(episode.truncations, "truncations", given)
    if not terminated and not truncated:
        notes.add(_UNFLAGGED)
        truncated = True

    states = _by_path(episode.observations, "observations")
    for name, values in (("pixels", episode.pixels), ("sim_state", episode.sim_state)):
        if values is not None:
            states[name] = as_rows(values, name)
    has_final = len(next(iter(states.values()))) != given
    _require_rows(states, given + 1 if has_final else given, given)
    per_step = {**_by_path(episode.actions, "actions"), "rewards": rewards}
    if episode.log_probs is not None:
        per_step["log_probs"] = _numbers(episode.log_probs, "log_probs", given)
    _require_rows(per_step, given, given)

    length, metadata = given, dict(episode.metadata)
    if not has_final and terminated:
        notes.add(_REPEATED)
    elif not has_final:
        length -= 1
        notes.add(_DROPPED if length else _LEFT_OUT)
        if not length:
            return None
        metadata[DROPPED_STEP] = {path: last_row(rows, path) for path, rows in per_step.items()}
    is_last = np.arange(length) == length - 1
    per_step |= {"terminations": is_last & terminated, "truncations": is_last & truncated}

    steps = Steps(
        length,
        {path: Span(rows, 0, len(rows), repeats_last=len(rows) == length) for path, rows in states.items()},
        {path: Span(rows, 0, length) for path, rows in per_step.items()},
        {},
        {},
        metadata,
    )
    reset_info = _add_infos(steps, episode.infos, "infos", given, notes)
    if reset_info:
        metadata[RESET_INFO] = reset_info
    if length < given and (dropped_infos := last_infos(episode.infos)):
        metadata[DROPPED_STEP]["infos"] = dropped_infos
    return steps


def last_row(values: Any, name: str) -> Any:
    rows = as_rows(values, name)
    return foreign_rows.read(rows, len(rows) - 1, len(rows), name)[0]


def last_infos(infos: dict[str, Any]) -> dict[str, Any]:
    """What they say of the last step, as far as an episode's metadata has room for it."""
    found: dict[str, Any] = {}
    for key, values in infos.items():
        if isinstance(values, dict):
            if inner := last_infos(values):
                found[key] = inner
        elif not _is_mask(key, infos) and (f"_{key}" not in infos or last_row(infos[f"_{key}"], f"_{key}")):
            value = last_row(values, key)
            if value.nbytes <= _LARGEST_INFO_IN_METADATA:
                found[key] = value
    return found


def _is_mask(key: Any, infos: dict[str, Any]) -> bool:
    """As in Gymnasium's vector environments, `_cost` says which steps have `cost`."""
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


def _require_rows(arrays: dict[str, Rows], count: int, steps: int) -> None:
    for path, rows in arrays.items():
        if len(rows) != count:
            raise ValueError(f"has {len(rows):,} rows of {path}, where its {steps:,} rewards call for {count:,}")


def _numbers(values: Any, name: str, count: int | None) -> np.ndarray:
    """One number for each step. Many libraries give each in a row of its own."""
    rows = as_rows(values, name)
    if rows.shape[1:] not in ((), (1,)) or rows.dtype.kind == "S":
        raise ValueError(f"has {name} as {rows.dtype}{list(rows.shape)}, and not as one number for each step")
    if count is not None:
        _require_rows({name: rows}, count, count)
    return foreign_rows.read(rows, 0, len(rows), name).ravel()


def _last_flag(values: Any, name: str, count: int) -> bool:
    if values is None:
        return False
    flags = _numbers(values, name, count)
    if not np.isin(flags, (0, 1)).all():
        raise ValueError(f"has {name} that are neither true nor false")
    if flags[:-1].any():
        raise ValueError(f"has {name} set at step {flags.argmax()}, but goes on until step {count - 1}")
    return bool(flags[-1])


def _add_infos(steps: Steps, infos: dict[str, Any], parent: str, given: int, notes: Notes) -> dict[str, Any]:
    """Returns what they say of the reset. `given` is the number of steps that the source has."""
    reset_info: dict[str, Any] = {}
    for key, values in infos.items():
        if _is_mask(key, infos):
            continue
        name = spaces.path_part(str(key))
        path = f"{parent}/env_{name}" if not name or name.startswith("_") else f"{parent}/{name}"
        if isinstance(values, dict):
            inner = _add_infos(steps, values, path, given, notes)
            reset_info |= {key: inner} if inner else {}
            continue
        rows = as_rows(values, path)
        start = 1 if len(rows) == given + 1 else 0
        _require_rows({path: rows}, given + start, given)
        if 0 in rows.shape:
            notes.add(f"{path} is left out, since its rows are empty.")
            continue
        steps.infos[path] = Span(rows, start, start + steps.length)
        present = np.ones(len(rows), bool)
        if f"_{key}" in infos:
            present = _numbers(infos[f"_{key}"], f"{parent}/_{name}", len(rows)).astype(bool)
            steps.masks[path] = present[start : start + steps.length]
        if start and present[0] and foreign_rows.row_bytes(rows) > _LARGEST_INFO_IN_METADATA:
            notes.add(f"The value that {path} had at each reset is left out, since it is too large for metadata.")
        elif start and present[0]:
            reset_info[key] = foreign_rows.read(rows, 0, 1, path)[0]
    return reset_info
