"""D4RL's flat HDF5 file: a row for every step."""

from pathlib import Path

import h5py
import numpy as np

from rollpack.dataset.manifest import Catalog
from rollpack.exports.blocks import blocks, copy_column, small_store

_NAMES = {
    "terminations": "terminals",
    "log_probs": "infos/action_log_probs",
    "sim_state": "infos/sim_state",
    "pixels": "infos/pixels",
}


def write(catalog: Catalog, path: Path, name: str) -> None:
    store = small_store(catalog)
    rows, steps = np.arange(len(store.table)), int(store.lengths.sum())
    with h5py.File(path, "w", locking=False) as file:
        for column in store.layout.columns.keys() - {"truncations"}:
            copy_column(
                store, column, file, _NAMES.get(column, column), steps, blocks(store, column, rows, store.lengths)
            )
            if column.startswith("observations"):
                copy_column(store, column, file, f"next_{column}", steps, blocks(store, column, rows, store.lengths, 1))
        # In D4RL a step is one or the other, and a true ending wins.
        ends = zip(*(blocks(store, flag, rows, store.lengths) for flag in ("truncations", "terminations")), strict=True)
        copy_column(
            store, "truncations", file, "timeouts", steps, (truncated & ~terminated for truncated, terminated in ends)
        )
        file["metadata/env"], file["metadata/rollpack_digest"] = catalog.header.recipe["env"]["id"], catalog.digest
