"""Minari's HDF5 storage. It is written directly, as Minari's own writer holds whole episodes and does not compress."""

import itertools
import json
import logging
import os
import re
import string
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.collectors.base import shaping_of
from rollpack.collectors.families import registry
from rollpack.common import trees
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.schema.spaces import Space, Spec
from rollpack.dataset.storage import hdf5_on_disk
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.shaping import Shaping
from rollpack.errors import require
from rollpack.formats.base import ExportFormat
from rollpack.formats.blocks import read_episode_blocks, write_blocks
from rollpack.recipes.schema import Recipe

log = logging.getLogger(__name__)

_STORAGE_VERSION = "0.5.3"


class MinariFormat(ExportFormat):
    task_suffix = "-v0"

    def name_of(self, target: Path) -> str:
        """Under Minari's data path, the folders that lead to a dataset are its namespace, and part of its name."""
        root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
        place = target.resolve()
        return place.relative_to(root).as_posix() if place.parent.is_relative_to(root) else target.name

    def check(self, dataset: StoredDataset, name: str) -> None:
        require(re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name), f"Minari needs a name like hopper-v0, not {name}")
        paths = [path for path in dataset.layout.columns if not path.startswith("infos/")]
        require(not any("%" in path for path in paths), "Minari cannot store a Dict key with / or % in it")

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        reader = ColumnReader.of(dataset)
        main_names = _main_column_names(dataset.layout)
        data_folder = path / "data"
        data_folder.mkdir(parents=True)
        data_file = data_folder / "main_data.hdf5"
        with hdf5_on_disk.writing(data_file, track_order=True) as file:
            for row in range(len(reader.table)):
                _write_episode(reader, row, file, main_names)
        (data_folder / "metadata.json").write_text(json.dumps(_metadata(dataset, name, data_file.stat().st_size)))


def _main_column_names(layout: Layout) -> dict[str, str]:
    """Minari's name for each column that it has a place for, by path. All other columns go into its infos."""
    names = {path: path for path in ("rewards", "terminations", "truncations")}
    for root, space in (("observations", layout.observation_space), ("actions", layout.action_space)):
        for path, keys in spaces.keys_by_path(space, root).items():
            parts = [f"_index_{key}" if isinstance(key, int) else key for key in keys]
            names[path] = "/".join([root, *parts])
    return names


def _write_episode(reader: ColumnReader, row: int, file: hdf5_on_disk.GrowingFile, main_names: dict[str, str]) -> None:
    group = file.root.create_group(f"episode_{row}")
    entry = reader.table[row]
    length = int(entry["length"])
    rewards = reader.as_stored("rewards", row).astype(np.float64)
    group.attrs.update(
        {
            "id": row,
            "seed": entry["seed"],
            "total_steps": length,
            "source": reader.source_names[entry["source"]],
            "rewards_sum": rewards.sum(),
            "rewards_mean": rewards.mean(),
            "rewards_std": rewards.std(),
            "rewards_min": rewards.min(),
            "rewards_max": rewards.max(),
        }
    )
    for path, column in reader.layout.columns.items():
        rows = column.row_count(length)
        blocks = file.watching(read_episode_blocks(reader, path, row, rows))
        if path not in main_names and not column.extra_row:
            # Minari's infos begin with that of the reset. rollpack does not store it, so a null row stands for it.
            null_row = column.nulls(1).astype(str) if column.is_text else column.nulls(1)
            blocks = itertools.chain([null_row], blocks)
            rows += 1
        write_blocks(group, main_names.get(path, "infos/" + path.removeprefix("infos/")), column, rows, blocks)


def _metadata(dataset: StoredDataset, name: str, size: int) -> dict[str, Any]:
    provenance, totals = dataset.provenance, dataset.totals()
    metadata = {
        "dataset_id": name,
        "total_episodes": totals.episodes,
        "total_steps": totals.steps,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "observation_space": json.dumps(_space_json(dataset.layout.observation_space)),
        "action_space": json.dumps(_space_json(dataset.layout.action_space)),
        "dataset_size": round(size / 1e6, 1),
        "description": f"Collected with rollpack in {provenance.env_name}. The original's digest is {dataset.digest}.",
        "minari_version": _STORAGE_VERSION,
    }
    env_spec = _env_spec(provenance)
    if env_spec:
        metadata["env_spec"] = json.dumps(env_spec)
    else:
        log.warning(
            "%s is not one of Gymnasium's own as it stands, so Minari's recover_environment will not work.%s",
            provenance.env_name,
            " Use rollpack.make_env." if provenance.recipe else "",
        )
    scores = registry.reference_scores(provenance.env_name)
    if scores:
        metadata |= {"ref_min_score": scores.low, "ref_max_score": scores.high}
    return metadata


def _space_json(space: Space) -> dict[str, Any]:
    return trees.fold(
        space,
        _spec_json,
        on_dict=lambda children: {"type": "Dict", "subspaces": children},
        on_sequence=lambda children: {"type": "Tuple", "subspaces": children},
    )


def _spec_json(_keys: trees.Keys, spec: Spec) -> dict[str, Any]:
    if spec.kind == "Text":
        return {"type": "Text", "max_length": spec.dtype.itemsize, "min_length": 0, "charset": string.printable}
    low, high = spec.bounds()
    if spec.kind == "Box":
        details = {"shape": list(spec.shape), "low": low.tolist(), "high": high.tolist()}
    elif spec.kind == "MultiBinary":
        details = {"n": spec.shape[0] if len(spec.shape) == 1 else list(spec.shape)}
    else:
        count_key = "n" if spec.kind == "Discrete" else "nvec"
        details = {count_key: (high - low + 1).tolist(), "start": low.tolist()}
    return {"type": spec.kind, "dtype": spec.dtype.name, **details}


def _env_spec(provenance: Provenance) -> dict[str, Any] | None:
    if provenance.recipe is None:
        return None
    env = Recipe.recorded(provenance).env
    family = registry.family_of_dataset(env)
    how_to_make = family.gymnasium_spec(env)
    is_reshaped = env.frame_stack or shaping_of(env) != Shaping()
    if how_to_make is None or (is_reshaped and not family.spec_covers_frames):
        return None
    return {
        "id": how_to_make.id,
        "entry_point": how_to_make.entry_point,
        "max_episode_steps": env.max_episode_steps,
        "kwargs": how_to_make.kwargs,
        "additional_wrappers": [],
    }
