"""Writes a LeRobot dataset in one pass through the episodes, while other threads encode the pictures."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage import episode_metadata, files
from rollpack.dataset.storage.card import origin_passage, with_hub_metadata
from rollpack.dataset.storage.episode_table import FAILED, SUCCEEDED, first_rows
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.formats.lerobot import table_writer, video_writer
from rollpack.formats.lerobot.features import Features
from rollpack.formats.lerobot.listing import DESCRIPTION
from rollpack.formats.lerobot.roles import TASK_CHANGES
from rollpack.formats.lerobot.statistics import EpisodeValues, Statistics, combined
from rollpack.formats.lerobot.table_writer import NUMBERED_FILE, TableFiles
from rollpack.formats.lerobot.video_writer import CLIP_FRAMES, Clip, Encoding, VideoFiles
from rollpack.formats.own_exports import OWN_KEY, description_for, facts_of_episode

VERSION = "v3.0"
_READER_MEMORY = 2**23
_BLOCK_VALUES = 2**19
# The rows of meta/episodes are written once they have this many cells and numbers between them.
_LISTED_VALUES = 2**18
_CELL_VALUES = 8


def write_export(
    datasets: dict[str, StoredDataset], folder: Path, features: Features, rate: Fraction, encoding: Encoding
) -> None:
    """Writes the episodes of all the datasets, which go by task. A dataset that is in no suite has the task ""."""
    (folder / "meta").mkdir(parents=True)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        jobs = _clip_jobs(list(datasets.values()), features, rate, encoding, scratch)
        most_pixels = max((camera.height * camera.width for camera in features.cameras.values()), default=0)
        clips = stack.enter_context(closing(video_writer.encoded_in_order(jobs, most_pixels)))
        writer = _EpisodeWriter(folder, features, rate, clips, stack)
        for task, dataset in datasets.items():
            reader = ColumnReader.of(dataset, _READER_MEMORY)
            for row in range(len(reader.table)):
                writer.add(reader, row, task, dataset.provenance)
        writer.write_listed()
    table_writer.write_tasks(list(writer.tasks), folder / "meta/tasks.parquet")
    totals = {key: {name: each.tolist() for name, each in own.items()} for key, own in writer.totals.items()}
    (folder / "meta/stats.json").write_text(json.dumps(totals, indent=4))
    (folder / "meta/info.json").write_text(json.dumps(_info(writer, features, rate, encoding), indent=4))
    (folder / DESCRIPTION).write_text(_description(datasets, features, rate))
    (folder / files.CARD).write_text(_card(datasets), "utf-8")


def _clip_jobs(
    datasets: list[StoredDataset], features: Features, rate: Fraction, encoding: Encoding, scratch: Path
) -> Iterator[Callable[[], Clip]]:
    """A job for each clip, in the order in which `_EpisodeWriter` takes them."""
    for position, dataset in enumerate(datasets):
        for row, episode in enumerate(dataset.episodes):
            length = int(episode["length"])
            for number, camera in enumerate(features.cameras.values()):
                for first in range(0, length, CLIP_FRAMES):
                    pictures = _pictures(dataset, camera.path, episode, first, min(first + CLIP_FRAMES, length))
                    path = scratch / f"{position}-{row}-{number}-{first}.mp4"
                    yield partial(video_writer.encode_clip, pictures, encoding, rate, path)


def _pictures(dataset: StoredDataset, path: str, episode: np.void, first: int, stop: int) -> Iterator[np.ndarray]:
    """Reads a chunk at a time, since many threads do this at once."""
    column, shard = dataset.layout.columns[path], dataset.shards[episode["shard"]]
    start, chunk_rows = int(first_rows(column, episode)), column.image_chunk or 1
    for step in range(first, stop, chunk_rows):
        yield from shard.read_rows(path, column, start + step, start + min(step + chunk_rows, stop))


class _EpisodeWriter:
    """Adds episodes to the tables and the videos, and keeps the totals."""

    def __init__(self, folder: Path, features: Features, rate: Fraction, clips: Iterator[Clip], stack: ExitStack):
        """The stack closes its files."""
        self.episodes = self.frames = 0
        self.tasks: dict[str, int] = {}
        self.totals: dict[str, Statistics] = {}
        self.forms: dict[str, dict[str, Any]] = {}  # This describes the columns of the tables, as info.json does.
        self._features = features
        self._rate = rate
        self._clips = clips
        self._data = stack.enter_context(closing(TableFiles(folder / "data")))
        self._listing = stack.enter_context(closing(TableFiles(folder / "meta/episodes")))
        self._videos = {
            key: stack.enter_context(closing(VideoFiles(folder / "videos" / key, rate))) for key in features.cameras
        }
        self._listed: list[dict[str, np.ndarray]] = []
        values_per_frame = sum(int(np.prod(field.shape)) for field in features.fields.values())
        self._block_frames = max(1, _BLOCK_VALUES // (values_per_frame + _CELL_VALUES))

    def add(self, reader: ColumnReader, row: int, task: str, provenance: Provenance) -> None:
        entry = reader.table[row]
        length = int(entry["length"])
        metadata = episode_metadata.decode(reader.metadata(row))
        root, _ = provenance.root_of(reader.source_names[entry["source"]])
        text = str(metadata.get(episode_metadata.INSTRUCTION) or task or root.env_name)
        changes = metadata.get(TASK_CHANGES) or [{"step": 0, "value": text}]
        task_indices = np.zeros(length, np.int64)
        for change in changes:
            task_indices[change["step"] :] = self.tasks.setdefault(change["value"], len(self.tasks))
        texts = np.array(list(dict.fromkeys(change["value"] for change in changes)), object)
        listed: dict[str, Any] = {"episode_index": self.episodes, "tasks": texts, "length": length}
        listed |= _under("data", self._data.next_place())
        listed |= {"dataset_from_index": self.frames, "dataset_to_index": self.frames + length}
        statistics = self._write_frames(reader, row, task_indices)
        for key, video in self._videos.items():
            place, statistics[key] = video.add_episode(self._clips, length)
            listed |= _under(f"videos/{key}", place)
        for key, own in statistics.items():
            listed |= _under(f"stats/{key}", own)
            self.totals[key] = combined(self.totals.get(key), own)
        success = {SUCCEEDED: True, FAILED: False}.get(int(entry["success"]))
        facts = facts_of_episode(reader, row, terminated=bool(entry["terminated"]), success=success, task=task or None)
        self._list(listed | {OWN_KEY: np.array(facts, object)})
        self.episodes += 1
        self.frames += length

    def write_listed(self) -> None:
        """Writes the rows of meta/episodes that are waiting."""
        if self._listed:
            columns = {key: np.stack([each[key] for each in self._listed]) for key in self._listed[0]}
            place = _under("meta/episodes", self._listing.next_place())
            self._listing.write(columns | {key: np.full(len(self._listed), value) for key, value in place.items()})
            self._listed.clear()

    def _list(self, cells: dict[str, Any]) -> None:
        row = {key: np.asarray(value) for key, value in cells.items()}
        if self._listed and row["tasks"].shape != self._listed[0]["tasks"].shape:
            self.write_listed()  # The rows that are written together form arrays.
        self._listed.append(row)
        if len(self._listed) * sum(cell.size + _CELL_VALUES for cell in row.values()) >= _LISTED_VALUES:
            self.write_listed()

    def _write_frames(self, reader: ColumnReader, row: int, task_indices: np.ndarray) -> dict[str, Statistics]:
        length = int(reader.lengths[row])
        seen: dict[str, EpisodeValues] = {}
        for first in range(0, length, self._block_frames):
            steps = np.arange(first, min(first + self._block_frames, length))
            columns = self._columns(reader, row, steps) | {"task_index": task_indices[steps]}
            self._data.write(columns)
            for key, values in columns.items():
                shape, is_text = values.shape[1:] or (1,), values.dtype.kind not in "biuf"
                if key not in self.forms:
                    dtype = "string" if is_text else values.dtype.name
                    self.forms[key] = {"dtype": dtype, "shape": shape, "names": self._features.names.get(key)}
                if not is_text:
                    seen.setdefault(key, EpisodeValues(length, shape)).add(values)
        return {key: values.statistics() for key, values in seen.items()}

    def _columns(self, reader: ColumnReader, row: int, steps: np.ndarray) -> dict[str, np.ndarray]:
        entry, rows = reader.table[row], np.array([row])
        columns = {}
        for key, field in self._features.fields.items():
            values = reader.gather(field.path, rows, steps)
            if field.dtype.kind != "S":
                values = values.astype(field.dtype, copy=False)
            columns[key] = values.ravel() if field.shape == (1,) else values
        for key, parts in self._features.repeats.items():
            columns[key] = _side_by_side([columns[part] for part in parts])
        is_last = steps == entry["length"] - 1
        if self._features.has_done:
            columns["next.done"] = is_last
        if self._features.success_path:
            columns["next.success"] = reader.gather(self._features.success_path, rows, steps).ravel() > 0
        elif self._features.has_success:
            columns["next.success"] = is_last & (entry["success"] == SUCCEEDED)
        return columns | {
            "timestamp": video_writer.timestamps(steps, self._rate),
            "frame_index": steps,
            "episode_index": np.full(len(steps), self.episodes),
            "index": self.frames + steps,
        }


def _side_by_side(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.column_stack(parts).astype(np.float32)


def _under(prefix: str, cells: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in cells.items()}


def _info(writer: _EpisodeWriter, features: Features, rate: Fraction, encoding: Encoding) -> dict[str, Any]:
    fps = rate.numerator if rate.denominator == 1 else float(rate)
    videos = {
        key: {
            "dtype": "video",
            "shape": (camera.height, camera.width, 3),
            "names": ["height", "width", "channels"],
            "info": encoding.description(camera.height, camera.width, fps),
        }
        for key, camera in features.cameras.items()
    }
    return {
        "codebase_version": VERSION,
        "robot_type": features.robot_type,
        "total_episodes": writer.episodes,
        "total_frames": writer.frames,
        "total_tasks": len(writer.tasks),
        "chunks_size": table_writer.FILES_PER_CHUNK,
        "data_files_size_in_mb": table_writer.TABLE_MEGABYTES,
        "video_files_size_in_mb": video_writer.VIDEO_MEGABYTES,
        "fps": fps,
        "splits": {"train": f"0:{writer.episodes}"},
        "data_path": f"data/{NUMBERED_FILE}.parquet",
        "video_path": f"videos/{{video_key}}/{NUMBERED_FILE}.mp4" if videos else None,
        "features": videos | writer.forms,
    }


def _description(datasets: dict[str, StoredDataset], features: Features, rate: Fraction) -> str:
    """rollpack's own description, which also says what column each feature was."""
    ancestors = tuple(ancestor for dataset in datasets.values() for ancestor in dataset.ancestors)
    columns = {key: feature.path for key, feature in (features.cameras | features.fields).items()}
    if features.success_path:
        columns["next.success"] = features.success_path
    return description_for(
        Provenance({}, ancestors=ancestors),
        columns=columns | dict.fromkeys(features.repeats, ""),
        frame_rate=float(rate),
    )


def _card(datasets: dict[str, StoredDataset]) -> str:
    provenances = [dataset.provenance for dataset in datasets.values()]
    paragraphs = [
        "# Episodes in LeRobot's format",
        "Exported with rollpack. `meta/info.json` lists the features. The originals' digests:",
        "\n".join(f"- {task or each.provenance.env_name}: `{each.digest}`" for task, each in datasets.items()),
        *filter(None, map(origin_passage, provenances)),
    ]
    return with_hub_metadata(
        "\n\n".join(paragraphs) + "\n",
        provenances,
        task_categories=["robotics"],
        tags=["LeRobot", "rollpack"],
        configs=[{"config_name": "default", "data_files": "data/*/*.parquet"}],
    )
