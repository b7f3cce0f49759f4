"""Reads one episode from each of Minari's two kinds of storage. Both raise ValueError for a malformed one."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from rollpack.common import trees
from rollpack.common.documents import read_json
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.dataset.storage import files
from rollpack.errors import import_extra
from rollpack.formats.foreign import hdf5_files, rows

_STEP_FIELDS = ("actions", "rewards", "terminations", "truncations")
_TUPLE_PREFIX = "_index_"


class MinariEpisode(NamedTuple):
    fields: dict[str, Any]  # These are its arrays, under Minari's names.
    attributes: dict[str, Any]
    has_jpeg: bool


def from_hdf5(file: h5py.File, number: int, space_of: dict[str, Space | None]) -> MinariEpisode:
    if f"episode_{number}" not in file:
        raise ValueError("is missing")
    group = hdf5_files.member(file, f"episode_{number}")
    fields = {name: _with_tuples(hdf5_files.tree(group, name)) for name in ("observations", *_STEP_FIELDS)}
    fields["infos"] = hdf5_files.tree(group, "infos") if "infos" in group else {}
    attributes: dict[str, Any] = {}
    for name, value in group.attrs.items():
        *parents, last = name.split("/")
        branch = attributes
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return _with_frames_decoded(fields, attributes, space_of)


def _with_tuples(tree: Any) -> Any:
    def branch(children: dict[str, Any]) -> Any:
        positions = [f"{_TUPLE_PREFIX}{position}" for position in range(len(children))]
        return tuple(map(children.get, positions)) if children.keys() == set(positions) else children

    return trees.fold(tree, lambda _keys, leaf: leaf, on_dict=branch)


def from_arrow(folder: Path, number: int, space_of: dict[str, Space | None]) -> MinariEpisode:
    """It covers Parquet too. Each row is a state, so the other columns end in a row of padding."""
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
    """Arrays are stored flat. `shapes` has the shape of a row, where a space or the file says it."""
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
    """Older metadata does not say whether frames are JPEGs, so the arrays themselves are asked."""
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
