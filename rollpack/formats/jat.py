"""The layout of the JAT dataset: Parquet files for `datasets`, with a row for each episode and a config for each task.

A row has no final observation, and does not say how its episode ended.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rollpack.collectors.registry import jat_name, task_called_by_jat
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import DEFAULT_SOURCE, Provenance
from rollpack.dataset.schema.spaces import Spec, describe
from rollpack.dataset.storage import files
from rollpack.dataset.storage.card import origin_passage, with_hub_metadata
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import InputError, import_extra, require
from rollpack.formats.base import DatasetFormat
from rollpack.formats.blocks import read_episode_blocks
from rollpack.formats.foreign import rows
from rollpack.formats.foreign.cards import license_in
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, ReadContext, naming_faults
from rollpack.formats.own_exports import OWN_KEY, description_for, origin_of_own_export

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


class JatFormat(DatasetFormat):
    """A folder of Parquet files for each config. An import takes one config at a time."""

    file_pattern = r"([^/]+/)?[^/]+\.parquet"
    needs_rewards = True

    @staticmethod
    def find(path: Path) -> ForeignDataset | None:
        """The config at `path`, which is one Parquet file or a folder of them."""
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

        def episodes(context: ReadContext) -> Iterator[ForeignEpisode]:
            for each in sorted(paths, key=lambda each: (not each.name.startswith("train"), each.name)):
                with naming_faults(path, each.name), _opened(each) as file:
                    is_truncated = _stated_rule(file) or _rule_of_task(path, context)
                    yield from _episodes(path, each.name, file, is_truncated)

        return ForeignDataset(str(path), episodes, origin, env_id)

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
            for split, own_rows in splits.items():
                _write_split(reader, own_rows, path / config, split, dataset.provenance)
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


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _opened(path: Path) -> Any:
    parquet = import_extra("pyarrow.parquet", "jat", "Reading Parquet")
    # Without a buffer's size, a whole row group would be read at once.
    return parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def _license_for(folder: Path) -> str:
    """The licence in the card of the repository that a config lies in."""
    for card in (folder / files.CARD, folder.parent / files.CARD):
        if card.is_file():
            return license_in(card)
    return ""


def _stated_rule(file: Any) -> _Rule | None:
    """The rule for truncations that a file states. Only rollpack's own export has one."""
    description = json.loads((file.schema_arrow.metadata or {}).get(OWN_KEY.encode(), "{}"))
    if TRUNCATED_AT not in description:
        return None
    lengths, exceptions = set(description[TRUNCATED_AT]), set(map(tuple, description.get(EXCEPTIONS, ())))
    return lambda position, rewards: (len(rewards) in lengths) != ((position, len(rewards)) in exceptions)


def _rule_of_task(path: Path, context: ReadContext) -> _Rule:
    env_id = str(context.env_id).lower()
    if env_id.startswith("metaworld"):
        context.notes.add(_ALL_TRUNCATED)
        return lambda _position, _rewards: True
    if env_id.startswith("babyai"):  # Its time limit differs from one episode to the next.
        context.notes.add(_BY_REWARD)
        return lambda _position, rewards: not rewards[-1:].any()
    limit = context.time_limit
    if not limit:
        raise InputError(
            f"{path} does not say which of its episodes terminated, and which met a time limit. Give the time limit, "
            "with --env or --max-episode-steps. If the task has none, give one that no episode reaches."
        )
    context.notes.add(_BY_LENGTH.format(limit=limit))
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
            by_kind[root][kind] = _pictures(cell, column) if kind == "image" else rows.from_arrow(cell, column)
    if "rewards" not in cells:
        raise ValueError("lacks rewards")
    rewards = rows.from_arrow(cells["rewards"], "rewards")
    observations, actions = (_unless_single(by_kind[root]) for root in ("observations", "actions"))
    return ForeignEpisode(name, _as_minigrid(observations), actions, rewards)


def _unless_single(arrays: dict[str, Any]) -> Any:
    return next(iter(arrays.values())) if len(arrays) == 1 else arrays


def _pictures(cell: Any, column: str) -> Any:
    def decode(picture: Any) -> np.ndarray:
        pixels = rows.decode_picture(picture["bytes"].as_py())
        # Four channels are a stack of four frames, oldest first.
        return pixels.transpose(2, 0, 1) if pixels.shape[2:] == (4,) else pixels

    return rows.decoded(cell, decode, column)


def _as_minigrid(observations: Any) -> Any:
    """Splits BabyAI's row of integers into the direction and the image, as the environment gives them."""
    if not isinstance(observations, dict) or observations.keys() != {"text", "discrete"}:
        return observations
    numbers = observations["discrete"]
    if numbers.shape[1:] != (1 + np.prod(_GRID_SHAPE),):
        return observations
    image = numbers[:, 1:].reshape(-1, *_GRID_SHAPE)
    return {"direction": numbers[:, 0], "image": image, "mission": observations["text"]}


def _import(module: str) -> Any:
    return import_extra(module, "jat", "--to jat")


def _config_names(datasets: dict[str, StoredDataset]) -> dict[str, str]:
    """The name of each task's config. Tasks that share an environment get their own names added."""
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
    """The rows of each split. Every tenth is for testing, so that each source of a mixture is in both."""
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
    """The dtype of one of JAT's columns. Floats wider than float32 stay so, since rounding would change them."""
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
    """A stack as a PNG. The four frames, oldest first, are its four channels."""
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(stack.transpose(1, 2, 0))).save(buffer, "PNG")
    return buffer.getvalue()
