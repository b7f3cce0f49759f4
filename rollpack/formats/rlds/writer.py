"""RLDS, written through TensorFlow Datasets. An episode of T actions has T+1 steps, or T if it is open-ended."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.dataset.reading.column_names import column_tree
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.dataset.storage.episode_table import is_open_ended
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.formats.base import ExportFormat
from rollpack.formats.own_exports import OWN_KEY, description_for, facts_of_episode, summary_of
from rollpack.formats.rlds.library import tensorflow, tensorflow_datasets

# Each file holds about this much, counted before compression.
_FILE_BYTES = 2**30
_NAMED_BY_RLDS = ("observations", "actions", "rewards", "terminations", "truncations")


class RldsFormat(ExportFormat):
    def check(self, dataset: StoredDataset, name: str) -> None:
        tensorflow_datasets()

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        tfds, reader = tensorflow_datasets(), ColumnReader.of(dataset)
        plain_name = re.sub(r"\W", "_", name.rpartition("/")[2].lower(), flags=re.ASCII)
        identity = tfds.core.DatasetIdentity(
            name=f"rollpack_{plain_name}",
            version=tfds.core.Version("1.0.0"),
            data_dir=str(path),
            module_name="rollpack",
        )
        info = tfds.core.DatasetInfo(
            builder=identity, features=_features(tfds, dataset.layout), description=summary_of(dataset)
        )
        path.mkdir()
        (path / f"{OWN_KEY}.json").write_text(description_for(dataset.provenance))
        step_bytes = sum(column.stacked_row_bytes for column in dataset.layout.columns.values())
        episodes_per_file = max(1, int(_FILE_BYTES / step_bytes / reader.lengths.mean()))
        writer = tfds.core.SequentialWriter(info, episodes_per_file)
        try:
            _write_episodes(writer, reader)
        except tensorflow().errors.OpError as error:
            # TensorFlow has errors of its own for a failed write. Their text is the file, a semicolon and the cause.
            raise OSError(error.message.rpartition("; ")[2]) from error


def _write_episodes(writer: Any, reader: ColumnReader) -> None:
    writer.initialize_splits(["train"])
    for row, entry in enumerate(reader.table):
        facts = {"episode_id": entry["id"], "seed": entry["seed"], "source": reader.source_names[entry["source"]]}
        facts[OWN_KEY] = facts_of_episode(reader, row)
        writer.add_examples({"train": [{"steps": _steps(reader, row), **facts}]})
    writer.close_all()


def _map_columns_to_dicts(space: Space, root: str, function: Callable[[str, Spec], Any]) -> Any:
    """Like `spaces.map_columns`, but TFDS has no tuples, so their positions become keys."""
    return trees.fold(
        space,
        lambda keys, spec: function(spaces.column_path(root, keys), spec),
        on_dict=lambda children: {spaces.path_part(key): child for key, child in children.items()},
        on_sequence=lambda children: {str(position): child for position, child in enumerate(children)},
    )


def _map_other_columns(layout: Layout, function: Callable[[str], Any]) -> Any:
    """The columns that RLDS has no name for keep their own. Infos are nested, as their paths say."""
    others = {name: paths for name, paths in column_tree(layout).items() if paths and name not in _NAMED_BY_RLDS}
    return trees.fold(
        others,
        lambda _keys, path: function(path),
        on_dict=lambda children: {spaces.path_part(key): child for key, child in children.items()},
    )


def _features(tfds: Any, layout: Layout) -> Any:
    def tensor(path: str, _spec: Spec | None = None) -> Any:
        column = layout.columns[path]
        shape = column.stacked_shape
        if column.is_text:
            return tfds.features.Tensor(shape=shape, dtype=np.str_) if shape else tfds.features.Text()
        # Without an encoding, TFDS would store each pixel as an int64, and float64 as float32.
        if column.holds_images:
            encoding = "zlib"
        elif column.dtype == np.float64:
            encoding = "bytes"
        else:
            encoding = "none"
        return tfds.features.Tensor(shape=shape, dtype=column.dtype.type, encoding=encoding)

    step = {
        "observation": _map_columns_to_dicts(layout.observation_space, "observations", tensor),
        "action": _map_columns_to_dicts(layout.action_space, "actions", tensor),
        "reward": tensor("rewards"),
        "discount": np.float32,
        "is_first": np.bool_,
        "is_last": np.bool_,
        "is_terminal": np.bool_,
        **_map_other_columns(layout, tensor),
    }
    episode = {"steps": tfds.features.Dataset(step), "episode_id": np.int64, "seed": np.int64, "source": np.str_}
    return tfds.features.FeaturesDict(episode | {OWN_KEY: np.str_})


def _steps(reader: ColumnReader, row: int) -> dict[str, Any]:
    """The last step holds the final observation. What a column has no row for there means nothing, and is zero."""
    layout = reader.layout
    # RLDS allows a meaningless final observation only in a terminal step. Otherwise the last action ends the episode.
    count = reader.lengths[row] + (0 if is_open_ended(reader.table[row]) else 1)

    def with_zero_row(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, np.zeros_like(values[:1])])[:count]

    def read(path: str, _spec: Spec | None = None) -> np.ndarray:
        values = reader.episode(path, row)
        return values[:count] if layout.columns[path].extra_row else with_zero_row(values)

    steps = np.arange(count)
    is_last = steps == steps[-1]
    return {
        "observation": _map_columns_to_dicts(layout.observation_space, "observations", read),
        "action": _map_columns_to_dicts(layout.action_space, "actions", read),
        "reward": read("rewards"),
        "discount": with_zero_row((~reader.episode("terminations", row)).astype(np.float32)),
        "is_first": steps == 0,
        "is_last": is_last,
        "is_terminal": is_last & reader.table["terminated"][row],
        **_map_other_columns(layout, read),
    }
