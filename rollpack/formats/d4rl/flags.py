"""Finds a flat file's flags under their usual names. A fault is a ValueError with the rest of a sentence about it."""

from typing import Any, NamedTuple

import numpy as np

from rollpack.common import trees
from rollpack.formats.foreign import rows
from rollpack.formats.foreign.flag_names import DONES, ENDS, EPISODE_NUMBERS, STARTS, STEP_NUMBERS, TERMINALS, TIMEOUTS

# These often hold only zeros and ones, and are known not to end an episode.
_PLAIN_INFOS = ("success", "is_success", "cost", "costs")


class Flags(NamedTuple):
    """Each has a boolean for each row of the file. It is None if the file does not say."""

    terminals: np.ndarray | None
    timeouts: np.ndarray | None
    dones: np.ndarray | None  # Some libraries set this at a time limit too, and others do not.
    ends: np.ndarray | None  # This is set on the last row of every episode, however it ended.


def take_flags(arrays: dict[str, Any], infos: dict[str, Any]) -> Flags:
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
    return Flags(terminals, timeouts, dones, np.any(marks, axis=0) if marks else None)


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
