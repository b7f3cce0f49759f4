"""Works out where a flat file's episodes end, and how. A fault is a ValueError with the rest of a sentence about it."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.formats.d4rl.flags import Flags
from rollpack.formats.foreign import rows
from rollpack.formats.foreign.episodes import Notes, Reading

# D4RL's locomotion tasks have this time limit. A longer run without a flag is most likely several episodes.
_USUAL_TIME_LIMIT = 1000
_GIVE_THE_LIMIT = "Give the time limit, with --env or --max-episode-steps"
_SHIFTED = (
    "At the end of EPISODES, next_observations is only observations moved up a row, which is the start of the next "
    "episode. It is not used there."
)
_TERMINALS_IN_A_ROW = (
    "EPISODES began with a terminal step, right after another. D4RL's AntMaze flags every step at the goal so, and "
    "each such step is an episode."
)
_EARLY_TERMINAL = "In EPISODES, several steps at the end are flagged as terminal. Only the last of them terminates."
_AT_JUMPS = (
    "EPISODES had no flag at the end, which shows only as a jump in the observations and counts as a truncation."
)
_AT_LIMIT = "The source has no timeouts, so EPISODES got a truncation at the time limit."
_NO_LIMIT = "The source has no timeouts, and no time limit was given. So only terminals end an episode."


class Ends(NamedTuple):
    """Each field has an entry for each episode."""

    stops: np.ndarray  # It ends before this row.
    terminated: np.ndarray
    truncated: np.ndarray
    has_final_observation: np.ndarray


def find_ends(flags: Flags, arrays: dict[str, Any], is_own_export: bool, reading: Reading) -> Ends:
    total = len(arrays["rewards"])
    is_flagged = _flagged_ends(flags, Notes() if is_own_export else reading.notes)
    stops = np.union1d(np.flatnonzero(is_flagged) + 1, [total])
    has_next = "next_observations" in arrays
    jumps = _jumps(arrays["observations"], arrays["next_observations"]) if has_next else np.zeros(0, np.int64)
    unflagged_jumps = np.setdiff1d(jumps, stops)
    for _ in unflagged_jumps:
        reading.notes.add(_AT_JUMPS)
    stops = np.union1d(stops, jumps)
    # Without a jump, only the file's last row can show whether next_observations was recorded or made up.
    is_made_up = has_next and not len(jumps) and (len(stops) > 1 or _ends_with_a_filler(arrays))

    if not _marks_time_limits(flags) and not len(jumps):
        if reading.time_limit:
            stops = _cut_at_limit(stops, reading.time_limit, reading.notes)
        elif is_made_up or not has_next:
            _require_terminals_to_suffice(stops, is_flagged)
            reading.notes.add(_NO_LIMIT)
    terminated = _terminated(flags, stops, reading.time_limit)
    truncated = ~terminated if flags.timeouts is None else ~terminated | flags.timeouts[stops - 1]
    if is_own_export or not has_next:
        return Ends(stops, terminated, truncated, np.full(len(stops), has_next))

    is_borrowed = ~np.isin(stops, jumps) & (stops < total)
    for _ in stops[is_borrowed]:
        reading.notes.add(_SHIFTED)
    # Whoever moved the rows up had to make up the last one of the file, and of each file that was joined into it.
    is_shifted_file = is_made_up or 2 * is_borrowed.sum() > len(stops) - 1 - len(unflagged_jumps)
    return Ends(stops, terminated, truncated, np.isin(stops, unflagged_jumps) if is_shifted_file else ~is_borrowed)


def _flagged_ends(flags: Flags, notes: Notes) -> np.ndarray:
    """For each row, whether the flags say that an episode ends there."""
    terminals = flags.terminals
    if terminals is None or (flags.ends is None and flags.dones is None):
        for _ in np.flatnonzero(terminals[:-1] & terminals[1:]) if terminals is not None else ():
            notes.add(_TERMINALS_IN_A_ROW)
        return np.any([each for each in flags if each is not None], axis=0)

    # The file marks its ends apart from its terminals, so those only say how an episode ended.
    is_end = np.any([each for each in (flags.timeouts, flags.dones, flags.ends) if each is not None], axis=0)
    is_early = terminals[:-1] & ~is_end[:-1]
    is_stray = is_early & ~terminals[1:]
    if is_stray.any():
        raise ValueError(
            f"has a terminal at row {is_stray.argmax():,}, where its other flags say that the episode goes on. Delete "
            "those flags if each terminal ends an episode. Otherwise clear the terminals that do not"
        )
    for _ in np.flatnonzero(is_early & ~np.append(is_early[1:], False)):
        notes.add(_EARLY_TERMINAL)
    is_end[-1] |= terminals[-1]
    return is_end


def _marks_time_limits(flags: Flags) -> bool:
    if flags.timeouts is not None or flags.ends is not None:
        return True
    return flags.dones is not None and flags.terminals is not None and bool((flags.dones != flags.terminals).any())


def _require_terminals_to_suffice(stops: np.ndarray, is_flagged: np.ndarray) -> None:
    longest = np.diff(stops, prepend=0).max()
    if longest > _USUAL_TIME_LIMIT or not is_flagged.any():
        raise ValueError(
            f"has no timeouts, and has {longest:,} steps in a row without a terminal, which may be several episodes. "
            + _GIVE_THE_LIMIT
        )


def _terminated(flags: Flags, stops: np.ndarray, time_limit: int | None) -> np.ndarray:
    if flags.terminals is not None:
        return flags.terminals[stops - 1]
    dones = flags.ends if flags.dones is None else flags.dones
    assert dones is not None, "a file without any of the three has been refused"
    if flags.timeouts is not None:
        return dones[stops - 1] & ~flags.timeouts[stops - 1]
    if not time_limit:
        raise ValueError(
            "says where its episodes end, but not whether they terminated or met a time limit. "
            f"{_GIVE_THE_LIMIT}. If the task has none, give one that no episode reaches"
        )
    return dones[stops - 1] & (np.diff(stops, prepend=0) < time_limit)


def _jumps(observations: Any, next_observations: Any) -> np.ndarray:
    """The rows whose observation is not the next observation of the row before."""
    found = [np.zeros(0, np.int64)]
    followers = spaces.flatten(observations, "observations", next_observations)
    for path, values in spaces.flatten(observations, "observations", observations).items():
        step = rows.rows_per_block(values)
        for start in range(1, len(values), step):
            now = rows.read(values, start, start + step, path)
            expected = rows.read(followers[path], start - 1, start - 1 + len(now), f"next_{path}")
            found.append(start + np.flatnonzero(_differ(now, expected)))
    return np.unique(np.concatenate(found))


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each row."""
    if first.dtype.kind == second.dtype.kind == "f":  # One of the two may have been rounded to fewer bits.
        narrower = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        first, second = first.astype(narrower, copy=False), second.astype(narrower, copy=False)
    both_nan = (first != first) & (second != second)
    return ((first != second) & ~both_nan).reshape(len(first), -1).any(axis=1)


def _ends_with_a_filler(arrays: dict[str, Any]) -> bool:
    """Whether the last of the next observations is the first observation, the last one, or zeros."""
    matches = []
    for keys, values in trees.leaves_by_keys(arrays["observations"]).items():
        last = trees.value_at(arrays["next_observations"], keys)[-1:]
        matches.append([not _differ(last, filler)[0] for filler in (values[:1], values[-1:], np.zeros_like(last))])
    return bool(np.all(matches, axis=0).any())


def _cut_at_limit(stops: np.ndarray, limit: int, notes: Notes) -> np.ndarray:
    cuts = [
        cut for start, stop in itertools.pairwise([0, *stops.tolist()]) for cut in range(start + limit, stop, limit)
    ]
    for _ in cuts:
        notes.add(_AT_LIMIT)
    return np.union1d(stops, np.array(cuts, np.int64))
