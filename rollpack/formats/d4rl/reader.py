"""Imports a flat file, in which episodes follow one another and only flags tell them apart."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.origin import Origin
from rollpack.errors import require
from rollpack.formats.d4rl.writer import EPISODE_FACTS, FINAL_STATES
from rollpack.formats.foreign import hdf5_files, rows
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, Reading, naming_faults
from rollpack.formats.foreign.rows import LazyRows
from rollpack.formats.own_exports import OWN_KEY, STATE_COLUMNS, origin_of_own_export, restore_facts, with_keys_as_given

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("next_observations", "timeouts", "infos")
# D4RL's locomotion tasks have this time limit. A longer run without a flag is most likely several episodes.
_USUAL_TIME_LIMIT = 1000
_SHIFTED = (
    "At the end of EPISODES, next_observations is only observations moved up a row, which is the start of the next "
    "episode. It is not used there."
)
_TERMINALS_IN_A_ROW = (
    "EPISODES began with a terminal step, right after another. The source may flag every step at a goal without a "
    "reset, as D4RL's AntMaze does, and each such step is an episode here."
)
_AT_JUMPS = (
    "EPISODES had no flag at the end, which shows only as a jump in the observations and counts as a truncation."
)
_AT_LIMIT = "The source has no timeouts, so EPISODES got a truncation at the time limit."
_NO_LIMIT = "The source has no timeouts, and no time limit was given. So only terminals end an episode."


def find(path: Path) -> ForeignDataset | None:
    if not path.is_file() or not h5py.is_hdf5(path):
        return None
    with hdf5_files.opened(path) as file, naming_faults(path, "the file"):
        if "observations" not in file or "episodes" in file:  # The second is one of rollpack's own shards.
            return None
        metadata = hdf5_files.tree(file, "metadata") if "metadata" in file else {}
        texts = {
            key: values.asstr()[()]
            for key, values in metadata.items()
            if isinstance(values, h5py.Dataset) and h5py.check_string_dtype(values.dtype) and values.shape == ()
        }
    algorithm = f" Its algorithm is {texts['algorithm']}." if "algorithm" in texts else ""
    origin = origin_of_own_export(texts.get(OWN_KEY), Origin(f"Imported from the D4RL file {path.name}.{algorithm}"))
    is_own_export = "rollpack_digest" in texts
    return ForeignDataset(str(path), lambda reading: _episodes(path, is_own_export, reading), origin, texts.get("env"))


class _Ends(NamedTuple):
    stops: np.ndarray  # Each episode ends before this row.
    has_final_observation: np.ndarray  # It has a flag for each episode.


def _episodes(path: Path, is_own_export: bool, reading: Reading) -> Iterator[ForeignEpisode]:
    with hdf5_files.opened(path) as file:
        with naming_faults(path, "the file"):
            arrays = _arrays_in(file, reading)
            if not len(arrays["rewards"]):
                return
            if is_own_export:
                arrays = with_keys_as_given(arrays)
            ends = _ends(arrays, is_own_export, reading, path)
            extras = _own_extras(file, len(ends.stops)) if is_own_export else {}
        arrays, extras = trees.map_leaves(_buffered, (arrays, extras))
        for number, (start, stop) in enumerate(itertools.pairwise([0, *ends.stops.tolist()])):
            name = f"episode {number} (rows {start:,} to {stop - 1:,})"
            with naming_faults(path, name):
                episode = _episode(name, arrays, start, stop, ends.has_final_observation[number])
                _add_own_extras(episode, extras, slice(number, number + 1))
            yield episode


def _arrays_in(file: h5py.File, reading: Reading) -> dict[str, Any]:
    arrays = {name: hdf5_files.tree(file, name) for name in (*_REQUIRED, *filter(file.__contains__, _OPTIONAL))}
    total = len(rows.as_rows(arrays["rewards"], "rewards"))
    for name in file.keys() - {*_REQUIRED, *_OPTIONAL, "metadata"}:
        values = hdf5_files.tree(file, name)
        if all(leaf.shape[:1] == (total,) for leaf in trees.leaves(values)):
            arrays.setdefault("infos", {}).setdefault(name, values)
        else:
            reading.notes.add(f"{name} is left out, since it does not have a row for each step.")
    for keys, values in trees.leaves_by_keys(arrays).items():
        if values.shape[:1] != (total,):
            raise ValueError(f"has {'/'.join(keys)} of shape {values.shape}, where there are {total:,} rewards")
    if "next_observations" in arrays and _shapes(arrays["next_observations"]) != _shapes(arrays["observations"]):
        raise ValueError("has next_observations of another shape than observations")
    return arrays


def _shapes(tree: Any) -> Any:
    return trees.map_leaves(lambda values: values.shape, tree)


def _ends(arrays: dict[str, Any], is_own_export: bool, reading: Reading, path: Path) -> _Ends:
    total = len(arrays["rewards"])
    flagged = {name: _rows_where_set(arrays[name], name) + 1 for name in ("terminals", "timeouts") if name in arrays}
    stops = np.unique(np.concatenate([*flagged.values(), [total]]))
    if not is_own_export:
        for _ in np.flatnonzero(np.diff(flagged["terminals"]) == 1):
            reading.notes.add(_TERMINALS_IN_A_ROW)
    has_next = "next_observations" in arrays
    jumps = _jumps(arrays["observations"], arrays["next_observations"]) if has_next else np.zeros(0, np.int64)
    unflagged_jumps = np.setdiff1d(jumps, stops)
    for _ in unflagged_jumps:
        reading.notes.add(_AT_JUMPS)
    stops = np.union1d(stops, jumps)

    if "timeouts" not in arrays and not len(jumps):
        longest = np.diff(stops, prepend=0).max()
        require(
            reading.time_limit or longest <= _USUAL_TIME_LIMIT,
            f"{path} has no timeouts, and has {longest:,} steps in a row without a terminal, which may be several "
            "episodes. Give the time limit, with --env or --max-episode-steps",
        )
        stops = _cut_at_limit(stops, reading)
    if is_own_export or not has_next:
        return _Ends(stops, np.full(len(stops), has_next))

    is_borrowed = ~np.isin(stops, jumps) & (stops < total)
    for _ in stops[is_borrowed]:
        reading.notes.add(_SHIFTED)
    # Whoever moved the rows up had to make up the last one of the file, and of each file that was joined into it.
    is_shifted_file = 2 * is_borrowed.sum() > len(stops) - 1 - len(unflagged_jumps)
    return _Ends(stops, np.isin(stops, unflagged_jumps) if is_shifted_file else ~is_borrowed)


def _rows_where_set(flags: h5py.Dataset, name: str) -> np.ndarray:
    found, start = [], 0
    for block in rows.blocks(rows.as_rows(flags, name), 0, len(flags), name):
        if block.size != len(block) or not np.isin(block, (0, 1)).all():
            raise ValueError(f"has {name} that are not one flag of true or false for each step")
        found.append(start + np.flatnonzero(block))
        start += len(block)
    return np.concatenate(found)


def _jumps(observations: Any, next_observations: Any) -> np.ndarray:
    """The rows whose observation is not the next observation of the row before."""
    found = [np.zeros(0, np.int64)]
    followers = spaces.flatten(observations, "observations", next_observations)
    for path, values in spaces.flatten(observations, "observations", observations).items():
        step = rows.rows_per_block(values)
        for start in range(1, len(values), step):
            now = rows.read(values, start, start + step, path)
            expected = rows.read(followers[path], start - 1, start - 1 + len(now), f"next_{path}")
            if now.dtype.kind == expected.dtype.kind == "f":  # One of the two may have been rounded to fewer bits.
                narrower = min(now.dtype, expected.dtype, key=lambda dtype: dtype.itemsize)
                now, expected = now.astype(narrower, copy=False), expected.astype(narrower, copy=False)
            both_nan = (now != now) & (expected != expected)
            found.append(start + np.flatnonzero(((now != expected) & ~both_nan).reshape(len(now), -1).any(axis=1)))
    return np.unique(np.concatenate(found))


def _cut_at_limit(stops: np.ndarray, reading: Reading) -> np.ndarray:
    limit = reading.time_limit
    if not limit:
        reading.notes.add(_NO_LIMIT)
        return stops
    cuts = [
        cut for start, stop in itertools.pairwise([0, *stops.tolist()]) for cut in range(start + limit, stop, limit)
    ]
    for _ in cuts:
        reading.notes.add(_AT_LIMIT)
    return np.union1d(stops, np.array(cuts, np.int64))


def _buffered(values: h5py.Dataset) -> LazyRows:
    """Short episodes are cut from a larger block, since each read from HDF5 is slow."""
    block, block_start = values[:0], 0

    def read(start: int, stop: int) -> np.ndarray:
        nonlocal block, block_start
        if start < block_start or stop > block_start + len(block):
            block, block_start = values[start : max(stop, start + rows.rows_per_block(values))], start
        return block[start - block_start : stop - block_start]

    return LazyRows(values.shape, values.dtype, read)


def _episode(name: str, arrays: dict[str, Any], start: int, stop: int, has_final: bool) -> ForeignEpisode:
    own = trees.map_leaves(lambda values: rows.sliced(values, start, stop), arrays)

    def with_final(keys: trees.Keys, values: LazyRows) -> LazyRows:
        followers = trees.value_at(own["next_observations"], keys)
        return rows.followed_by(values, rows.read(followers, len(values) - 1, len(values), "next_observations"))

    observations = trees.fold(own["observations"], with_final) if has_final else own["observations"]
    truncations = np.zeros(stop - start, bool)
    truncations[-1] = not own["terminals"][-1:].any() or ("timeouts" in own and own["timeouts"][-1:].any())
    infos = own.get("infos", {})
    log_probs = infos.pop("action_log_probs", None)
    return ForeignEpisode(
        name, observations, own["actions"], own["rewards"], own["terminals"], truncations, log_probs, infos=infos
    )


def _own_extras(file: h5py.File, episode_count: int) -> dict[str, Any]:
    """What rollpack's export adds, with a row for each episode. It is not used if someone has since cut the file."""
    metadata = hdf5_files.tree(file, "metadata")
    extras = {name: metadata[name] for name in (EPISODE_FACTS, FINAL_STATES) if name in metadata}
    return extras if all(len(values) == episode_count for values in trees.leaves(extras)) else {}


def _add_own_extras(episode: ForeignEpisode, extras: dict[str, Any], own_row: slice) -> None:
    if EPISODE_FACTS in extras:
        restore_facts(episode, extras[EPISODE_FACTS][own_row][0])
    for name in STATE_COLUMNS:
        if name in extras.get(FINAL_STATES, {}) and name in episode.infos:
            setattr(episode, name, rows.followed_by(episode.infos.pop(name), extras[FINAL_STATES][name][own_row]))
