"""The layout of the JAT dataset: Parquet files for `datasets`, a row for each episode, and a config for each task."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rollpack.collectors.registry import jat_name
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.schema.spaces import Spec, describe
from rollpack.dataset.storage.card import origin_passage, with_hub_metadata
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import import_extra, require
from rollpack.formats.base import ExportFormat
from rollpack.formats.blocks import read_episode_blocks
from rollpack.formats.own_exports import OWN_KEY, description_for

# JAT has no end flags. Under this key, the description lists the lengths at which most episodes were truncated.
TRUNCATED_AT = "truncated_at"
# Under this key, it gives the position in the file and the length of each episode that ended otherwise than most.
EXCEPTIONS = "exceptions"
_ROW_GROUP_BYTES = 2**25
_FILE_BYTES = 2**29
# Arrow spends about this much on holding any table, which is most of the memory of a very short episode.
_OVERHEAD_BYTES_PER_EPISODE = 2**12
_TEST_EVERY = 10
# Of MiniGrid's observation, JAT has the mission as text, and then these as one row of integers.
_MISSION = "observations/mission"
_GRID = ["observations/direction", "observations/image"]


class JatFormat(ExportFormat):
    def check(self, dataset: StoredDataset, name: str) -> None:
        _import("pyarrow.parquet")
        _column_names(dataset.layout)

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        self.write_suite({name: dataset}, path, name)

    def write_suite(self, datasets: dict[str, StoredDataset], path: Path, name: str) -> None:
        """A suite becomes one dataset with several configs."""
        config_names = _config_names(datasets)
        configs, digest_lines = [], []
        for task, dataset in datasets.items():
            config = config_names[task]
            (path / config).mkdir(parents=True)
            reader = ColumnReader.of(dataset)
            splits = _split(len(dataset.episodes))
            for split, rows in splits.items():
                _write_split(reader, rows, path / config, split, dataset.provenance)
            data_files = [{"split": split, "path": f"{config}/{split}-*.parquet"} for split in splits]
            configs.append({"config_name": config, "data_files": data_files})
            digest_lines.append(f"- {config}: `{dataset.digest}`\n")
        provenances = [dataset.provenance for dataset in datasets.values()]
        paragraphs = [
            "# Episodes in the layout of the JAT dataset",
            "Exported with rollpack, which does not clip rewards. The originals' digests:",
            "".join(digest_lines).rstrip(),
            *filter(None, map(origin_passage, provenances)),
        ]
        card = with_hub_metadata("\n\n".join(paragraphs) + "\n", provenances, configs=configs)
        (path / "README.md").write_text(card, "utf-8")


def _import(module: str) -> Any:
    return import_extra(module, "jat", "--to jat")


def _config_names(datasets: dict[str, StoredDataset]) -> dict[str, str]:
    """By task. Tasks that share an environment also get their own names in those of their configs."""
    by_task = {}
    for task, dataset in datasets.items():
        env_id = dataset.provenance.env_id or task
        by_task[task] = jat_name(env_id) or "".join(letter if letter.isalnum() else "-" for letter in env_id.lower())
    all_names = list(by_task.values())
    return {task: name if all_names.count(name) == 1 else f"{name}-{task}" for task, name in by_task.items()}


def _column_names(layout: Layout) -> list[str]:
    observations, actions = _observation_columns(layout), layout.action_space
    is_continuous = isinstance(actions, Spec) and actions.continuous and len(actions.shape) == 1
    is_discrete = isinstance(actions, Spec) and actions.kind == "Discrete"
    require(
        observations and (is_continuous or is_discrete),
        "JAT's columns hold vectors, stacks of four frames, text or MiniGrid's observations, not "
        f"{describe(layout.observation_space)} with actions {describe(actions)}",
    )
    return [*observations, "continuous_actions" if is_continuous else "discrete_actions", "rewards"]


def _observation_columns(layout: Layout) -> list[str]:
    space = layout.observation_space
    if not isinstance(space, Spec):
        is_stacked = any(column.stack for column in layout.columns.values())
        is_minigrid = layout.observation_specs.keys() == {_MISSION, *_GRID} and layout.columns[_MISSION].is_text
        return ["text_observations", "discrete_observations"] if is_minigrid and not is_stacked else []
    if space.kind == "Text":
        return ["text_observations"]
    if space.dtype == np.uint8 and len(space.shape) == 3 and space.shape[0] == 4:
        return ["image_observations"]
    return ["continuous_observations"] if len(space.shape) == 1 else []


def _ends_of(episodes: np.ndarray) -> dict[str, Any]:
    """Says in little space how each of them ended."""
    lengths, groups = np.unique(episodes["length"], return_inverse=True)
    is_mostly_truncated = np.bincount(groups, weights=np.where(episodes["terminated"], -1, 1)) >= 0
    exceptions = np.flatnonzero(is_mostly_truncated[groups] == episodes["terminated"])
    return {
        TRUNCATED_AT: lengths[is_mostly_truncated].tolist(),
        EXCEPTIONS: np.c_[exceptions, episodes["length"][exceptions]].tolist(),
    }


def _split(episode_count: int) -> dict[str, np.ndarray]:
    """Every tenth episode is for testing, so that each source of a mixture is in both splits."""
    rows = np.arange(episode_count)
    is_test = rows % _TEST_EVERY == _TEST_EVERY - 1
    if 1 < episode_count < _TEST_EVERY:
        is_test[-1] = True
    splits = {"train": rows[~is_test], "test": rows[is_test]}
    return {split: own_rows for split, own_rows in splits.items() if len(own_rows)}


def _write_split(reader: ColumnReader, rows: np.ndarray, folder: Path, split: str, provenance: Provenance) -> None:
    parquet = _import("pyarrow.parquet")
    writer = None
    file_number = bytes_in_file = episodes_written = 0
    features = {name: _feature(name, reader.layout) for name in _column_names(reader.layout)}
    # The `datasets` library reads the types of the columns from here.
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    for row_group in _row_groups(reader, rows):
        if writer is None:
            description = description_for(provenance, **_ends_of(reader.table[rows[episodes_written:]]))
            schema = row_group.schema.with_metadata(metadata | {OWN_KEY: description})
            writer = parquet.ParquetWriter(folder / f"{split}-{file_number:05d}.parquet", schema)
        writer.write_table(row_group)
        episodes_written += len(row_group)
        bytes_in_file += row_group.nbytes
        if bytes_in_file >= _FILE_BYTES:
            writer.close()
            writer = None
            file_number += 1
            bytes_in_file = 0
    if writer is not None:
        writer.close()


def _row_groups(reader: ColumnReader, rows: np.ndarray) -> Iterator[Any]:
    arrow = _import("pyarrow")
    column_names = _column_names(reader.layout)
    pending, pending_bytes = [], 0
    for row in rows.tolist():
        cells = [_episode_cell(reader, row, name) for name in column_names]
        episode = arrow.table(cells, column_names)
        pending.append(episode)
        pending_bytes += episode.nbytes + _OVERHEAD_BYTES_PER_EPISODE
        if pending_bytes >= _ROW_GROUP_BYTES or row == rows[-1]:
            yield arrow.concat_tables(pending)
            pending, pending_bytes = [], 0


def _dtype_of(name: str, layout: Layout) -> str:
    """JAT's own floats are float32. Wider ones stay as they are, since rounding would change them."""
    kind = name.partition("_")[0]
    if kind in ("continuous", "rewards"):
        return np.result_type(np.float32, layout.columns[name.rpartition("_")[2]].dtype).name
    return "string" if kind == "text" else "int64"


def _feature(name: str, layout: Layout) -> dict[str, Any]:
    step: dict[str, Any] = {"dtype": _dtype_of(name, layout), "_type": "Value"}
    if name.startswith("continuous") or name == "discrete_observations":
        step = {"feature": step, "_type": "Sequence"}
    elif name == "image_observations":
        step = {"_type": "Image"}
    return {"feature": step, "_type": "Sequence"}


def _episode_cell(reader: ColumnReader, row: int, name: str) -> Any:
    """One of JAT's columns for one episode, as an Arrow array that holds one list."""
    arrow = _import("pyarrow")
    length = int(reader.lengths[row])

    def in_lists_of(size: int, values: Any) -> Any:
        return arrow.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype=np.int32), values)

    if name == "image_observations":
        blocks = read_episode_blocks(reader, "observations", row, length)
        images = [{"bytes": _png(stack), "path": None} for block in blocks for stack in block]
        steps = arrow.array(images, arrow.struct([("bytes", arrow.binary()), ("path", arrow.string())]))
    elif name == "text_observations":
        path = _MISSION if _MISSION in reader.layout.columns else "observations"
        steps = arrow.array(reader.episode(path, row)[:length].tolist(), arrow.string())
    else:
        paths = _GRID if name == "discrete_observations" else [name.rpartition("_")[2]]
        parts = [reader.episode(path, row)[:length].reshape(length, -1) for path in paths]
        numbers = np.concatenate(parts, axis=1).astype(_dtype_of(name, reader.layout))
        steps = arrow.array(numbers.ravel())
        if name not in ("discrete_actions", "rewards"):
            steps = in_lists_of(numbers.shape[1], steps)
    return in_lists_of(length, steps)


def _png(stack: np.ndarray) -> bytes:
    """The four frames, oldest first, are its four channels."""
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(stack.transpose(1, 2, 0))).save(buffer, "PNG")
    return buffer.getvalue()
