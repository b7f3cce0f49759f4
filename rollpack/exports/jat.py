"""The layout of the JAT dataset: Parquet files for `datasets`, a row for each episode, a config for each task."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rollpack.dataset.manifest import Catalog
from rollpack.dataset.spaces import Spec, describe
from rollpack.dataset.store import Store
from rollpack.envs import names
from rollpack.errors import import_extra, require
from rollpack.exports.blocks import blocks, small_store

_GROUP_BYTES, _FILE_BYTES = 2**25, 2**29
_TEST_EVERY = 10


def _config_name(env_id: str) -> str:
    if rom := names.atari_rom(env_id):
        return f"atari-{rom.replace('_', '')}"
    tasks = {task.partition("-")[0]: name.replace("_", "-") for name, task in names.MUJOCO_TASKS.items()}
    return tasks.get(env_id.partition("-")[0]) or "".join(c if c.isalnum() else "-" for c in env_id.lower())


def _column_names(catalog: Catalog) -> tuple[str, str]:
    seen, actions = catalog.header.layout.observation_space, catalog.header.layout.action_space
    stacked = isinstance(seen, Spec) and catalog.header.layout.columns["observations"].stack == 4
    vector = isinstance(seen, Spec) and len(seen.shape) == 1
    continuous = isinstance(actions, Spec) and actions.continuous and len(actions.shape) == 1
    require(
        (stacked or vector) and (continuous or (isinstance(actions, Spec) and actions.kind == "Discrete")),
        f"JAT's columns hold vectors or stacks of four frames, not {describe(seen)} with actions {describe(actions)}",
    )
    return (
        f"{'image' if stacked else 'continuous'}_observations",
        f"{'continuous' if continuous else 'discrete'}_actions",
    )


def check(catalog: Catalog, name: str) -> None:
    import_extra("pyarrow.parquet", "jat", "--to jat")
    _column_names(catalog)


def write(catalog: Catalog, path: Path, name: str) -> None:
    write_suite({name: catalog}, path)


def write_suite(catalogs: dict[str, Catalog], path: Path) -> None:
    configs = {task: _config_name(catalog.header.recipe["env"]["id"]) for task, catalog in catalogs.items()}
    listed = []
    for task, catalog in catalogs.items():
        config = configs[task] if list(configs.values()).count(configs[task]) == 1 else f"{configs[task]}-{task}"
        (path / config).mkdir(parents=True)
        store, rows = small_store(catalog), np.arange(len(catalog.episodes))
        # Every tenth, so that each source of a mixture is in both splits.
        held_out = (rows % _TEST_EVERY == _TEST_EVERY - 1) | ((rows == len(rows) - 1) & (1 < len(rows) < _TEST_EVERY))
        splits = {split: own for split, own in (("train", rows[~held_out]), ("test", rows[held_out])) if len(own)}
        for split, own in splits.items():
            _write_split(store, own, _column_names(catalog), path / config, split)
        listed.append(
            {"config_name": config, "data_files": [{"split": s, "path": f"{config}/{s}-*.parquet"} for s in splits]}
        )
    digests = "".join(
        f"- {each['config_name']}: `{c.digest}`\n" for each, c in zip(listed, catalogs.values(), strict=True)
    )
    (path / "README.md").write_text(
        f"---\nconfigs: {json.dumps(listed)}\n---\n\n# Episodes in the layout of the JAT dataset\n\n"
        f"Collected with rollpack; rewards are not clipped. The originals' digests:\n\n{digests}"
    )


def _write_split(store: Store, rows: np.ndarray, columns: tuple[str, str], folder: Path, split: str) -> None:
    parquet = import_extra("pyarrow.parquet", "jat", "--to jat")
    writer, number, written = None, 0, 0
    for group in _row_groups(store, rows, columns):
        writer = writer or parquet.ParquetWriter(folder / f"{split}-{number:05d}.parquet", group.schema)
        writer.write_table(group)
        if (written := written + group.nbytes) >= _FILE_BYTES:
            writer.close()
            writer, number, written = None, number + 1, 0
    if writer:
        writer.close()


def _row_groups(store: Store, rows: np.ndarray, columns: tuple[str, str]) -> Iterator[Any]:
    arrow = import_extra("pyarrow", "jat", "--to jat")

    def listed(values: Any, size: int) -> Any:
        return arrow.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype=np.int32), values)

    def numbers(values: np.ndarray) -> Any:
        return listed(arrow.array(values.ravel()), values.shape[1]) if values.ndim == 2 else arrow.array(values)

    def feature(name: str) -> dict[str, Any]:
        value = {"dtype": "int64" if name == "discrete_actions" else "float32", "_type": "Value"}
        step = {"feature": value, "_type": "Sequence"} if name.startswith("continuous") else value
        return {"feature": {"_type": "Image"} if name == "image_observations" else step, "_type": "Sequence"}

    metadata = {
        "huggingface": json.dumps({"info": {"features": {name: feature(name) for name in (*columns, "rewards")}}})
    }
    pending, size = [], 0
    for row in rows.tolist():
        length = int(store.lengths[row])
        if columns[0] == "image_observations":
            stacks = (
                stack for block in blocks(store, "observations", np.array([row]), np.array([length])) for stack in block
            )
            image = arrow.struct([("bytes", arrow.binary()), ("path", arrow.string())])
            seen = arrow.array([{"bytes": _png(stack), "path": None} for stack in stacks], image)
        else:
            seen = numbers(store.frames("observations", row)[:-1].astype(np.float32))
        actions = store.frames("actions", row).astype(np.int64 if columns[1] == "discrete_actions" else np.float32)
        cells = seen, numbers(actions), numbers(store.frames("rewards", row).astype(np.float32))
        pending.append(arrow.table([listed(cell, length) for cell in cells], [*columns, "rewards"], metadata=metadata))
        if (size := size + pending[-1].nbytes + 2**12) >= _GROUP_BYTES or row == rows[-1]:
            yield arrow.concat_tables(pending)
            pending, size = [], 0


def _png(stack: np.ndarray) -> bytes:
    """The four frames, oldest first, are its four channels."""
    Image.fromarray(np.ascontiguousarray(stack.transpose(1, 2, 0))).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
