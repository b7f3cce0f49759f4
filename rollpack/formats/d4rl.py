"""D4RL's flat HDF5 files, in which episodes follow one another and only flags tell them apart."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rollpack.common import trees
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.variation import VARIATION
from rollpack.dataset.storage import hdf5
from rollpack.dataset.storage.episode_table import is_open_ended
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.formats.base import DatasetFormat
from rollpack.formats.blocks import read_blocks, write_blocks
from rollpack.formats.foreign import flat_files, hdf5_files, rows
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, ReadContext, naming_faults
from rollpack.formats.foreign.rows import LazyRows
from rollpack.formats.own_exports import (
    OWN_KEY,
    STATE_COLUMNS,
    description_for,
    facts_of_episode,
    origin_of_own_export,
    restore_facts,
    take_variation,
    with_keys_as_given,
)

_REQUIRED = ("observations", "actions", "rewards")
_OPTIONAL = ("next_observations", "infos")

# The first holds the JSON of each episode's facts. The second has the last rows that have no other place.
EPISODE_FACTS, FINAL_STATES = "rollpack_episodes", "rollpack_final"
_FACTS_PER_BLOCK = 2**10
# Other columns keep their names.
_D4RL_NAMES = {
    "terminations": "terminals",
    "log_probs": "infos/action_log_probs",
}


class D4rlFormat(DatasetFormat):
    """One HDF5 file, with a row for every step."""

    file_pattern = r"[^/]+\.(hdf5|h5)"
    is_single_file = True
    task_suffix = ".hdf5"
    needs_rewards = True

    @staticmethod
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
        origin = origin_of_own_export(
            texts.get(OWN_KEY), Origin(f"Imported from the D4RL file {path.name}.{algorithm}")
        )
        is_own_export = "rollpack_digest" in texts
        return ForeignDataset(
            str(path), lambda context: _episodes(path, is_own_export, context), origin, texts.get("env")
        )

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        reader = ColumnReader.of(dataset)
        episode_count, total_steps = len(reader.table), int(reader.lengths.sum())
        # Many D4RL files have no next_observations, and their readers know not to look past an episode's last step.
        has_next = not is_open_ended(reader.table).any()

        with hdf5.writing_on_disk(path) as growing:
            file = growing.root

            def blocks(column_path: str, first_step: int = 0) -> Iterator[np.ndarray]:
                all_rows = np.arange(episode_count)
                return growing.watching(read_blocks(reader, column_path, all_rows, reader.lengths, first_step))

            for column_path, column in dataset.layout.columns.items():
                if column_path == "truncations":
                    # In D4RL a step is a terminal or a timeout, but never both.
                    flags = zip(blocks("truncations"), blocks("terminations"), strict=True)
                    timeouts = (truncated & ~terminated for truncated, terminated in flags)
                    write_blocks(file, "timeouts", column, total_steps, timeouts)
                    continue
                write_blocks(file, _name_in_d4rl(column_path), column, total_steps, blocks(column_path))
                if column_path.startswith("observations") and has_next:
                    write_blocks(file, f"next_{column_path}", column, total_steps, blocks(column_path, first_step=1))
                elif column.extra_row:
                    finals = (
                        reader.gather(column_path, np.array([row]), reader.lengths[row : row + 1])
                        for row in range(episode_count)
                    )
                    name_in_file = f"metadata/{FINAL_STATES}/{column_path}"
                    write_blocks(file, name_in_file, column, episode_count, growing.watching(finals))
            facts = file.create_dataset(f"metadata/{EPISODE_FACTS}", (episode_count,), h5py.string_dtype())
            for start in growing.watching(range(0, episode_count, _FACTS_PER_BLOCK)):
                rows = range(episode_count)[start : start + _FACTS_PER_BLOCK]
                facts[start : rows.stop] = [facts_of_episode(reader, row) for row in rows]
            if dataset.provenance.env_id is not None:
                file["metadata/env"] = dataset.provenance.env_id
            file[f"metadata/{OWN_KEY}"] = description_for(dataset.provenance)
            file["metadata/rollpack_digest"] = dataset.digest


def _name_in_d4rl(path: str) -> str:
    return f"infos/{path}" if path.partition("/")[0] in STATE_COLUMNS else _D4RL_NAMES.get(path, path)


def _episodes(path: Path, is_own_export: bool, context: ReadContext) -> Iterator[ForeignEpisode]:
    with hdf5_files.opened(path) as file:
        with naming_faults(path, "the file"):
            arrays, others, constants = _contents(file)
            if not len(arrays["rewards"]):
                return
            # A draw may be true or false, and must not be taken for a flag that ends episodes.
            draws = {VARIATION: others.pop(VARIATION)} if is_own_export and VARIATION in others else {}
            said = flat_files.take_flags(others, {} if is_own_export else arrays["infos"])
            others |= draws
            for name in others.keys() & arrays["infos"].keys():
                raise ValueError(f"has both {name} and infos/{name}. Rename one of them")
            arrays["infos"] |= others
            if is_own_export:
                arrays = with_keys_as_given(arrays)
            found = flat_files.find_ends(said, arrays, is_own_export, context)
            extras = _own_extras(file, len(found.stops)) if is_own_export else {}
        arrays, extras = trees.map_leaves(_buffered, (arrays, extras))
        for number, (start, stop) in enumerate(itertools.pairwise([0, *found.stops.tolist()])):
            name = f"episode {number} (rows {start:,} to {stop - 1:,})"
            with naming_faults(path, name):
                episode = _episode(name, arrays, start, stop, found.has_final_observation[number])
                is_last = np.arange(start, stop) == stop - 1
                episode.terminations = is_last & found.terminated[number]
                episode.truncations = is_last & found.truncated[number]
                episode.metadata = constants
                _add_own_extras(episode, extras, slice(number, number + 1))
            yield episode


def _contents(file: h5py.File) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The arrays that every flat file names alike, its other arrays, and its single values."""
    arrays = {name: hdf5_files.tree(file, name) for name in (*_REQUIRED, *filter(file.__contains__, _OPTIONAL))}
    others = {name: hdf5_files.tree(file, name) for name in file if name not in (*arrays, "metadata")}
    single = [name for name, values in others.items() if getattr(values, "shape", None) == ()]
    constants = {name: others.pop(name)[()] for name in single}
    total = len(rows.as_rows(arrays["rewards"], "rewards"))
    for keys, values in trees.leaves_by_keys(arrays | others).items():
        if values.shape[:1] != (total,):
            fault = f"has {'/'.join(keys)} of shape {values.shape}, where there are {total:,} rewards"
            if keys[0] in others:
                fault += (
                    ". If it says where episodes end, replace it with a flag for each step, called episode_terminals."
                    " If not, move it into the group metadata"
                )
            raise ValueError(fault)
    if "next_observations" in arrays and _shapes(arrays["next_observations"]) != _shapes(arrays["observations"]):
        raise ValueError("has next_observations of another shape than observations")
    if not isinstance(arrays.setdefault("infos", {}), dict):  # D4RL's Kitchen has one array in place of a group.
        arrays["infos"] = {"infos": arrays["infos"]}
    return arrays, others, constants


def _shapes(tree: Any) -> Any:
    return trees.map_leaves(lambda values: values.shape, tree)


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
    log_probs = own["infos"].pop("action_log_probs", None)
    return ForeignEpisode(name, observations, own["actions"], own["rewards"], log_probs=log_probs, infos=own["infos"])


def _own_extras(file: h5py.File, episode_count: int) -> dict[str, Any]:
    """What rollpack's export adds, with a row for each episode. It is not used if someone has since cut the file."""
    metadata = hdf5_files.tree(file, "metadata")
    extras = with_keys_as_given({name: metadata[name] for name in (EPISODE_FACTS, FINAL_STATES) if name in metadata})
    return extras if all(len(values) == episode_count for values in trees.leaves(extras)) else {}


def _add_own_extras(episode: ForeignEpisode, extras: dict[str, Any], own_row: slice) -> None:
    if EPISODE_FACTS in extras:
        restore_facts(episode, extras[EPISODE_FACTS][own_row][0])
    take_variation(episode, episode.infos)
    finals = trees.map_leaves(lambda values: values[own_row], extras.get(FINAL_STATES, {}))
    if "observations" in finals:
        episode.observations = _followed_by(episode.observations, finals["observations"])
    for name in STATE_COLUMNS:
        if name in finals and name in episode.infos:
            setattr(episode, name, _followed_by(episode.infos.pop(name), finals[name]))


def _followed_by(tree: Any, finals: Any) -> Any:
    return trees.fold(tree, lambda keys, values: rows.followed_by(values, trees.value_at(finals, keys)))
