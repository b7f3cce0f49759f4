"""Imports one config of the JAT dataset. Its rows have no final observation, and do not say how an episode ended."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.collectors.families.registry import task_called_by_jat
from rollpack.common.documents import read_bytes
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import DEFAULT_SOURCE
from rollpack.dataset.storage import files
from rollpack.errors import import_extra
from rollpack.formats.foreign import rows
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, Reading, naming_faults
from rollpack.formats.jat.writer import TRUNCATED_AT
from rollpack.formats.own_exports import OWN_KEY, origin_of_own_export

_SPLIT = re.compile(r"(train|test|validation)\b")
_BUFFER_BYTES = 2**20
_GRID_SHAPE = (7, 7, 3)
_ALL_TRUNCATED = "JAT does not say how an episode ended. Meta-World's never terminate, so all count as truncated."
_BY_LENGTH = (
    "JAT does not say how an episode ended. An episode of {limit:,} steps counts as truncated, and a shorter one as "
    "terminated."
)
_AS_EXPORTED = (
    "JAT does not say how an episode ended. Each is taken to end as most of its length did in the dataset that "
    "rollpack exported."
)
_ALL_TERMINATED = "JAT does not say how an episode ended, and no time limit was given. So all count as terminated."


def find(path: Path) -> ForeignDataset | None:
    """`path` is one Parquet file, or a folder of them."""
    paths = [path] if path.is_file() else [files.inside(path, name) for name in files.visible_names(path)]
    paths = [each for each in paths if each.is_file() and (each.suffix == ".parquet" or _is_parquet(each))]
    if not paths:
        return None
    schema = _opened(paths[0]).schema_arrow
    if "rewards" not in schema.names or not any(name.endswith("_observations") for name in schema.names):
        return None
    folder = paths[0].absolute().parent
    origin = Origin(f"Imported from {folder.name}, in the layout of the JAT dataset.", license=_license_for(folder))
    description = (schema.metadata or {}).get(OWN_KEY.encode())
    origin = origin_of_own_export(description, origin)
    truncated_at = json.loads(description).get(TRUNCATED_AT) if description else None
    env_id = origin.environment.get("id") or task_called_by_jat(folder.name)

    def episodes(reading: Reading) -> Iterator[ForeignEpisode]:
        is_truncated, note = _rule_for_ends(truncated_at, str(env_id), reading.time_limit)
        reading.notes.add(note)
        return _episodes(path, paths, is_truncated)

    return ForeignDataset(str(path), episodes, origin, env_id)


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _opened(path: Path) -> Any:
    parquet = import_extra("pyarrow.parquet", "jat", "Reading Parquet")
    # Without a buffer's size, a whole row group would be read at once.
    return parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def _license_for(folder: Path) -> str:
    """From the card of the repository that the config lies in."""
    for card in (folder / files.CARD, folder.parent / files.CARD):
        if card.is_file():
            text = read_bytes(card, 2**24).decode("utf-8-sig", "replace")
            front_matter = text.partition("\n---")[0] if text.startswith("---") else ""
            stated = re.search(r"""^license:\s*(?:- |\[)?["']?([\w.-]+)""", front_matter, re.MULTILINE)
            return stated[1] if stated else ""
    return ""


def _rule_for_ends(truncated_at: list[int] | None, env_id: str, limit: int | None) -> tuple[Callable[[int], bool], str]:
    """A function that says whether an episode of some length is truncated, and the note that states it."""
    if truncated_at is not None:
        return set(truncated_at).__contains__, _AS_EXPORTED
    if env_id.startswith("metaworld"):
        return lambda _length: True, _ALL_TRUNCATED
    if limit:
        return lambda length: length >= limit, _BY_LENGTH.format(limit=limit)
    return lambda _length: False, _ALL_TERMINATED


def _episodes(name: Path, paths: list[Path], is_truncated: Callable[[int], bool]) -> Iterator[ForeignEpisode]:
    for path in sorted(paths, key=lambda path: (not path.name.startswith("train"), path.name)):
        split = _SPLIT.match(path.name)
        with naming_faults(name, path.name), _opened(path) as file:
            for number, row in enumerate(file.iter_batches(batch_size=1, use_threads=False)):
                with naming_faults(name, f"episode {number} of {path.name}"):
                    episode = _episode(f"episode {number} of {path.name}", row, is_truncated)
                episode.source = split[1] if split else DEFAULT_SOURCE
                yield episode


def _episode(name: str, row: Any, is_truncated: Callable[[int], bool]) -> ForeignEpisode:
    # A config may have columns that it does not use, which are null.
    cells = {column: row[column][0].values for column in row.schema.names if row[column][0].is_valid}
    by_kind: dict[str, dict[str, Any]] = {"observations": {}, "actions": {}}
    for column, cell in cells.items():
        kind, _, root = column.partition("_")
        if root in by_kind:
            by_kind[root][kind] = _pictures(cell, column) if kind == "image" else _array(cell, column)
    if "rewards" not in cells:
        raise ValueError("lacks rewards")
    rewards = _array(cells["rewards"], "rewards")
    observations, actions = (_unless_single(by_kind[root]) for root in ("observations", "actions"))
    is_last = np.arange(len(rewards)) == len(rewards) - 1
    truncated = is_truncated(len(rewards))
    return ForeignEpisode(
        name, _as_minigrid(observations), actions, rewards, is_last & (not truncated), is_last & truncated
    )


def _unless_single(arrays: dict[str, Any]) -> Any:
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays


def _array(cell: Any, column: str) -> np.ndarray:
    shape = [len(cell)]
    while hasattr(cell, "value_lengths") and not cell.null_count:
        sizes = np.unique(cell.value_lengths().to_numpy())
        if len(sizes) > 1:
            raise ValueError(f"has {column} whose shape changes from step to step")
        shape.append(int(sizes.sum()))
        cell = cell.flatten()
    if cell.null_count:
        raise ValueError(f"has {column} with missing values")
    return cell.to_numpy(zero_copy_only=False).reshape(shape)


def _pictures(cell: Any, column: str) -> Any:
    def decode(picture: Any) -> np.ndarray:
        pixels = rows.decode_picture(picture["bytes"].as_py())
        # Four channels are a stack of four frames, oldest first.
        return pixels.transpose(2, 0, 1) if pixels.shape[2:] == (4,) else pixels

    return rows.decoded(cell, decode, column)


def _as_minigrid(observations: Any) -> Any:
    """BabyAI's row of integers is the direction and then the image. It is split as the environment gives it."""
    if not isinstance(observations, dict) or observations.keys() != {"text", "discrete"}:
        return observations
    numbers = observations["discrete"]
    if numbers.shape[1:] != (1 + np.prod(_GRID_SHAPE),):
        return observations
    image = numbers[:, 1:].reshape(-1, *_GRID_SHAPE)
    return {"direction": numbers[:, 0], "image": image, "mission": observations["text"]}
