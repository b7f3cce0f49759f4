"""OGBench's .npz files, in which episodes follow one another and there are no rewards.

An episode of T steps has T+1 rows in every array. The last has `terminals` set, and only gives the final observation.
"""

import itertools
import json
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import with_shared_environment
from rollpack.dataset.schema.spaces import Spec, column_keys, describe
from rollpack.dataset.storage import episode_metadata
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.inspection import mujoco_model
from rollpack.errors import require
from rollpack.formats.base import DatasetFormat
from rollpack.formats.blocks import locate_blocks, read_blocks
from rollpack.formats.foreign import flat_files, npz_files, rows
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, ReadContext, naming_faults
from rollpack.formats.foreign.npz_files import ZippedRows, write_array
from rollpack.formats.own_exports import (
    HAS_FINAL,
    OWN_KEY,
    STATE_COLUMNS,
    description_for,
    facts_of_episode,
    origin_of_own_export,
    restore_facts,
    take_variation,
)
from rollpack.replay.environment import RecordedEnvironment

_REQUIRED = ("observations", "actions", "terminals")
# These describe the simulator at each observation. OGBench's environments give them as infos.
_STATES = ("qpos", "qvel", "button_states")
# A file with one of these has a row for each step, or has been through OGBench's loader. Its terminals mean otherwise.
_OF_OTHER_LAYOUTS = ("rewards", "next_observations", "valids", *flat_files.TIMEOUTS)
_WRITE_IT = "Load it with NumPy, and give its episodes to rollpack.write"

# An export keeps all that OGBench has no place for under this prefix, where its loader does not look.
_OWN = f"{OWN_KEY}/"
_DESCRIPTION, _EPISODE_FACTS = f"{_OWN}description.json", f"{_OWN}episodes.jsonl"

_LAST_ROWS = (
    "OGBench does not say how an episode ended, so all count as truncated. The last row of each gives its final "
    "observation. The action in that row has no outcome in the file, and is left out."
)


class OgbenchFormat(DatasetFormat):
    """One .npz file. OGBench pairs NAME.npz with NAME-val.npz, which is a suite of the tasks NAME and NAME-val."""

    file_pattern = r"[^/]+\.npz"
    is_single_file = True
    task_suffix = ".npz"

    @staticmethod
    def find(path: Path) -> ForeignDataset | None:
        if not path.is_file():
            return None
        if not zipfile.is_zipfile(path):
            with path.open("rb") as file:
                is_cut_short = path.suffix == ".npz" and file.read(2) == b"PK"
            require(not is_cut_short, f"{path} is cut short or damaged. Copy or download it again")
            return None
        with zipfile.ZipFile(path) as archive:
            if f"observations{npz_files.SUFFIX}" not in archive.namelist():
                return None
            description = archive.read(_DESCRIPTION) if _DESCRIPTION in archive.namelist() else None
        origin = origin_of_own_export(description, Origin(f"Imported from the OGBench file {path.name}."))
        return ForeignDataset(
            str(path), lambda context: _episodes(path, bool(description), context), origin, origin.environment.get("id")
        )

    def check(self, dataset: StoredDataset, name: str) -> None:
        for root, space in (
            ("observations", dataset.layout.observation_space),
            ("actions", dataset.layout.action_space),
        ):
            require(
                isinstance(space, Spec) and space.kind != "Text",
                f"OGBench holds {root} as one array of numbers, and this dataset has {describe(space)}. Export it with "
                "--to minari or --to d4rl, or flatten them with a wrapper in env.wrappers",
            )

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        reader = ColumnReader.of(dataset)
        state_infos = [key for key in _STATES if _is_known_from_the_reset(reader, key)]
        sim_state_parts = {} if {"qpos", "qvel"} <= set(state_infos) else self._parts_of_sim_state(dataset)
        every_episode, total = np.arange(len(reader.table)), int(_row_counts(reader).sum())

        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for column_path, column in reader.layout.columns.items():
                if column_path in ("terminations", "truncations"):
                    continue
                array_name = column_path if column_path in _REQUIRED else _OWN + column_path
                shape = (total, *column.stacked_shape)
                write_array(archive, array_name, shape, column.dtype, _padded_blocks(reader, column_path))
            write_array(archive, "terminals", (total,), np.dtype(bool), _terminal_blocks(reader))
            for key, part in sim_state_parts.items():
                states = read_blocks(reader, "sim_state", every_episode, _row_counts(reader))
                shape = (total, part.stop - part.start)
                write_array(archive, key, shape, np.dtype(np.float64), (block[:, part] for block in states))
            for key in state_infos:
                if key not in sim_state_parts:
                    column = reader.layout.columns[f"infos/{key}"]
                    write_array(archive, key, (total, *column.shape), column.dtype, _state_blocks(reader, key))
            with archive.open(_EPISODE_FACTS, "w", force_zip64=True) as stream:
                for row in range(len(reader.table)):
                    facts = facts_of_episode(reader, row, terminated=bool(reader.table["terminated"][row]))
                    stream.write(f"{facts}\n".encode())
            with archive.open(_DESCRIPTION, "w") as stream:
                stream.write(description_for(dataset.provenance).encode())

    def write_suite(self, datasets: dict[str, StoredDataset], path: Path, name: str) -> None:
        require(
            not name.endswith(".npz"),
            f"A suite becomes a folder with an .npz file for each task, so -o must name a folder, and not {name}. To "
            "get one file, export the folder of one task",
        )
        super().write_suite(datasets, path, name)

    def _parts_of_sim_state(self, dataset: StoredDataset) -> dict[str, slice]:
        """Where qpos and qvel lie in a MuJoCo task's `sim_state`. Only its environment knows that."""
        column = dataset.layout.columns.get("sim_state")
        root = with_shared_environment(dataset.provenance.roots)
        if column is None or column.dtype != np.float64 or root is None or root.recipe is None:
            return {}
        with closing(RecordedEnvironment.of(root, self.imports, self.trust).make_env()) as env:
            env.reset(seed=0)  # Some tasks build their model only now.
            positions = mujoco_model(env).nq
        return {"qpos": slice(0, positions), "qvel": slice(positions, column.shape[0])}


def _row_counts(reader: ColumnReader) -> np.ndarray:
    """The rows of each episode. One that lacks its final observation ends with the last that it has."""
    return reader.lengths + ~reader.table["lacks_final_observation"]


def _padded_blocks(reader: ColumnReader, path: str) -> Iterator[np.ndarray]:
    """A column's rows, with zeros where it has nothing for the final observation."""
    column = reader.layout.columns[path]
    for episodes, steps in locate_blocks(column, _row_counts(reader)):
        last_rows = column.row_count(reader.lengths[episodes]) - 1
        block = reader.gather(path, episodes, np.minimum(steps, last_rows))
        block[steps > last_rows] = np.zeros((), block.dtype)
        yield block


def _terminal_blocks(reader: ColumnReader) -> Iterator[np.ndarray]:
    counts = _row_counts(reader)
    for episodes, steps in locate_blocks(reader.layout.columns["terminations"], counts):
        yield steps == counts[episodes] - 1


def _state_blocks(reader: ColumnReader, key: str) -> Iterator[np.ndarray]:
    """An info at each observation: first that of the reset, and then that of each step."""
    path = f"infos/{key}"
    for episodes, steps in locate_blocks(reader.layout.columns[path], _row_counts(reader)):
        block = reader.gather(path, episodes, np.maximum(steps - 1, 0))
        for first in np.flatnonzero(steps == 0):
            block[first] = _info_at_reset(reader, key, episodes[first])
        yield block


def _is_known_from_the_reset(reader: ColumnReader, key: str) -> bool:
    if f"infos/{key}" not in reader.layout.columns:
        return False
    return all(_info_at_reset(reader, key, row) is not None for row in range(len(reader.table)))


def _info_at_reset(reader: ColumnReader, key: str, row: int) -> Any:
    """An info's value at an episode's first observation, or None."""
    return episode_metadata.decode(reader.metadata(row)).get(episode_metadata.RESET_INFO, {}).get(key)


def _episodes(path: Path, is_own_export: bool, context: ReadContext) -> Iterator[ForeignEpisode]:
    with zipfile.ZipFile(path) as archive:
        with naming_faults(path, "the file"):
            arrays = _arrays(archive, is_own_export, context)
            stops = _stops(arrays.pop("terminals"))
            facts = archive.open(_EPISODE_FACTS) if is_own_export else None
        for number, (start, stop) in enumerate(itertools.pairwise([0, *stops])):
            name = f"episode {number} (rows {start:,} to {stop - 1:,})"
            with naming_faults(path, name):
                own = {key: rows.sliced(values, start, stop) for key, values in arrays.items()}
                episode = _exported_episode(name, own, facts.readline()) if facts else _episode(name, own, context)
            yield episode
        with naming_faults(path, "the file"):
            for values in arrays.values():
                values.check_checksum()


def _arrays(archive: zipfile.ZipFile, is_own_export: bool, context: ReadContext) -> dict[str, ZippedRows]:
    """The arrays to import, by name. All have as many rows as the observations."""
    names = [name.removesuffix(npz_files.SUFFIX) for name in archive.namelist() if name.endswith(npz_files.SUFFIX)]
    for name in _REQUIRED:
        if name not in names:
            raise ValueError(f"lacks {name}. The only .npz files that rollpack reads are OGBench's. {_WRITE_IT}")
    for name in _OF_OTHER_LAYOUTS:
        if name in names:
            raise ValueError(f"has {name}, which OGBench's files do not, so its rows mean something else. {_WRITE_IT}")
    # An export has its states twice, and the columns under its prefix are the ones that it was made from.
    others = [name for name in names if name not in _REQUIRED and name.startswith(_OWN) == is_own_export]
    arrays = {name: ZippedRows(archive, name) for name in (*_REQUIRED, *others)}
    total = len(rows.as_rows(arrays["observations"], "observations"))
    for name, values in list(arrays.items()):
        if values.shape[:1] == (total,):
            continue
        if is_own_export or name in (*_REQUIRED, *_STATES):
            raise ValueError(f"has {name} of shape {values.shape}, where there are {total:,} observations")
        context.notes.add(f"The array {name} is left out, since it does not have a row for each observation.")
        del arrays[name]
    return arrays


def _stops(terminals: ZippedRows) -> list[int]:
    """The row before which each episode ends."""
    stops: list[int] = []
    start = 0
    for flags in rows.blocks(terminals, 0, len(terminals), "terminals"):
        if flags.size != len(flags) or not np.isin(flags, (0, 1)).all():
            raise ValueError("has terminals that are not one flag of true or false for each row")
        stops += (start + np.flatnonzero(flags) + 1).tolist()
        start += len(flags)
    if start and stops[-1:] != [start]:
        raise ValueError("ends within an episode: its last row does not have terminals set")
    return stops


def _episode(name: str, arrays: dict[str, Any], context: ReadContext) -> ForeignEpisode:
    """An episode of OGBench's own. Its other arrays become infos that begin at the reset."""
    observations, actions = arrays.pop("observations"), arrays.pop("actions")
    length = len(observations) - 1
    context.notes.add(_LAST_ROWS)
    truncations = np.arange(length) == length - 1
    return ForeignEpisode(name, observations, rows.sliced(actions, 0, length), truncations=truncations, infos=arrays)


def _exported_episode(name: str, arrays: dict[str, Any], facts_text: bytes) -> ForeignEpisode:
    """An episode that rollpack has exported, with all of its columns."""
    facts = json.loads(facts_text)
    length = len(arrays["observations"]) - facts.get(HAS_FINAL, True)
    by_keys = {}
    for array_name, values in arrays.items():
        keys = column_keys(array_name.removeprefix(_OWN))
        by_keys[keys] = values if keys[0] in ("observations", *STATE_COLUMNS) else rows.sliced(values, 0, length)
    columns = trees.nested(by_keys)
    known = {key: columns.pop(key, None) for key in ("observations", "actions", "rewards", "log_probs", *STATE_COLUMNS)}
    episode = ForeignEpisode(name, **known, infos=columns.pop("infos", {}) | columns)
    episode.terminations = (np.arange(length) == length - 1) & facts["terminated"]
    episode.truncations = np.zeros(length, bool)
    restore_facts(episode, facts_text)
    take_variation(episode, episode.infos)
    return episode
