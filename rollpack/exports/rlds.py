"""RLDS, written through TensorFlow Datasets. An episode of T actions has T+1 steps."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.manifest import Catalog
from rollpack.dataset.spaces import Space, Spec
from rollpack.dataset.store import Store
from rollpack.errors import import_extra
from rollpack.exports.blocks import small_store

_FILE_BYTES = 2**30  # of raw observations


def _library() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.getLogger("absl").setLevel(logging.ERROR)
    import_extra("tensorflow", "rlds", "--to rlds")
    library = import_extra("tensorflow_datasets", "rlds", "--to rlds")
    # Some versions ask Google's servers whether they have a dataset of this name, and have no public switch for that.
    library.core.utils.gcs_utils._is_gcs_disabled = True
    return library


def check(catalog: Catalog, name: str) -> None:
    _library()


def _keyed(space: Space, path: str, leaf: Callable[[str, Spec], Any]) -> Any:
    """TFDS has no tuples, so their positions become keys."""
    if isinstance(space, Spec):
        return leaf(path, space)
    children = {
        spaces.path_part(str(key)): child
        for key, child in (space.items() if isinstance(space, dict) else enumerate(space))
    }
    return {key: _keyed(child, f"{path}/{key}", leaf) for key, child in children.items()}


def write(catalog: Catalog, path: Path, name: str) -> None:
    tfds, store, layout = _library(), small_store(catalog), catalog.header.layout

    def tensor(column: str, spec: Spec) -> Any:
        # Left alone, TFDS would store float64 as float32, and a pixel as an int64.
        encoding = "zlib" if layout.columns[column].image_chunk else "bytes" if spec.dtype == np.float64 else "none"
        return tfds.features.Tensor(shape=spec.shape, dtype=spec.dtype.type, encoding=encoding)

    step = {
        "observation": _keyed(layout.observation_space, "observations", tensor),
        "action": _keyed(layout.action_space, "actions", tensor),
        "reward": tensor("rewards", Spec((), layout.columns["rewards"].dtype)),
        "discount": np.float32,
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], np.bool_),
    }
    episode = {"steps": tfds.features.Dataset(step), "episode_id": np.int64, "seed": np.int64, "source": np.str_}
    label = "rollpack_" + re.sub(r"\W", "_", name.rpartition("/")[2].lower(), flags=re.ASCII)
    identity = tfds.core.DatasetIdentity(
        name=label, version=tfds.core.Version("1.0.0"), data_dir=str(path), module_name="rollpack"
    )
    description = f"Collected with rollpack. The original's digest is {catalog.digest}."
    info = tfds.core.DatasetInfo(
        builder=identity, features=tfds.features.FeaturesDict(episode), description=description
    )
    path.mkdir()
    step_bytes = sum(column.row_bytes * (column.stack or 1) for column in layout.columns.values())
    writer = tfds.core.SequentialWriter(info, max(1, int(_FILE_BYTES / step_bytes / store.lengths.mean())))
    writer.initialize_splits(["train"])
    for row, entry in enumerate(store.table):
        facts = {"episode_id": entry["id"], "seed": entry["seed"], "source": store.sources[entry["source"]]}
        writer.add_examples({"train": [{"steps": _steps(store, row), **facts}]})
    writer.close_all()


def _steps(store: Store, row: int) -> dict[str, Any]:
    """The last step holds the final observation; its action, reward and discount mean nothing, and are zero."""

    def padded(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, np.zeros_like(values[:1])])

    steps, layout = np.arange(store.lengths[row] + 1), store.layout
    return {
        "observation": _keyed(layout.observation_space, "observations", lambda path, _: store.episode(path, row)),
        "action": _keyed(layout.action_space, "actions", lambda path, _: padded(store.episode(path, row))),
        "reward": padded(store.episode("rewards", row)),
        "discount": padded((~store.episode("terminations", row)).astype(np.float32)),
        "is_first": steps == 0,
        "is_last": steps == steps[-1],
        "is_terminal": (steps == steps[-1]) & store.table["terminated"][row],
    }
