"""Exports to robomimic's layout. An episode that was a demo gets back its names, attributes and masks."""

import itertools
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import gymnasium
import h5py
import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.statistics import column_statistics
from rollpack.dataset.schema.layout import Column, Layout, is_pixels
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.schema.spaces import Spec, describe
from rollpack.dataset.storage import episode_metadata, hdf5
from rollpack.dataset.storage.codec import Codec
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import blaming_input, require
from rollpack.formats.blocks import read_blocks, write_blocks
from rollpack.formats.env_spec import env_spec_of
from rollpack.formats.own_exports import OWN_KEY, description_for, facts_of_episode
from rollpack.formats.robomimic.demos import (
    DEMO,
    FINAL_ROWS,
    GYM_OBSERVATION,
    GYM_TYPE,
    MASKS,
    Demo,
    instruction_in,
    json_in,
)

log = logging.getLogger(__name__)

_TRAIN, _VALID = "train", "valid"
_EPISODES_PER_VALID = 10


class _Contents:
    """What the file will have, as far as that depends on all of the episodes."""

    def __init__(self, dataset: StoredDataset, reader: ColumnReader) -> None:
        self.has_next_obs = True
        self.file_attributes: dict[str, Any] = {}  # These are the ones that all episodes came with.
        self.masks: dict[str, list[int]] = defaultdict(list)  # Each has the rows of its episodes.
        given_arrays: dict[str, str] = {}
        given_names = []
        positions: Counter[str] = Counter()
        for row, entry in enumerate(reader.table):
            metadata, demo = _metadata_and_demo(reader, row)
            given_names.append(demo.name)
            given_arrays = demo.arrays | given_arrays
            self.has_next_obs &= demo.repeats_last_obs or not entry["lacks_final_observation"]
            shared = self.file_attributes if row else demo.file_attributes
            self.file_attributes = {
                key: value for key, value in demo.file_attributes.items() if shared.get(key) == value
            }
            source = reader.source_names[entry["source"]]
            for mask in _masks_of(metadata.get(MASKS), source, positions[source], reader.source_names):
                self.masks[mask].append(row)
            positions[source] += 1
        self.arrays = _array_names(reader.layout, given_arrays)
        # Some tools count the demos up from 0, so a selection must not keep names with gaps between them.
        keeps_names = not dataset.provenance.ancestors and len(set(given_names) - {""}) == len(given_names)
        self.demo_names = given_names if keeps_names else [f"demo_{row}" for row in range(len(given_names))]


def check(dataset: StoredDataset) -> None:
    actions = dataset.layout.action_space
    require(
        isinstance(actions, Spec) and len(actions.shape) == 1,
        f"robomimic learns from actions that are one vector of numbers, and this dataset has {describe(actions)}. "
        "Export it with --to minari or --to d4rl",
    )
    _Contents(dataset, ColumnReader.of(dataset))  # It refuses names that clash, and metadata that it cannot use.


def write(dataset: StoredDataset, path: Path) -> None:
    reader = ColumnReader.of(dataset)
    contents = _Contents(dataset, reader)
    attributes = contents.file_attributes | {"total": int(reader.lengths.sum())}
    if "num_demos" in attributes:  # LIBERO goes by it.
        attributes["num_demos"] = len(reader.table)
    # A recording of robosuite's own has env_info, from which robomimic's converter makes the env_args.
    if "env_args" not in attributes and "env_info" not in attributes:
        attributes["env_args"] = json.dumps(_env_args(dataset.provenance))
    states = reader.layout.columns.get("sim_state")

    with hdf5.writing_on_disk(path) as file:
        file.root.attrs[OWN_KEY] = description_for(
            dataset.provenance,
            arrays=contents.arrays,
            spaces=reader.layout.spaces_json(),
            state_width=states.shape[0] if states and len(states.shape) == 1 else 0,
        )
        _write_attributes(file.root.create_group("data", track_order=True), attributes)
        for row in range(len(reader.table)):
            _write_demo(file, reader, row, contents)
        for mask, members in contents.masks.items():
            file.root[f"mask/{mask}"] = np.array([contents.demo_names[row] for row in members], "S")

    env_args = json_in(attributes, "env_args")
    if env_args and env_args.get("type") is None:
        log.warning(
            "robomimic cannot make %s by itself, so train with experiment.rollout.enabled set to false.",
            dataset.provenance.env_name,
        )
    _warn_of_large_actions(reader)


def _metadata_and_demo(reader: ColumnReader, row: int) -> tuple[dict[str, Any], Demo]:
    metadata = episode_metadata.decode(reader.metadata(row))
    with blaming_input(f"In the metadata of episode {row}, {DEMO} is not what an import puts there"):
        return metadata, Demo(**metadata.pop(DEMO, {}))


def _masks_of(given: Any, source: str, position: int, sources: list[str]) -> set[str]:
    """The masks of the episode at this position in its source. `given` is what its metadata names."""
    of_source = source.replace("/", "_")  # A join names its sources FOLDER/SOURCE.
    if given is not None:
        are_names = isinstance(given, list) and all(name and isinstance(name, str) for name in given)
        require(are_names, f"In an episode's metadata, {MASKS} must be a list of names, not {given!r:.80}")
        return {*given, of_source} if len(sources) > 1 else set(given)
    if _TRAIN in sources or _VALID in sources:
        return {of_source}
    # Beginning with the second gives even two episodes both splits. No episode changes sides as the dataset grows.
    return {of_source, _VALID if position % _EPISODES_PER_VALID == 1 else _TRAIN}


def _array_names(layout: Layout, given: dict[str, str]) -> dict[str, str]:
    """The name of each column's array in a demo, by path. `given` has those that the episodes were imported from."""
    names = {path: given.get(path) or _usual_name(path) for path in layout.columns if path != "truncations"}
    lacked_dones = given and "dones" not in given.values()
    if lacked_dones or names.get("infos/dones") == "dones":
        del names["terminations"]
    paths: dict[str, str] = {}
    for path, name in names.items():
        other = paths.setdefault(name, path)
        # The import of a file without obs has its states twice.
        is_copy = name == "states" and layout.columns[other] == layout.columns[path]
        require(other == path or is_copy, f"{other} and {path} would both be robomimic's {name}. Select one of them")
    return names


def _usual_name(path: str) -> str:
    root, _, rest = path.partition("/")
    key = unquote(rest).replace("/", ".")  # robomimic cannot read an observation from a nested group.
    if root == "observations":
        return f"obs/{key}" if key else GYM_OBSERVATION
    if is_pixels(path):
        return f"obs/{key or 'camera'}_image"
    return {"sim_state": "states", "terminations": "dones"}.get(path, path)


def _env_args(provenance: Provenance) -> dict[str, Any]:
    """The arguments for robomimic's gym environment. The type is null if that would make another environment."""
    spec = json.loads(env_spec_of(provenance) or "{}")
    registered = gymnasium.registry.get(spec.get("id", ""))
    # robomimic imports no module for it, so it must be one that comes with the library.
    if registered and str(registered.entry_point).startswith("gymnasium.envs.") and not spec.get("additional_wrappers"):
        kwargs = (spec.get("kwargs") or {}) | {"max_episode_steps": spec.get("max_episode_steps")}
        usual = registered.kwargs | {"max_episode_steps": registered.max_episode_steps}
        kwargs = {key: value for key, value in kwargs.items() if value != usual.get(key)}
        return {"env_name": registered.id, "type": GYM_TYPE, "env_kwargs": kwargs}
    return {"env_name": provenance.env_name, "type": None, "env_kwargs": {}}


def _warn_of_large_actions(reader: ColumnReader) -> None:
    statistics = column_statistics(reader, "actions", np.arange(len(reader.table)))
    largest = np.abs([statistics.min, statistics.max]).max()
    if largest > 1:
        log.warning(
            "The actions reach %.3g in size, and are exported as they are. robomimic's policies stay within -1 and 1.",
            largest,
        )


def _write_demo(file: hdf5.GrowingFile, reader: ColumnReader, row: int, contents: _Contents) -> None:
    metadata, demo = _metadata_and_demo(reader, row)
    metadata.pop(MASKS, None)
    entry, length = reader.table[row], int(reader.lengths[row])
    # Only a group that tracks order has room for an attribute that is an array of over 64 KiB.
    group = file.root["data"].create_group(contents.demo_names[row], track_order=True)

    def copy(path: str, name: str, first_step: int, count: int) -> None:
        column = reader.layout.columns[path]
        blocks: Iterable[np.ndarray] = read_blocks(reader, path, np.array([row]), np.array([count]), first_step)
        if contents.arrays[path] == "states" and demo.state_width:
            column = replace(column, shape=(demo.state_width,))
            blocks = (block[:, : demo.state_width] for block in blocks)
        if path == "terminations":
            column = replace(column, dtype=np.dtype(np.int64))
        _write_array(group, name, column, count, file.watching(blocks))

    for path, name in contents.arrays.items():
        if name in group:  # The states of a file without obs are two columns.
            continue
        copy(path, name, 0, length)
        if name.startswith("obs/") and reader.layout.columns[path].extra_row and contents.has_next_obs:
            copy(path, f"next_{name}", 1, length)
        elif reader.layout.columns[path].extra_row and not entry["lacks_final_observation"]:
            copy(path, f"{FINAL_ROWS}/{name}", length, 1)
    for name, values in demo.small_arrays.items():
        if name not in group:
            group[name] = _for_hdf5(values)
    for name, attributes in demo.inner_attributes.items():
        if name in group:
            _write_attributes(group[name], attributes)

    facts = facts_of_episode(reader, row, metadata=metadata, terminated=bool(entry["terminated"]))
    attributes = demo.attributes | {"num_samples": length, OWN_KEY: facts}
    instruction = metadata.get(episode_metadata.INSTRUCTION)
    if instruction and instruction != instruction_in(attributes, contents.file_attributes):
        attributes["ep_meta"] = json.dumps(json_in(attributes, "ep_meta") | {"lang": instruction})
    _write_attributes(group, attributes)


def _write_array(group: h5py.Group, name: str, column: Column, count: int, blocks: Iterator[np.ndarray]) -> None:
    if not column.holds_images:
        write_blocks(group, name, column, count, blocks)
        return
    # robomimic reads single steps at random, so each picture is compressed by itself.
    codec = Codec("gzip")
    chunks = enumerate(codec.encode(picture.tobytes()) for picture in itertools.chain.from_iterable(blocks))
    hdf5.write_chunks(group, name, (count, *column.stacked_shape), column.dtype, codec, 1, chunks)


def _write_attributes(group: h5py.Group, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        group.attrs[name] = _for_hdf5(value)


def _for_hdf5(value: Any) -> Any:
    if isinstance(value, str):
        return value
    array = np.array(value)
    return array.astype(h5py.string_dtype()) if array.dtype.kind == "U" else array
