"""Imports one config of the JAT dataset. Its rows have no final observation, and do not say how an episode ended."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.collectors.registry import task_called_by_jat
from rollpack.common.documents import read_bytes
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import DEFAULT_SOURCE
from rollpack.dataset.storage import files
from rollpack.errors import InputError, import_extra
from rollpack.formats.foreign import rows
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, Reading, naming_faults
from rollpack.formats.jat.writer import EXCEPTIONS, TRUNCATED_AT
from rollpack.formats.own_exports import OWN_KEY, origin_of_own_export

_SPLIT = re.compile(r"(train|test|validation)\b")
_BUFFER_BYTES = 2**20
_GRID_SHAPE = (7, 7, 3)
_ALL_TRUNCATED = "JAT does not say how an episode ended. Meta-World's never terminate, so all count as truncated."
_BY_REWARD = "JAT does not say how an episode ended. In BabyAI, one that ends without a reward counts as truncated."
_BY_LENGTH = (
    "JAT does not say how an episode ended. An episode of {limit:,} steps counts as truncated, and a shorter one as "
    "terminated."
)

# It takes an episode's position in its file and its rewards, and says whether the episode was truncated.
_Rule = Callable[[int, np.ndarray], bool]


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
    origin = Origin(
        f"Imported from {path.name or folder.name}, in the layout of the JAT dataset.", license=_license_for(folder)
    )
    description = (schema.metadata or {}).get(OWN_KEY.encode())
    origin = origin_of_own_export(description, origin)
    env_id = origin.environment.get("id") or task_called_by_jat(folder.name)

    def episodes(reading: Reading) -> Iterator[ForeignEpisode]:
        for each in sorted(paths, key=lambda each: (not each.name.startswith("train"), each.name)):
            with naming_faults(path, each.name), _opened(each) as file:
                is_truncated = _stated_rule(file) or _rule_of_task(path, reading)
                yield from _episodes(path, each.name, file, is_truncated)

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


def _stated_rule(file: Any) -> _Rule | None:
    """Only rollpack's own export has one."""
    description = json.loads((file.schema_arrow.metadata or {}).get(OWN_KEY.encode(), "{}"))
    if TRUNCATED_AT not in description:
        return None
    lengths, exceptions = set(description[TRUNCATED_AT]), set(map(tuple, description.get(EXCEPTIONS, ())))
    return lambda position, rewards: (len(rewards) in lengths) != ((position, len(rewards)) in exceptions)


def _rule_of_task(path: Path, reading: Reading) -> _Rule:
    env_id = str(reading.env_id).lower()
    if env_id.startswith("metaworld"):
        reading.notes.add(_ALL_TRUNCATED)
        return lambda _position, _rewards: True
    if env_id.startswith("babyai"):  # Its time limit differs from one episode to the next.
        reading.notes.add(_BY_REWARD)
        return lambda _position, rewards: not rewards[-1:].any()
    limit = reading.time_limit
    if not limit:
        raise InputError(
            f"{path} does not say which of its episodes terminated, and which met a time limit. Give the time limit, "
            "with --env or --max-episode-steps. If the task has none, give one that no episode reaches."
        )
    reading.notes.add(_BY_LENGTH.format(limit=limit))
    return lambda _position, rewards: len(rewards) >= limit


def _episodes(path: Path, file_name: str, file: Any, is_truncated: _Rule) -> Iterator[ForeignEpisode]:
    split = _SPLIT.match(file_name)
    for position, row in enumerate(file.iter_batches(batch_size=1, use_threads=False)):
        name = f"episode {position} of {file_name}"
        with naming_faults(path, name):
            episode = _episode(name, row)
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        episode.truncations = is_last & is_truncated(position, episode.rewards)
        episode.terminations = is_last & ~episode.truncations
        episode.source = split[1] if split else DEFAULT_SOURCE
        yield episode


def _episode(name: str, row: Any) -> ForeignEpisode:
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
    return ForeignEpisode(name, _as_minigrid(observations), actions, rewards)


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
