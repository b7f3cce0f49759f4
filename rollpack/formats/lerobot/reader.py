"""Reads LeRobot's datasets. A frame has an action, so T frames make T steps, and there is no final observation."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.common.documents import read_bytes, read_json
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import DEFAULT_SOURCE
from rollpack.dataset.schema.spaces import column_keys, column_path
from rollpack.dataset.storage import files
from rollpack.dataset.storage.episode_metadata import INSTRUCTION
from rollpack.errors import require
from rollpack.formats.foreign import cards, rows
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, ReadContext, naming_faults
from rollpack.formats.foreign.rows import LazyRows, Rows
from rollpack.formats.lerobot import listing
from rollpack.formats.lerobot.listing import ListedEpisode
from rollpack.formats.lerobot.roles import POSITIONS, TASK_CHANGES, paths_of
from rollpack.formats.lerobot.table_reader import Table, require_file, tables_in
from rollpack.formats.lerobot.video_reader import Video
from rollpack.formats.own_exports import OWN_KEY, origin_of_own_export, restore_facts, take_variation

_EARLY_FLAGS = "In EPISODES, {key} is set before the last frame too. Every frame is kept, and the metadata lists those."
_SEVERAL_TASKS = "The task changes during EPISODES. The instruction is the first, and the metadata has all."
_ONLY_CAMERAS = "The source has no state, so its cameras are the observations."
_NOT_RGB = "{key} has pictures that are not RGB, so it is among the infos."
_RECORDS = "{key} is no array, so the metadata has the steps at which it changes."


def find_dataset(path: Path) -> ForeignDataset | None:
    """The dataset in this folder, or None if it is not one of LeRobot's."""
    info = listing.read_info(path)
    if info is None:
        return None
    card = files.inside(path, files.CARD)
    robot = f" The robot is {info['robot_type']}." if info.get("robot_type") else ""
    origin = Origin(
        f"Imported from {path.absolute().name}, in LeRobot's format {info['codebase_version']}.{robot}",
        license=cards.license_in(card),
        citation=cards.citation_in(card),
        frame_rate=float(info["fps"]),
    )
    stated_paths = {}
    description = files.inside(path, *listing.DESCRIPTION.split("/"))
    if description.is_file():
        origin = origin_of_own_export(read_bytes(description), origin)
        stated_paths = read_json(description).get("columns", {})
    features = info["features"]
    camera_keys = [key for key, feature in features.items() if feature["dtype"] in ("video", "image")]
    paths = paths_of(features, camera_keys, stated_paths)
    has_actions = any(each.startswith("actions") for each in paths.values())
    require(has_actions, f"{path} has no feature called action, and rollpack stores no steps without actions")
    names = {column: {"key": key, "names": features[key].get("names")} for key, column in paths.items()}
    origin = replace(origin, lerobot={"robot_type": info.get("robot_type"), "features": names})

    def episodes(context: ReadContext) -> Iterator[ForeignEpisode]:
        with closing(_Reader(path, info, stated_paths, context)) as reader:
            yield from reader.episodes()

    return ForeignDataset(str(path), episodes, origin, origin.environment.get("id"))


class _Reader:
    """One pass through a dataset. It keeps the latest table and videos open, since the next episode may share them."""

    def __init__(self, folder: Path, info: dict[str, Any], stated_paths: dict[str, str], context: ReadContext) -> None:
        self._folder = folder
        self._info = info
        self._features: dict[str, dict[str, Any]] = info["features"]
        self._stated_paths = stated_paths
        self._context = context
        self._listed = listing.read_episodes(folder, info)
        self._tasks = listing.read_tasks(folder, info) if self._listed else {}
        self._ends_of_videos = _ends_of_videos(self._listed)
        self._table: Table | None = None
        self._true_tables: dict[int, Path] = {}  # It is filled once an episode is not where meta/ says.
        self._videos: dict[str, Video] = {}

    def close(self) -> None:
        for video in self._videos.values():
            video.close()

    def episodes(self) -> Iterator[ForeignEpisode]:
        # Decoding may take hours, which should not pass before an unfinished download is noticed.
        for listed in self._listed:
            with naming_faults(self._folder, f"episode {listed.index}"):
                for span in listed.spans.values():
                    require_file(span.path)
        for listed in self._listed:
            with naming_faults(self._folder, f"episode {listed.index}"):
                episode = self._episode(listed)
            yield episode

    def _episode(self, listed: ListedEpisode) -> ForeignEpisode:
        table = self._table_of(listed)
        own_rows = table.episodes[listed.index]
        records = [key for key in table.column_names if key not in listed.spans and table.holds_records(key)]
        arrays = {key: table.array(key, own_rows) for key in table.column_names if key not in [*listed.spans, *records]}
        timestamps = self._timestamps(arrays, listed.length)
        arrays |= {key: self._frames(listed, key, timestamps) for key in listed.spans}
        picture_keys = [key for key in arrays if key in listed.spans or table.holds_pictures(key)]
        self._require_features([*arrays, *records])
        paths = self._paths(arrays, picture_keys)
        parts = self._nested(arrays, paths)
        episode = ForeignEpisode(
            f"episode {listed.index}",
            parts.get("observations"),
            parts.get("actions"),
            parts.get("rewards"),
            log_probs=parts.get("log_probs"),
            pixels=parts.get("pixels"),
            sim_state=parts.get("sim_state"),
            infos=parts.get("infos", {}),
            source=listing.split_of(listed.index, self._info) or DEFAULT_SOURCE,
            metadata={"episode_index": listed.index, **listed.more},
        )
        take_variation(episode, parts)
        self._add_ending(episode, arrays, paths, listed.length)
        if listed.more.get(OWN_KEY):
            _restore_own_facts(episode, listed.more[OWN_KEY])
        if "task_index" in arrays:
            self._add_tasks(episode, _whole(arrays, "task_index"))
        if not np.allclose(timestamps, np.arange(listed.length) / self._info["fps"], rtol=1e-6, atol=1e-4):
            episode.metadata["timestamps"] = timestamps
        for key in records:
            self._context.notes.add(_RECORDS.format(key=key))
            episode.metadata[key] = table.changes(key, own_rows)
        return episode

    def _table_of(self, listed: ListedEpisode) -> Table:
        path = self._true_tables.get(listed.index, listed.table)
        if self._table is None or self._table.path != path:
            self._table = Table(path)
        count = len(self._table.episodes.get(listed.index, ()))
        if not count and not self._true_tables and self._info["codebase_version"] == "v3.0":
            # LeRobot reads all the tables as one, so it never notices if meta/ names the wrong one.
            paths = tables_in(self._folder, "data")
            self._true_tables = {index: each for each in paths for index in Table(each).episodes}
            if listed.index in self._true_tables:
                return self._table_of(listed)
        if count != listed.length or not count:
            raise ValueError(f"has {count:,} rows in {path}, where meta/ gives its length as {listed.length}")
        return self._table

    def _timestamps(self, arrays: dict[str, Rows], length: int) -> np.ndarray:
        if "frame_index" in arrays and (np.diff(_whole(arrays, "frame_index")) <= 0).any():
            raise ValueError("has rows that are not in the order of their frame_index")
        return _whole(arrays, "timestamp") if "timestamp" in arrays else np.arange(length) / self._info["fps"]

    def _frames(self, listed: ListedEpisode, key: str, timestamps: np.ndarray) -> LazyRows:
        span = listed.spans[key]
        if key in self._videos and self._videos[key].path != span.path:
            self._videos.pop(key).close()
        if key not in self._videos:
            self._videos[key] = Video(span.path, self._features[key], self._info["fps"])
        return self._videos[key].frames(span, timestamps, (span.path, listed.index) in self._ends_of_videos)

    def _require_features(self, keys: list[str]) -> None:
        for key in self._features:
            if key not in keys and key not in POSITIONS:
                raise ValueError(f"lacks {key}, which is one of the dataset's features")

    def _paths(self, arrays: dict[str, Rows], picture_keys: list[str]) -> dict[str, str]:
        """The column of each feature. Only the pictures themselves show for certain which of them are RGB."""
        cameras = [key for key in picture_keys if arrays[key].dtype == np.uint8 and arrays[key].shape[3:] == (3,)]
        others = {key: column_path("infos", (key,)) for key in picture_keys if key not in cameras}
        for key in others:
            self._context.notes.add(_NOT_RGB.format(key=key))
        paths = paths_of(arrays, cameras, self._stated_paths | others)
        if not self._stated_paths and any(paths[key].startswith("observations") for key in cameras):
            self._context.notes.add(_ONLY_CAMERAS)
        return paths

    def _nested(self, arrays: dict[str, Rows], paths: dict[str, str]) -> dict[str, Any]:
        """The arrays in dicts within dicts, as their columns' paths say."""
        by_keys: dict[trees.Keys, Rows] = {}
        for key, path in paths.items():
            is_of_a_space = path.startswith(("observations", "actions"))
            is_short_vector = is_of_a_space and self._features.get(key, {}).get("shape") == [1]
            by_keys[column_keys(path)] = _as_vectors(arrays[key]) if is_short_vector else arrays[key]
        return trees.nested(by_keys)

    def _add_ending(self, episode: ForeignEpisode, arrays: dict[str, Rows], paths: dict[str, str], length: int) -> None:
        """Sets the flags of the last step. Some datasets, such as PushT, set them at the step before too."""
        keys = {path: key for key, path in paths.items()}

        def last_flag(key: str | None) -> bool:
            if key is None:
                return False
            flags = _whole(arrays, key)
            if flags[:-1].any():
                self._context.notes.add(_EARLY_FLAGS.format(key=key))
                episode.metadata[key] = np.flatnonzero(flags)
            return bool(flags[-1])

        is_done, is_truncated = last_flag(keys.get("terminations")), last_flag(keys.get("truncations"))
        if self._context.time_limit and "truncations" not in keys:
            is_truncated = length >= self._context.time_limit
        is_last = np.arange(length) == length - 1
        episode.terminations, episode.truncations = is_last & (is_done and not is_truncated), is_last & is_truncated

    def _add_tasks(self, episode: ForeignEpisode, indices: np.ndarray) -> None:
        starts = [0, *(np.flatnonzero(np.diff(indices)) + 1).tolist()]
        unknown = set(indices[starts].tolist()) - self._tasks.keys()
        if unknown:
            raise ValueError(f"has the task_index {min(unknown)}, which is not among the dataset's tasks")
        if self._tasks[indices[0]]:
            episode.metadata[INSTRUCTION] = self._tasks[indices[0]]
        if len(starts) > 1:
            self._context.notes.add(_SEVERAL_TASKS)
            episode.metadata[TASK_CHANGES] = [{"step": step, "value": self._tasks[indices[step]]} for step in starts]


def _restore_own_facts(episode: ForeignEpisode, text: bytes) -> None:
    """rollpack's own export says how each episode ended, and which task of a suite it is from."""
    facts = json.loads(text)
    episode.terminations[-1], episode.truncations[-1] = facts["terminated"], facts["truncated"]
    restore_facts(episode, text)
    if facts.get("task"):
        episode.source = facts["task"] if episode.source == DEFAULT_SOURCE else f"{facts['task']}/{episode.source}"


def _ends_of_videos(listed: list[ListedEpisode]) -> set[tuple[Path, int]]:
    """Each video with the episode that it must end with. A frame too many, anywhere in a video, shows only there.

    A video is left out if the episode after its last has been deleted, since that one's frames may still be in it.
    """
    indices = {episode.index for episode in listed}
    spans = sorted((span.start, span.path, episode.index) for episode in listed for span in episode.spans.values())
    last = {path: index for _, path, index in spans}
    return {(path, index) for path, index in last.items() if index + 1 in indices or index == listed[-1].index}


def _whole(arrays: dict[str, Rows], key: str) -> np.ndarray:
    """A feature that has one number for each frame."""
    values = rows.read(arrays[key], 0, len(arrays[key]), key)
    if values.size != len(values) or values.dtype.kind not in "biuf":
        raise ValueError(f"has {key} as {values.dtype}{list(values.shape)}, and not as one number for each step")
    return values.ravel()


def _as_vectors(values: Rows) -> Rows:
    """A vector of one float is stored as a plain number. An integer stays so, since it may be a discrete action."""
    if values.shape[1:] or values.dtype.kind != "f":
        return values
    return LazyRows((len(values), 1), values.dtype, lambda start, stop: values[start:stop][:, None])
