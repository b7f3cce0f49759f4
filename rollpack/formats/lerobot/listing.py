"""Reads what the folder meta/ says of a LeRobot dataset: its features, its tasks, and where each episode lies."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollpack.common.documents import MAX_MANIFEST_BYTES, read_json
from rollpack.dataset.storage import files
from rollpack.errors import InputError, blaming_input, require
from rollpack.formats.foreign.episodes import naming_faults
from rollpack.formats.lerobot.table_reader import open_table, require_file, tables_in
from rollpack.formats.lerobot.video_reader import Span

# A dataset on the Hub has a tag for each of these that it has been published in. The newest comes first.
VERSIONS = ("v3.0", "v2.1", "v2.0")
INFO = "meta/info.json"
# Only rollpack's own export has this file.
DESCRIPTION = "meta/rollpack.json"
# `str.format` would also follow attributes, and pad to any width.
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")
_LOCATING_FIELDS = re.compile(r"episode_index|length|tasks|dataset_(from|to)_index|(stats|data|videos|meta)/.*")


@dataclass(frozen=True)
class ListedEpisode:
    """An episode as meta/ lists it."""

    index: int
    length: int
    table: Path
    spans: dict[str, Span]  # There is one for each feature that is a video.
    more: dict[str, Any]  # These are its fields that the format does not define.


def read_info(folder: Path) -> dict[str, Any] | None:
    """The content of info.json, or None if the folder is no LeRobot dataset. Other versions are refused."""
    # Before v2.0, the folder had another name.
    path = next((folder / name for name in (INFO, "meta_data/info.json") if (folder / name).is_file()), None)
    if path is None:
        return None
    info = read_json(files.inside(folder, *path.parts[-2:]), MAX_MANIFEST_BYTES)
    if "codebase_version" not in info:
        return None
    version = info["codebase_version"]
    require(
        version in VERSIONS,
        f"{folder} has LeRobot's format {version}, and rollpack reads {', '.join(VERSIONS)}. Convert it with LeRobot",
    )
    require(info.get("storage_format") != "lance", f"{folder} is stored as Lance, and rollpack reads Parquet and MP4")
    fps, features = info.get("fps"), info.get("features")
    require(isinstance(fps, int | float) and 0 < fps < math.inf, f"{path} has {fps!r:.40} as fps, which is no rate")
    require(
        isinstance(features, dict) and all(isinstance(each, dict) and "dtype" in each for each in features.values()),
        f"{path} does not list the features, each with its dtype",
    )
    return info


def read_tasks(folder: Path, info: dict[str, Any]) -> dict[int, str]:
    """The sentence of each task, by its index."""
    if info["codebase_version"] != "v3.0":
        return {line["task_index"]: line["task"] for line in _json_lines(folder, "tasks.jsonl")}
    path = files.inside(folder, "meta", "tasks.parquet")
    with blaming_input(f"Cannot read {path}"), open_table(path) as table:
        columns = table.read(use_threads=False).to_pydict()
        # The sentences are the index of a pandas table, which early versions left without a name.
        return dict(zip(columns["task_index"], columns.get("__index_level_0__") or columns["task"], strict=True))


def read_episodes(folder: Path, info: dict[str, Any]) -> list[ListedEpisode]:
    """The episodes, in the order of their indices. Those may have gaps, where episodes have been deleted."""
    is_v3 = info["codebase_version"] == "v3.0"
    episodes = {}
    for fields in _episode_rows(folder) if is_v3 else _json_lines(folder, "episodes.jsonl"):
        index = fields["episode_index"]
        require(index not in episodes, f"{folder} lists episode {index} twice")
        with naming_faults(folder, f"episode {index}"):
            try:
                table, spans = _places_in_v3(folder, info, fields) if is_v3 else _places_in_v2(folder, info, index)
                more = {name: value for name, value in fields.items() if not _LOCATING_FIELDS.fullmatch(name)}
                episodes[index] = ListedEpisode(index, fields["length"], table, spans, more)
            except KeyError as error:
                raise ValueError(f"cannot be found, because meta/ lacks {error}") from error
    total = info.get("total_episodes") or 0
    require(len(episodes) >= total, f"{folder} lists only {len(episodes):,} episodes, where {INFO} counts {total:,}")
    return [episodes[index] for index in sorted(episodes)]


def split_of(index: int, info: dict[str, Any]) -> str | None:
    """The split that an episode is in, if the dataset has several. Each is given as a range, such as "0:90"."""
    splits = info.get("splits") or {}
    for name, indices in splits.items():
        bounds = re.fullmatch(r"(\d+):(\d+)", str(indices))
        if len(splits) > 1 and bounds and int(bounds[1]) <= index < int(bounds[2]):
            return name
    return None


def _json_lines(folder: Path, name: str) -> list[dict[str, Any]]:
    path = files.inside(folder, "meta", name)
    with blaming_input(f"Cannot read {path}"):
        require_file(path)
        with path.open("rb") as file:
            return [json.loads(line) for line in file if line.strip()]


def _episode_rows(folder: Path) -> Iterator[dict[str, Any]]:
    for path in tables_in(folder, "meta", "episodes"):
        with blaming_input(f"Cannot read {path}"), open_table(path) as table:
            names = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
            for batch in table.iter_batches(1024, columns=names, use_threads=False):
                yield from batch.to_pylist()


def _video_keys(info: dict[str, Any]) -> list[str]:
    return [key for key, feature in info["features"].items() if feature["dtype"] == "video"]


def _places_in_v2(folder: Path, info: dict[str, Any], index: int) -> tuple[Path, dict[str, Span]]:
    """An episode has a table and videos of its own."""
    numbers = {"episode_index": index, "episode_chunk": index // info["chunks_size"]}
    videos = {key: _path(folder, info["video_path"], video_key=key, **numbers) for key in _video_keys(info)}
    return _path(folder, info["data_path"], **numbers), {key: Span(path, 0, math.inf) for key, path in videos.items()}


def _places_in_v3(folder: Path, info: dict[str, Any], fields: dict[str, Any]) -> tuple[Path, dict[str, Span]]:
    """An episode shares its table and its videos with others."""

    def numbers(prefix: str) -> dict[str, int]:
        return {name: int(fields[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}

    spans = {}
    for key in _video_keys(info):
        path = _path(folder, info["video_path"], video_key=key, **numbers(f"videos/{key}"))
        spans[key] = Span(path, fields[f"videos/{key}/from_timestamp"], fields[f"videos/{key}/to_timestamp"])
    return _path(folder, info["data_path"], **numbers("data")), spans


def _path(folder: Path, template: str, **values: Any) -> Path:
    """Fills in one of info.json's templates. The result cannot lie outside the folder."""
    name = _PLACEHOLDER.sub(lambda match: format(values[match[1]], match[2] or ""), template)
    if name.startswith("/") or ".." in name.split("/"):
        raise InputError(f"{folder / INFO} refers to {name!r:.100}, which is outside the dataset.")
    return files.inside(folder, *name.removeprefix("./").split("/"))
