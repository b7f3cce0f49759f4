"""Exports to Minari's HDF5 storage. Minari's own writer would hold whole episodes, and would not compress."""

import itertools
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from rollpack.collectors import registry
from rollpack.common import trees
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.draws import draws_of
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.schema.spaces import Arrays, decoded
from rollpack.dataset.schema.variation import is_variation
from rollpack.dataset.storage import episode_metadata, hdf5
from rollpack.dataset.storage.episode_table import seed_of
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.formats.blocks import read_episode_blocks, write_blocks
from rollpack.formats.env_spec import env_spec_of
from rollpack.formats.minari import spaces as minari_spaces
from rollpack.formats.minari.reader import HAS_RESET_ROW
from rollpack.formats.own_exports import HAS_FINAL, OWN_KEY, authors_of, description_for, license_of, summary_of

log = logging.getLogger(__name__)

_STORAGE_VERSION = "0.5.3"


def write(dataset: StoredDataset, path: Path, name: str) -> None:
    reader = ColumnReader.of(dataset)
    main_names = _main_column_names(dataset.layout)
    data_folder = path / "data"
    data_folder.mkdir(parents=True)
    data_file = data_folder / "main_data.hdf5"
    with hdf5.writing_on_disk(data_file, track_order=True) as file:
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


def _write_episode(reader: ColumnReader, row: int, file: hdf5.GrowingFile, main_names: dict[str, str]) -> None:
    metadata = episode_metadata.decode(reader.metadata(row))
    # An option may be an array of over 64 KiB, and only a group that tracks order has room for such an attribute.
    group = file.root.create_group(f"episode_{row}", track_order="options" in metadata)
    entry = reader.table[row]
    length = int(entry["length"])
    rewards = reader.as_stored("rewards", row).astype(np.float64)
    group.attrs.update(
        {
            "id": row,
            "total_steps": length,
            "source": reader.source_names[entry["source"]],
            "rewards_sum": rewards.sum(),
            "rewards_mean": rewards.mean(),
            "rewards_std": rewards.std(),
            "rewards_min": rewards.min(),
            "rewards_max": rewards.max(),
        }
    )
    if seed_of(entry) is not None:
        group.attrs["seed"] = seed_of(entry)
    first_rows = _reset_rows(metadata.get(episode_metadata.RESET_INFO, {}), reader.layout)
    group.attrs.update(_attributes_for(metadata, first_rows, reader.layout))
    for path, column in reader.layout.columns.items():
        rows = column.row_count(length)
        blocks = file.watching(read_episode_blocks(reader, path, row, rows))
        if path not in main_names and not column.extra_row:
            # Minari's infos begin with that of the reset. Where that was not recorded, a null row stands for it.
            first_row = first_rows.get(path, decoded(column.nulls(1)))
            if is_variation(path):  # It holds from the reset on.
                first_row = draws_of(reader, path, np.array([row]))
            if not column.is_text:
                column = replace(column, dtype=first_row.dtype)
            blocks = itertools.chain([first_row], blocks)
            rows += 1
        write_blocks(group, main_names.get(path, "infos/" + path.removeprefix("infos/")), column, rows, blocks)
    if entry["lacks_final_observation"]:  # It has terminated, so nothing is bootstrapped from its last row.
        group.attrs[HAS_FINAL] = False


def _metadata(dataset: StoredDataset, name: str, size: int) -> dict[str, Any]:
    provenance, totals = dataset.provenance, dataset.totals()
    metadata = {
        "dataset_id": name,
        "total_episodes": totals.episodes,
        "total_steps": totals.steps,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "observation_space": json.dumps(minari_spaces.to_json(dataset.layout.observation_space)),
        "action_space": json.dumps(minari_spaces.to_json(dataset.layout.action_space)),
        "dataset_size": round(size / 1e6, 1),
        "description": summary_of(dataset),
        "minari_version": _STORAGE_VERSION,
        OWN_KEY: description_for(provenance),
    }
    known = {"author": authors_of(provenance), "license": license_of(provenance), "env_spec": env_spec_of(provenance)}
    metadata |= {key: value for key, value in known.items() if value}
    if not known["env_spec"]:
        remedy = " Use rollpack.make_env." if provenance.env_table.get("id") else ""
        if len(provenance.imports) > 1:
            remedy += " If another package registers it, export it again with --import and that package."
        log.warning(
            "Gymnasium cannot make %s by itself as it stands, so Minari's recover_environment will not work.%s",
            provenance.env_name,
            remedy,
        )
    scores = registry.reference_scores_of(provenance)
    if scores:
        metadata |= {"ref_min_score": scores.low, "ref_max_score": scores.high}
    return metadata


def _reset_rows(reset_info: dict[str, Any], layout: Layout) -> Arrays:
    """An array of one row for each info column that the reset gave a value for, and for its mask."""
    rows = {}
    for path, column in layout.columns.items():
        is_info_key = path.startswith("infos/") and column.mask != path
        row = _as_row(_value_at(reset_info, path), column) if is_info_key else None
        if row is not None:
            rows[path] = row
            if column.mask:
                rows[column.mask] = np.ones(1, bool)
    return rows


def _value_at(info: Any, path: str) -> Any:
    """The value of an info for a column, whose key may have been stored with env_ in front."""
    for key in map(unquote, path.split("/")[1:]):
        info = info.get(key, info.get(key.removeprefix("env_"))) if isinstance(info, dict) else None
    return info


def _as_row(value: Any, column: Column) -> np.ndarray | None:
    """A value as one row, or None unless it has the column's form. A float in a column of integers widens that."""
    try:
        row = np.array([value])
    except ValueError:
        return None
    if row.shape[1:] != column.shape or row.dtype.kind not in ("U" if column.is_text else "biuf"):
        return None
    if column.is_text:
        return row
    with np.errstate(all="ignore"):
        cast = row.astype(column.dtype)
    return cast if column.dtype.kind == "f" or np.array_equal(cast, row) else row


def _attributes_for(metadata: dict[str, Any], first_rows: Arrays, layout: Layout) -> dict[str, Any]:
    """An episode's metadata as attributes. Each option of the reset gets one, as in Minari, and all else is JSON."""
    attributes: dict[str, Any] = {}
    options = trees.leaves_by_keys(metadata.get("options", {}), branches=(dict,))
    for keys, value in options.items():
        if isinstance(value, str) or _is_numeric(value):
            attributes["/".join(["options", *keys])] = value
    if metadata:
        attributes[OWN_KEY] = json.dumps(metadata)
    unmasked = [path for path in first_rows if not layout.columns[path].mask]
    return attributes | ({HAS_RESET_ROW: unmasked} if unmasked else {})


def _is_numeric(value: Any) -> bool:
    try:
        return np.array(value).dtype.kind in "biuf"
    except ValueError:
        return False
