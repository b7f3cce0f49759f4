"""Works out where the episodes of a flat file end, and how. Such a file has one row for each step of all episodes.

A fault is a ValueError whose text is the rest of a sentence about the file.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.formats.foreign import rows
from rollpack.formats.foreign.episodes import Notes, ReadContext

# Datasets give these names, in any case, to the columns that say where and how their episodes end.
TERMINALS = ("is_terminal", "terminals", "terminal", "terminations", "termination", "terminated", "terminateds")
TIMEOUTS = (
    *("timeouts", "timeout", "time_outs", "time_out", "timelimit.truncated"),
    *("truncations", "truncation", "truncated", "truncateds", "is_truncated"),
)
DONES = ("dones", "done")
ENDS = ("episode_terminals", "episode_ends", "episode_end", "is_last", "dones_float")
STARTS = ("episode_starts", "episode_start", "is_first")
STEP_NUMBERS = ("timestep", "timesteps", "frame_index")
EPISODE_NUMBERS = ("episode", "episode_id", "episode_ids", "episode_index", "traj_id", "trajectory_id")

# These often hold only zeros and ones, and are known not to end an episode.
_PLAIN_INFOS = ("success", "is_success", "cost", "costs")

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


class EndFlags(NamedTuple):
    """A flat file's flags. Each has a boolean for each row, or is None if the file does not say."""

    terminals: np.ndarray | None
    timeouts: np.ndarray | None
    dones: np.ndarray | None  # Some libraries set this at a time limit too, and others do not.
    ends: np.ndarray | None  # This is set on the last row of every episode, however it ended.


def take_flags(arrays: dict[str, Any], infos: dict[str, Any]) -> EndFlags:
    """Takes the flags out of the file's top-level `arrays`, and leaves those that can become infos."""
    terminals, timeouts, dones, ends, starts = (
        _take(arrays, names) for names in (TERMINALS, TIMEOUTS, DONES, ENDS, STARTS)
    )
    if timeouts is None:  # Gym reported a time limit in its infos.
        timeouts = _take(dict(infos), TIMEOUTS)
    marks = [] if ends is None else [ends]
    if starts is not None:
        marks.append(np.append(starts[1:], False))
    for keys, values in trees.leaves_by_keys(arrays).items():
        name = "/".join(keys)
        if name.lower() in EPISODE_NUMBERS and values.size == len(values):
            numbers = values[:].ravel()
            marks.append(np.append(numbers[1:] != numbers[:-1], False))
        elif name.lower() in STEP_NUMBERS and values.size == len(values):
            numbers = values[:].ravel()
            starts_over = np.append(numbers[1:] <= numbers[:-1], False)
            marks += [starts_over] if starts_over.any() else []
        elif name.lower() not in _PLAIN_INFOS and _looks_like_flags(values):
            raise ValueError(
                f"has the flags {name}, which rollpack does not know. If they are true where an episode ends, rename "
                "them to terminals, to timeouts, or to episode_terminals for both. If they have nothing to do with "
                "that, move them into the group infos. h5py does either, with file.move(old_name, new_name)"
            )
    if terminals is None and dones is None and not marks:
        raise ValueError("lacks terminals")
    return EndFlags(terminals, timeouts, dones, np.any(marks, axis=0) if marks else None)


def _take(arrays: dict[str, Any], names: tuple[str, ...]) -> np.ndarray | None:
    found = {name: _read(arrays.pop(name), name) for name in list(arrays) if name.lower() in names}
    first = next(iter(found.values()), None)
    if any((flags != first).any() for flags in found.values()):
        raise ValueError(f"has {' and '.join(found)}, which should mean the same but differ. Delete the wrong one")
    return first


def _read(values: Any, name: str) -> np.ndarray:
    flags = rows.read(rows.as_rows(values, name), 0, len(values), name)
    if flags.size != len(flags) or not np.isin(flags, (0, 1)).all():
        raise ValueError(f"has {name} that are not one flag of true or false for each step")
    return flags.ravel().astype(bool)


def _looks_like_flags(values: Any) -> bool:
    if values.size != len(values) or values.dtype.kind not in "biuf":
        return False
    return values.dtype.kind == "b" or np.array_equal(np.unique(values[:]), (0, 1))


class EpisodeEnds(NamedTuple):
    """Where and how each episode of a flat file ends."""

    stops: np.ndarray  # It ends before this row.
    terminated: np.ndarray
    truncated: np.ndarray
    has_final_observation: np.ndarray


def find_ends(flags: EndFlags, arrays: dict[str, Any], is_own_export: bool, context: ReadContext) -> EpisodeEnds:
    total = len(arrays["rewards"])
    is_flagged = _flagged_ends(flags, Notes() if is_own_export else context.notes)
    stops = np.union1d(np.flatnonzero(is_flagged) + 1, [total])
    has_next = "next_observations" in arrays
    jumps = _jumps(arrays["observations"], arrays["next_observations"]) if has_next else np.zeros(0, np.int64)
    unflagged_jumps = np.setdiff1d(jumps, stops)
    for _ in unflagged_jumps:
        context.notes.add(_AT_JUMPS)
    stops = np.union1d(stops, jumps)
    # Without a jump, only the file's last row can show whether next_observations was recorded or made up.
    is_made_up = has_next and not len(jumps) and (len(stops) > 1 or _ends_with_a_filler(arrays))

    if not _marks_time_limits(flags) and not len(jumps):
        if context.time_limit:
            stops = _cut_at_limit(stops, context.time_limit, context.notes)
        elif is_made_up or not has_next:
            _require_terminals_to_suffice(stops, is_flagged)
            context.notes.add(_NO_LIMIT)
    terminated = _terminated(flags, stops, context.time_limit)
    truncated = ~terminated if flags.timeouts is None else ~terminated | flags.timeouts[stops - 1]
    if is_own_export or not has_next:
        return EpisodeEnds(stops, terminated, truncated, np.full(len(stops), has_next))

    is_borrowed = ~np.isin(stops, jumps) & (stops < total)
    for _ in stops[is_borrowed]:
        context.notes.add(_SHIFTED)
    # Whoever moved the rows up had to make up the last one of the file, and of each file that was joined into it.
    is_shifted_file = is_made_up or 2 * is_borrowed.sum() > len(stops) - 1 - len(unflagged_jumps)
    return EpisodeEnds(
        stops, terminated, truncated, np.isin(stops, unflagged_jumps) if is_shifted_file else ~is_borrowed
    )


def _flagged_ends(flags: EndFlags, notes: Notes) -> np.ndarray:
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


def _marks_time_limits(flags: EndFlags) -> bool:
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


def _terminated(flags: EndFlags, stops: np.ndarray, time_limit: int | None) -> np.ndarray:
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
    """Whether each row of one array differs from that of the other."""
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
