"""Imports a Minari dataset from HDF5, Arrow or Parquet. Minari is not used, since it would make the environment."""

import functools
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from rollpack.common import trees
from rollpack.common.documents import MAX_MANIFEST_BYTES, parse_json, read_json
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.dataset.storage import files
from rollpack.errors import import_extra, require
from rollpack.formats.foreign import hdf5_files, rows
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, ReadContext, naming_faults
from rollpack.formats.minari import spaces as minari_spaces
from rollpack.formats.own_exports import HAS_FINAL, OWN_KEY, STATE_COLUMNS, origin_of_own_export, take_variation

# This attribute of an export lists the infos without a mask whose first row is the reset's, rather than a null.
HAS_RESET_ROW = "infos_with_reset_row"
_DATA_FILE = "main_data.hdf5"
_METADATA_FILE = "metadata.json"
# These attributes of an episode follow from its arrays.
_DERIVED = ("id", "total_steps", "rewards_sum", "rewards_mean", "rewards_std", "rewards_min", "rewards_max")
_LABELS = {"algorithm_name": "algorithm", "code_permalink": "code"}
_JPEG = "The source stores its frames as JPEG, which loses detail. They are kept as they decode."

_STEP_FIELDS = ("actions", "rewards", "terminations", "truncations")
_TUPLE_PREFIX = "_index_"


class MinariEpisode(NamedTuple):
    """One episode as Minari stores it."""

    fields: dict[str, Any]  # These are its arrays, under Minari's names.
    attributes: dict[str, Any]
    has_jpeg: bool


def find(path: Path) -> ForeignDataset | None:
    """The dataset at `path`, which may be its folder, the folder `data` in that, or its HDF5 file."""
    if path.is_file():
        if not h5py.is_hdf5(path):
            return None
        with hdf5_files.opened(path) as file:
            if "episode_0" not in file:
                return None
        return _dataset(path, path.parent, path)
    for folder in (files.inside(path, "data"), path):
        has_arrow_files = (folder / _METADATA_FILE).is_file() and (folder / "0").is_dir()
        if (folder / _DATA_FILE).is_file() or has_arrow_files:
            return _dataset(path, folder, None if has_arrow_files else files.inside(folder, _DATA_FILE))
    return None


def _dataset(path: Path, folder: Path, data_file: Path | None) -> ForeignDataset:
    metadata: dict[str, Any] = {}
    if data_file:
        with hdf5_files.opened(data_file) as file:  # Before version 0.5, the metadata was kept here.
            metadata = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in file.attrs.items()}
            stored_count = sum(name.startswith("episode_") for name in file)
    else:
        stored_count = sum(name.isdecimal() for name in files.visible_names(folder))
    if (folder / _METADATA_FILE).is_file():
        metadata |= read_json(files.inside(folder, _METADATA_FILE), MAX_MANIFEST_BYTES)
    count = int(metadata.get("total_episodes", stored_count))
    require(count >= stored_count, f"{path} holds {stored_count:,} episodes, but its total_episodes is {count:,}")

    is_flattened = metadata.get("flatten_observation") or metadata.get("flatten_action")
    space_of = {
        root: None if is_flattened else _space(metadata, key, path)
        for root, key in (("observations", "observation_space"), ("actions", "action_space"))
    }

    def episodes(context: ReadContext) -> Iterator[ForeignEpisode]:
        with ExitStack() as stack:
            read = functools.partial(_from_arrow, folder)
            if data_file:
                read = functools.partial(_from_hdf5, stack.enter_context(hdf5_files.opened(data_file)))
            for number in range(count):
                with naming_faults(path, f"episode {number}"):
                    stored = read(number, space_of)
                    episode = _episode(f"episode {number}", stored, is_own_export=OWN_KEY in metadata)
                if stored.has_jpeg:
                    context.notes.add(_JPEG)
                yield episode

    origin = origin_of_own_export(metadata.get(OWN_KEY), _origin(metadata, path))
    env_id = origin.environment.get("id")
    return ForeignDataset(str(path), episodes, origin, env_id, space_of["observations"], space_of["actions"])


def _space(metadata: dict[str, Any], key: str, path: Path) -> Space | None:
    return minari_spaces.from_json(parse_json(metadata[key], f"The {key} of {path}")) if key in metadata else None


def _episode(name: str, stored: MinariEpisode, is_own_export: bool) -> ForeignEpisode:
    fields, attributes = stored.fields, stored.attributes
    steps = fields["rewards"].shape[:1]
    if steps and attributes.get("total_steps", steps[0]) != steps[0]:
        raise ValueError(f"has {steps[0]:,} rewards, but its total_steps is {attributes['total_steps']}")
    seed = attributes.pop("seed", None)
    episode = ForeignEpisode(name, **fields, seed=None if isinstance(seed, str) else seed)  # It may be "None".
    episode.metadata = {key: value for key, value in attributes.items() if key not in _DERIVED}
    for key, values in list(episode.infos.items()):
        if getattr(values, "shape", None) == ():  # It has one value for the whole episode.
            episode.metadata[key] = episode.infos.pop(key)[()]
    if is_own_export:
        _undo_export(episode)
    return episode


def _undo_export(episode: ForeignEpisode) -> None:
    """Takes the columns that Minari has no place for back out of its infos, without the null row for the reset."""

    def without_null_row(keys: trees.Keys, values: Any) -> Any:
        siblings = trees.value_at(episode.infos, keys[:-1])
        has_mask = keys[-1].startswith("_") or f"_{keys[-1]}" in siblings
        return (
            values if has_mask or "/".join(["infos", *keys]) in with_reset_row else rows.sliced(values, 1, len(values))
        )

    episode.source = str(episode.metadata.pop("source", episode.source))
    episode.has_final_observation = bool(episode.metadata.pop(HAS_FINAL, True))
    episode.metadata |= json.loads(episode.metadata.pop(OWN_KEY, "{}"))
    with_reset_row = episode.metadata.pop(HAS_RESET_ROW, ())
    for name in STATE_COLUMNS:
        if name in episode.infos and f"_{name}" not in episode.infos:
            setattr(episode, name, episode.infos.pop(name))
    take_variation(episode, episode.infos)
    episode.infos = trees.fold(episode.infos, without_null_row)
    if "_log_probs" not in episode.infos:
        episode.log_probs = episode.infos.pop("log_probs", None)


def _origin(metadata: dict[str, Any], path: Path) -> Origin:
    sentences = [f"Imported from the Minari dataset {metadata.get('dataset_id', path.name)}."]
    sentences += [str(metadata["description"])] if metadata.get("description") else []
    sentences += [
        f"Its {label} is {metadata[key]}."
        for key, label in _LABELS.items()
        if metadata.get(key) not in (None, "", "None")
    ]
    scores = [metadata.get(key) for key in ("ref_min_score", "ref_max_score")]
    has_scores = all(isinstance(score, int | float) and np.isfinite(score) for score in scores)
    env_spec = str(metadata.get("env_spec") or "")
    environment, imports = (
        environment_of_spec(parse_json(env_spec, f"The env_spec of {path}")) if env_spec else ({}, [])
    )
    return Origin(
        description=" ".join(sentences),
        authors=[str(author) for author in np.ravel(metadata.get("author") or []) if author != "None"],
        license=str(metadata.get("license") or ""),
        environment=environment,
        imports=imports,
        reference_scores=[float(score or 0) for score in scores] if has_scores else [],
        minari_env_spec=env_spec,
    )


def environment_of_spec(spec: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The [env] table that says the same as Gymnasium's spec, and the package that registers it, if it needs one."""
    package = str(spec.get("entry_point") or "").replace(":", ".").partition(".")[0]
    wrappers = []
    for wrapper in spec.get("additional_wrappers") or ():
        module, _, name = wrapper["entry_point"].partition(":")
        is_gymnasiums = module.startswith("gymnasium.wrappers")
        wrappers.append({"name": name if is_gymnasiums else f"{module}:{name}", "kwargs": _stated(wrapper["kwargs"])})
    table = {
        "id": spec["id"],
        "kwargs": {key: value for key, value in _stated(spec.get("kwargs")).items() if key != "render_mode"},
        "max_episode_steps": spec.get("max_episode_steps"),
        "wrappers": wrappers,
        "pipeline": "gymnasium" if package == "ale_py" else None,
    }
    needs_import = package not in ("", "gymnasium", "ale_py")
    return {key: value for key, value in table.items() if value}, [package] if needs_import else []


def _stated(kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """The arguments that a header can hold. One that is None or has an infinity is left to its default."""

    def is_storable(value: Any) -> bool:
        leaves = trees.leaves(value, branches=(dict, list))
        return value is not None and all(np.isfinite(leaf) for leaf in leaves if isinstance(leaf, float))

    return {key: value for key, value in (kwargs or {}).items() if is_storable(value)}


def _from_hdf5(file: h5py.File, number: int, space_of: dict[str, Space | None]) -> MinariEpisode:
    if f"episode_{number}" not in file:
        raise ValueError("is missing")
    group = hdf5_files.member(file, f"episode_{number}")
    fields = {name: _with_tuples(hdf5_files.tree(group, name)) for name in ("observations", *_STEP_FIELDS)}
    fields["infos"] = hdf5_files.tree(group, "infos") if "infos" in group else {}
    attributes = trees.nested({tuple(name.split("/")): value for name, value in group.attrs.items()})
    return _with_frames_decoded(fields, attributes, space_of)


def _with_tuples(tree: Any) -> Any:
    def branch(children: dict[str, Any]) -> Any:
        positions = [f"{_TUPLE_PREFIX}{position}" for position in range(len(children))]
        return tuple(map(children.get, positions)) if children.keys() == set(positions) else children

    return trees.fold(tree, lambda _keys, leaf: leaf, on_dict=branch)


def _from_arrow(folder: Path, number: int, space_of: dict[str, Space | None]) -> MinariEpisode:
    """Reads an episode from Arrow or Parquet. Each row is a state, so the other columns end in a row of padding."""
    arrow = import_extra("pyarrow", "arrow", "A Minari dataset in Arrow or Parquet files")
    episode_folder = files.inside(folder, str(number))
    names = files.visible_names(episode_folder) if episode_folder.is_dir() else []
    paths = [files.inside(episode_folder, name) for name in names if name.endswith((".arrow", ".parquet"))]
    if not paths:
        raise ValueError("is missing")
    table = arrow.concat_tables(_read_table(arrow, path) for path in paths)
    fields: dict[str, Any] = {"infos": {}}
    for name in ("observations", *_STEP_FIELDS, *(["infos"] if "infos" in table.column_names else [])):
        if name not in table.column_names:
            raise ValueError(f"lacks {name}")
        column = table[name][:-1] if name in _STEP_FIELDS else table[name]
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        stated = space_of.get(name)
        shapes = {path: spec.shape for path, spec in spaces.specs_by_path(stated, name).items()} if stated else {}
        fields[name] = _from_arrow_array(arrow, array, name, shapes)
    has_metadata = "metadata.json" in names
    attributes = read_json(files.inside(episode_folder, "metadata.json")) if has_metadata else {}
    return _with_frames_decoded(fields, attributes, space_of)


def _read_table(arrow: Any, path: Path) -> Any:
    if path.suffix == ".parquet":
        return import_extra("pyarrow.parquet", "arrow", "Parquet").ParquetFile(path).read()
    return arrow.ipc.open_file(arrow.memory_map(str(path))).read_all()


def _from_arrow_array(arrow: Any, array: Any, path: str, shapes: dict[str, tuple[int, ...]]) -> Any:
    """Gives a flat Arrow array its shape back. `shapes` has that of a row, where a space or the file says it."""
    if array.null_count:
        raise ValueError(f"has {path} with missing values")
    if arrow.types.is_struct(array.type):
        children = {}
        for field, child in zip(array.type, array.flatten(), strict=True):
            child_path = f"{path}/{spaces.path_part(field.name)}"
            sizes = (field.metadata or {}).get(b"shape")
            own = {} if sizes is None else {child_path: tuple(int(size) for size in sizes.split(b",") if size)}
            children[field.name] = _from_arrow_array(arrow, child, child_path, shapes | own)
        return children
    if arrow.types.is_binary(array.type):
        return _Pictures(array)
    if not arrow.types.is_fixed_size_list(array.type):
        return array.to_pylist() if arrow.types.is_nested(array.type) else array.to_numpy(zero_copy_only=False)
    flat = array.flatten().to_numpy(zero_copy_only=False).reshape(len(array), array.type.list_size)
    shape = shapes.get(path)
    return flat if shape is None or math.prod(shape) != flat.shape[1] else flat.reshape(len(array), *shape)


class _Pictures:
    """Encoded pictures in an Arrow array."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, position: int) -> bytes:
        return self._array[position].as_py()


def _with_frames_decoded(
    fields: dict[str, Any], attributes: dict[str, Any], space_of: dict[str, Space | None]
) -> MinariEpisode:
    """Decodes the frames that are JPEGs. The arrays themselves are asked, since not all metadata says."""
    jpeg_paths = []
    for root, space in space_of.items():
        specs = spaces.specs_by_path(space, root) if space else {}

        def decoded(path: str, values: Any, specs: dict[str, Spec] = specs) -> Any:
            is_image = path in specs and specs[path].dtype == np.uint8 and len(specs[path].shape) >= 2
            if not is_image or len(getattr(values, "shape", ())) > len(specs[path].shape):
                return values
            jpeg_paths.append(path)
            return rows.decoded(values, rows.decode_picture, path)

        fields[root] = spaces.map_columns(fields[root], root, decoded)
    return MinariEpisode(fields, attributes, bool(jpeg_paths))
