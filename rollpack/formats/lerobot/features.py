"""Says which feature of a LeRobot export each column becomes, and refuses columns that fit none."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.layout import Column, is_pixels
from rollpack.dataset.storage.episode_table import UNKNOWN, UNREPORTED
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.success import AT_END_KEY, EVER_KEY
from rollpack.errors import require
from rollpack.formats.blocks import read_blocks

log = logging.getLogger(__name__)

_STATE = "observation.state"
_ENVIRONMENT_STATE = "observation.environment_state"
_SUCCESS_PATHS = (f"infos/{AT_END_KEY}", f"infos/{EVER_KEY}")
_MOST_DIMENSIONS = 5
_COLOURS = 3


class Camera(NamedTuple):
    """A column that becomes a video."""

    path: str
    height: int
    width: int


class Field(NamedTuple):
    """A column that becomes a column of the tables."""

    path: str
    dtype: np.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Features:
    """What an export holds, by LeRobot's keys."""

    cameras: dict[str, Camera]
    fields: dict[str, Field]
    repeats: dict[str, list[str]]  # Each of these features has the values of some fields again, one after the other.
    has_done: bool
    has_success: bool
    success_path: str | None  # Without such a column, only the outcome of each episode is known.
    robot_type: str | None
    names: dict[str, Any]  # These name the values in a field, such as the joints.


def features_of(datasets: dict[str, StoredDataset]) -> Features:
    """The features that these tasks share. It raises InputError if their spaces or their cameras differ."""
    columns = _shared_columns(datasets)
    success_path = next((path for path in _SUCCESS_PATHS if _holds_flags(columns.get(path))), None)
    cameras: dict[str, Camera] = {}
    fields: dict[str, Field] = {}
    origins = [root.origin for dataset in datasets.values() for root in dataset.provenance.roots]
    imported = [origin.lerobot if origin else {} for origin in origins]
    names = {}
    for path, column in sorted(columns.items()):
        if path in ("terminations", "truncations", success_path):
            continue
        if all(_says_nothing(dataset, path) for dataset in datasets.values()):
            continue
        is_video = is_pixels(path) or (path.startswith("observations") and bool(column.image_chunk))
        key = _video_key(path, list(datasets.values())) if is_video else _table_key(path)
        feature = _agreed([each.get("features", {}).get(path) for each in imported]) or {}
        key = feature.get("key", key)
        require(key not in cameras | fields, f"{path} and another column would both be LeRobot's {key}")
        if is_video:
            cameras[key] = _camera(path, column)
        else:
            dtype = np.result_type(*(dataset.layout.columns[path].dtype for dataset in datasets.values()))
            fields[key] = _field(path, column, dtype)
            names[key] = feature.get("names")
    outcomes = np.concatenate([dataset.episodes["success"] for dataset in datasets.values()])
    has_outcomes = bool((outcomes != UNKNOWN).all() and (outcomes != UNREPORTED).any())
    return Features(
        cameras,
        fields,
        _repeats(fields, has_cameras=bool(cameras)),
        # LeRobot merges datasets only if they have the same features, so an import gains none that it lacked.
        has_done=not all(each and "terminations" not in each["features"] for each in imported),
        has_success=has_outcomes or success_path is not None,
        success_path=success_path,
        robot_type=_agreed([each.get("robot_type") for each in imported]),
        names=names,
    )


def _repeats(fields: dict[str, Field], has_cameras: bool) -> dict[str, list[str]]:
    """LeRobot's policies read one vector as the state. Without pictures, ACT and diffusion need a second one."""
    observed = [key for key, field in fields.items() if field.path.startswith("observations")]
    vectors = [key for key in observed if fields[key].dtype.kind != "S" and len(fields[key].shape) == 1]
    parts = [_STATE] if _STATE in fields else vectors
    wanted = [_STATE] if has_cameras else [_STATE, _ENVIRONMENT_STATE]
    return {key: parts for key in wanted if parts and key not in fields}


def _agreed(values: list[Any]) -> Any:
    """The value that they all have, or else None."""
    return values[0] if all(each == values[0] for each in values) else None


def _shared_columns(datasets: dict[str, StoredDataset]) -> dict[str, Column]:
    """The columns that have one form in all tasks. Others are left out, as in a join, unless a policy needs them."""
    (first_task, first), *others = datasets.items()
    left_out = set()
    for task, dataset in others:
        for path in sorted(first.layout.columns.keys() | dataset.layout.columns.keys()):
            ours, theirs = (_form_of(each.layout.columns.get(path)) for each in (first, dataset))
            if ours != theirs:
                require(
                    not path.startswith(("observations", "actions", "pixels")),
                    f"The tasks of a LeRobot dataset share their columns, but {path} is {ours} in {first_task} and "
                    f"{theirs} in {task}. Export them one by one",
                )
                left_out.add(path)
    if left_out:
        log.warning("The tasks differ in these columns, which are left out: %s.", ", ".join(sorted(left_out)))
    return {path: column for path, column in first.layout.columns.items() if path not in left_out}


def _form_of(column: Column | None) -> str:
    """The form that tasks must agree in. An info key may be an integer in one and a float in another."""
    if column is None:
        return "missing"
    kind = "text" if column.is_text else "numbers" if column.mask else column.dtype.name
    return f"{kind}{list(column.stacked_shape)}"


def _holds_flags(column: Column | None) -> bool:
    return column is not None and not column.is_text and column.shape in ((), (1,))


def _says_nothing(dataset: StoredDataset, path: str) -> bool:
    """Whether this is a mask that is always true, or the log-probabilities of a policy that has none."""
    is_mask = dataset.layout.columns[path].mask == path
    if not is_mask and path != "log_probs":
        return False
    reader = ColumnReader.of(dataset, memory=0)
    blocks = read_blocks(reader, path, np.arange(len(reader.table)), reader.lengths)
    return all(block.all() if is_mask else np.isnan(block).all() for block in blocks)


def _table_key(path: str) -> str:
    """LeRobot's policies take any feature whose key begins with `observation` or `action`, and ignore the others."""
    root, slash, rest = path.partition("/")
    if path == "observations":
        return _STATE
    renamed = {"observations": "observation", "actions": "action", "rewards": "next.reward"}.get(root, root)
    return _dotted(renamed + slash + rest)


def _video_key(path: str, datasets: list[StoredDataset]) -> str:
    name = path.partition("/")[2] or (_name_of_camera(datasets) if path == "pixels" else "observation")
    return f"observation.images.{_dotted(name)}"


def _dotted(path: str) -> str:
    """A key may have no slash."""
    return unquote(path).replace("/", ".")


def _name_of_camera(datasets: list[StoredDataset]) -> str:
    recipes: list[dict[str, Any]] = [root.shareable_recipe for each in datasets for root in each.provenance.roots]
    tables = [recipe.get("record", {}).get("pixels") for recipe in recipes]
    name = _agreed([table.get("camera") if isinstance(table, dict) else None for table in tables])
    return name if isinstance(name, str) else "camera"


def _camera(path: str, column: Column) -> Camera:
    """Of a stack, a video has the newest frame, as LeRobot's `delta_timestamps` makes stacks itself."""
    require(
        column.dtype == np.uint8 and len(column.shape) >= 2 and column.shape[2:] in ((), (1,), (_COLOURS,)),
        f"LeRobot's videos hold grey or RGB pictures with the channels last, but {path} is "
        f"{column.dtype}{list(column.shape)}",
    )
    return Camera(path, column.shape[0], column.shape[1])


def _field(path: str, column: Column, dtype: np.dtype) -> Field:
    shape = column.stacked_shape or (1,)
    require(len(shape) <= _MOST_DIMENSIONS, f"{path} has {len(shape)} dimensions, and LeRobot takes {_MOST_DIMENSIONS}")
    require(not column.is_text or shape == (1,), f"{path} has several texts in each step, and LeRobot takes one")
    return Field(path, dtype, shape)
