"""Reads robomimic's files. A demo of T steps has T rows in each array, and only `next_obs` looks past the last."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.layout import camera_path, is_pixels
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.storage.episode_metadata import INSTRUCTION
from rollpack.envs.success import EVER_KEY
from rollpack.formats.foreign import hdf5_files, rows
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, Notes, ReadContext, naming_faults
from rollpack.formats.foreign.rows import LazyRows, Rows
from rollpack.formats.own_exports import OWN_KEY, STATE_COLUMNS, origin_of_own_export, restore_facts, take_variation
from rollpack.formats.robomimic.demos import (
    DEMO,
    FINAL_ROWS,
    GYM_OBSERVATION,
    GYM_TYPE,
    MASKS,
    Demo,
    as_plain,
    instruction_in,
    json_in,
)

_DEMO_NAME = re.compile(r"demo_\d+")
_CAMERA = re.compile(r"obs/([^/]+)_(image|rgb)")  # The second ending is LIBERO's.
_ROBOSUITE_TYPE = 1
_LARGEST_SMALL_ARRAY = 2**16
_FIELDS = ("observations", "actions", "rewards", "log_probs", *STATE_COLUMNS)

_RAW = "The source has no obs for EPISODES, so the simulator's states serve as the observations."
_DONES = (
    "An episode counts as terminated if dones is set at its last step, which some files also do at a time limit. "
    "infos/dones has the flags of all steps."
)
_NO_FINAL_STATE = "The source has no state after the last step of EPISODES, so the last row of sim_state is NaN."
_PADDED = "The states of EPISODES are narrower than those of others, so NaN fills the rest of each row."
_UPSIDE_DOWN = "The source keeps its pictures in OpenGL's order, so they are upside down, as they are there."


@dataclass(frozen=True)
class _WholeFile:
    """What must be known of the whole file before its first demo is read."""

    attributes: dict[str, Any]
    masks: dict[str, list[str]]  # For each demo, this has the masks that it is in.
    state_width: int  # This is the width of the widest states.
    exported_arrays: dict[str, str]  # Only rollpack's own export has these: the name of each column's array.


def find(path: Path) -> ForeignDataset | None:
    if not path.is_file() or not h5py.is_hdf5(path):
        return None
    with hdf5_files.opened(path) as file, naming_faults(path, "the file"):
        if file.get("data", getlink=True) is None:
            return None
        data = hdf5_files.member(file, "data")
        if not isinstance(data, h5py.Group) or not ("env_args" in data.attrs or _demo_names(data)):
            return None
        attributes, description = _attributes(data), file.attrs.get(OWN_KEY)
        export = json.loads(description) if description else {}
        if export and not _has_arrays(data, export["arrays"]):
            export = {}  # Someone has since deleted arrays, so it is read as any other file is.
    origin = origin_of_own_export(description, _origin(path, attributes))
    dataset = ForeignDataset(
        str(path), lambda context: _episodes(path, export, context), origin, origin.environment.get("id")
    )
    if export:
        dataset.observation_space = spaces.from_json(export["spaces"]["observations"])
        dataset.action_space = spaces.from_json(export["spaces"]["actions"])
    return dataset


def _demo_names(data: h5py.Group) -> list[str]:
    return sorted(filter(_DEMO_NAME.fullmatch, data), key=lambda name: int(name.removeprefix("demo_")))


def _has_arrays(data: h5py.Group, names: dict[str, str]) -> bool:
    return any(set(names.values()) <= _arrays(data, demo).keys() for demo in _demo_names(data)[:1])


def _arrays(parent: h5py.Group, name: str) -> dict[str, h5py.Dataset]:
    """All arrays under a group, by names such as obs/object."""
    return {"/".join(keys): values for keys, values in trees.leaves_by_keys(hdf5_files.tree(parent, name)).items()}


def _attributes(group: h5py.Group) -> dict[str, Any]:
    """A group's attributes, without those that an export works out for itself."""
    return as_plain({name: group.attrs[name] for name in group.attrs if name not in ("total", "num_samples", OWN_KEY)})


def _origin(path: Path, attributes: dict[str, Any]) -> Origin:
    env_args = json_in(attributes, "env_args")
    # robosuite's own recordings have `env` and `env_info` instead.
    name = env_args.get("env_name") or attributes.get("env")
    kwargs = env_args.get("env_kwargs") or json_in(attributes, "env_info")
    kind = env_args.get("type", _ROBOSUITE_TYPE)
    environment: dict[str, Any] = {}
    if name and kind == GYM_TYPE:
        environment = {"id": str(name), "kwargs": kwargs} if kwargs else {"id": str(name)}
    elif name and kind == _ROBOSUITE_TYPE:  # The prefix keeps a name such as Door from being taken for another task.
        environment = {"id": f"robosuite/{name}"}
    return Origin(
        f"Imported from the robomimic file {path.name}.",
        notes=[_UPSIDE_DOWN] if attributes.get("macros_image_convention") == "opengl" else [],
        environment=environment,
        frame_rate=float(kwargs.get("control_freq") or 0),
    )


def _episodes(path: Path, export: dict[str, Any], context: ReadContext) -> Iterator[ForeignEpisode]:
    with hdf5_files.opened(path) as file:
        data = file["data"]
        names = _demo_names(data)
        for other in sorted(set(data) - set(names)):
            context.notes.add(f"data/{other} is left out, since it is no demo.")
        width = export.get("state_width", 0)
        for name in names:
            with naming_faults(path, name):
                width = max(width, _state_width(hdf5_files.member(data, name)))
        with naming_faults(path, "the file"):
            whole = _WholeFile(_attributes(data), _masks_by_demo(file), width, export.get("arrays", {}))
        for name in names:
            with naming_faults(path, name):
                episode = _episode(data, name, whole, context.notes)
            yield episode


def _masks_by_demo(file: h5py.File) -> dict[str, list[str]]:
    masks = defaultdict(list)
    for mask, demos in (_arrays(file, "mask") if "mask" in file else {}).items():
        if demos.size and (demos.ndim != 1 or not h5py.check_string_dtype(demos.dtype)):
            raise ValueError(f"has mask/{mask}, which is not a list of the names of demos")
        for demo in set(demos[()]):
            masks[demo.decode()].append(mask)
    return masks


def _state_width(group: h5py.Group) -> int:
    """How many numbers a demo's states have. It is 0 for the dummies that files of other simulators have."""
    states = hdf5_files.member(group, "states") if "states" in group else None
    is_state = isinstance(states, h5py.Dataset) and states.ndim == 2 and states.dtype.kind == "f"
    return group["states"].shape[1] if is_state else 0


def _episode(data: h5py.Group, name: str, whole: _WholeFile, notes: Notes) -> ForeignEpisode:
    group, arrays = data[name], _arrays(data, name)
    if "actions" not in arrays:
        raise ValueError("lacks the array actions")
    length = len(rows.as_rows(arrays["actions"], "actions"))
    if not length:
        raise ValueError("has no steps")
    demo = Demo(name, state_width=_state_width(group), attributes=_attributes(group), file_attributes=whole.attributes)
    inner_groups = {each.rpartition("/")[0] for each in arrays} - {""}
    demo.inner_attributes = {each: _attributes(group[each]) for each in sorted(inner_groups) if group[each].attrs}
    finals = {each: arrays.pop(each) for each in list(arrays) if each.startswith(f"{FINAL_ROWS}/")}
    demo.small_arrays = _take_small_arrays(arrays, length, notes)
    demo.arrays = dict(whole.exported_arrays) or _known_arrays(arrays, bool(demo.state_width), notes)
    for missing in sorted(set(demo.arrays.values()) - arrays.keys()):
        raise ValueError(f"lacks {missing}")

    followers = {each: f"next_{each}" for each in demo.arrays.values() if each.startswith("obs/")}
    has_next_obs = bool(followers) and set(followers.values()) <= arrays.keys()
    final_rows = {each.removeprefix(f"{FINAL_ROWS}/"): values for each, values in finals.items()}
    if has_next_obs:
        final_rows |= {each: _final_row(each, arrays[each], arrays.pop(after)) for each, after in followers.items()}
        # robomimic's converter of D4RL repeats the last observation where it knows no final one.
        if not whole.exported_arrays and all(_are_same(final_rows[each], arrays[each][-1:]) for each in followers):
            final_rows, demo.repeats_last_obs = {}, True
    for further in sorted(arrays.keys() - demo.arrays.values()):
        demo.arrays[spaces.column_path("infos", tuple(further.split("/")))] = further

    episode = _with_columns(name, _columns(demo, arrays, final_rows, whole.state_width, notes))
    _add_facts(episode, demo, group.attrs.get(OWN_KEY), arrays.get("dones"), notes)
    episode.metadata |= {MASKS: whole.masks.get(name, []), DEMO: asdict(demo)}
    return episode


def _take_small_arrays(arrays: dict[str, h5py.Dataset], length: int, notes: Notes) -> dict[str, Any]:
    """Takes out the arrays that do not have a row for each step, such as MimicGen's src_demo_inds."""
    small = {}
    for name, values in list(arrays.items()):
        if values.shape and values.shape[0] == length and values.size:
            continue
        if values.size and (name in ("rewards", "dones") or name.startswith(("obs/", "next_obs/"))):
            raise ValueError(f"has {name} of shape {values.shape}, where there are {length:,} actions")
        if arrays.pop(name).size <= _LARGEST_SMALL_ARRAY:
            small[name] = values[()]
        else:
            notes.add(f"The array {name} of EPISODES is left out, since it does not have a row for each step.")
    return as_plain(small)


def _known_arrays(arrays: dict[str, h5py.Dataset], has_states: bool, notes: Notes) -> dict[str, str]:
    """The arrays that rollpack has a column for, by the path of that column."""
    known: dict[str, str] = {name: name for name in ("actions", "rewards") if name in arrays}
    if has_states and "states" in arrays:
        known["sim_state"] = "states"
    observed = [name for name in arrays if name.startswith("obs/")]
    if not observed:
        if "sim_state" not in known:
            raise ValueError("has neither obs nor states with a row for each action")
        notes.add(_RAW)
        return known | {"observations": "states"}
    cameras: dict[str, str] = {}
    for name in observed:
        camera = _CAMERA.fullmatch(name)
        if camera and arrays[name].dtype == np.uint8 and arrays[name].shape[3:] == (3,):
            cameras.setdefault(camera_path(camera[1]), name)
    if len(cameras) == len(observed):  # A dataset must have observations, so then the pictures are those.
        cameras = {}
    others = [name for name in observed if name not in cameras.values()]
    if others == [GYM_OBSERVATION]:
        return known | cameras | {"observations": GYM_OBSERVATION}
    return known | cameras | {spaces.column_path("observations", tuple(name.split("/")[1:])): name for name in others}


def _final_row(name: str, observations: h5py.Dataset, following: h5py.Dataset) -> np.ndarray:
    """The last row of an array of next_obs. The others are not stored, so they must repeat the observations."""
    last = len(observations) - 1
    pairs = zip(rows.blocks(observations, 1, last + 1, name), rows.blocks(following, 0, last, name), strict=True)
    is_alike = (observations.shape, observations.dtype) == (following.shape, following.dtype)
    if not is_alike or not all(_are_same(*pair) for pair in pairs):
        raise ValueError(
            f"has next_{name}, which is not {name} of the steps that follow. Delete next_obs from a copy of the file "
            "to import the rest"
        )
    return following[-1:]


def _are_same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")


def _columns(
    demo: Demo, arrays: dict[str, h5py.Dataset], final_rows: dict[str, Any], state_width: int, notes: Notes
) -> dict[str, Rows]:
    """The rows of each column, by path. If there is a final observation, the columns that need it get one row more."""
    observed = [path for path in demo.arrays if path.startswith("observations") or is_pixels(path)]
    has_final = all(demo.arrays[path] in final_rows for path in observed)
    columns = {}
    for path, name in demo.arrays.items():
        values = rows.as_rows(arrays[name], name)
        if has_final and name in final_rows:
            values = rows.followed_by(values, rows.as_rows(final_rows[name], name)[:])
        elif has_final and path == "sim_state":
            notes.add(_NO_FINAL_STATE)
            values = rows.followed_by(values, np.full((1, *values.shape[1:]), np.nan, values.dtype))
        if name == "states" and 0 < demo.state_width < state_width:
            values = _padded(values, state_width)
        columns[path] = values
    if "sim_state" in columns and 0 < demo.state_width < state_width:
        notes.add(_PADDED)
    return columns


def _padded(states: Rows, width: int) -> LazyRows:
    """States of one width for all demos. RoboCasa's scenes differ from demo to demo, and so do their states."""
    padding = ((0, 0), (0, width - states.shape[1]))
    return LazyRows(
        (len(states), width),
        states.dtype,
        lambda start, stop: np.pad(states[start:stop], padding, constant_values=np.nan),
    )


def _with_columns(name: str, columns: dict[str, Rows]) -> ForeignEpisode:
    nested = trees.nested({spaces.column_keys(path): values for path, values in columns.items()})
    fields = {key: nested.pop(key, None) for key in _FIELDS}
    episode = ForeignEpisode(name, **fields, terminations=nested.pop("terminations", None))
    take_variation(episode, nested)
    episode.infos = nested.pop("infos", {}) | nested
    return episode


def _add_facts(episode: ForeignEpisode, demo: Demo, facts: Any, dones: h5py.Dataset | None, notes: Notes) -> None:
    """Adds how the episode ended, and its metadata. Only a demo that rollpack has exported has `facts`."""
    is_last = np.arange(len(episode.actions)) == len(episode.actions) - 1
    if facts:
        episode.terminations, episode.truncations = is_last & json.loads(facts)["terminated"], np.zeros_like(is_last)
        restore_facts(episode, facts)
    elif dones is not None:
        notes.add(_DONES)
        episode.terminations = is_last & bool(dones[-1].item())
        episode.truncations = is_last & ~episode.terminations
    instruction = instruction_in(demo.attributes, demo.file_attributes)
    if instruction:
        episode.metadata[INSTRUCTION] = instruction
    if EVER_KEY in demo.attributes:  # Isaac Lab says so whether a demo succeeded.
        episode.metadata[EVER_KEY] = demo.attributes[EVER_KEY]
