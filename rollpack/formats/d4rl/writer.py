"""D4RL's flat HDF5 file, which has a row for every step."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage import hdf5_on_disk
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.formats.base import ExportFormat
from rollpack.formats.blocks import read_blocks, write_blocks
from rollpack.formats.own_exports import OWN_KEY, description_for

# Other columns keep their names.
_D4RL_NAMES = {
    "terminations": "terminals",
    "log_probs": "infos/action_log_probs",
    "sim_state": "infos/sim_state",
    "pixels": "infos/pixels",
}


class D4rlFormat(ExportFormat):
    is_single_file = True
    task_suffix = ".hdf5"

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        reader = ColumnReader.of(dataset)
        total_steps = int(reader.lengths.sum())

        with hdf5_on_disk.writing(path) as growing:
            file = growing.root

            def blocks(column_path: str, first_step: int = 0) -> Iterator[np.ndarray]:
                all_rows = np.arange(len(reader.table))
                return growing.watching(read_blocks(reader, column_path, all_rows, reader.lengths, first_step))

            for column_path, column in dataset.layout.columns.items():
                if column_path == "truncations":
                    # In D4RL a step is a terminal or a timeout, but never both.
                    flags = zip(blocks("truncations"), blocks("terminations"), strict=True)
                    timeouts = (truncated & ~terminated for truncated, terminated in flags)
                    write_blocks(file, "timeouts", column, total_steps, timeouts)
                    continue
                write_blocks(file, _D4RL_NAMES.get(column_path, column_path), column, total_steps, blocks(column_path))
                if column_path.startswith("observations"):
                    write_blocks(file, f"next_{column_path}", column, total_steps, blocks(column_path, first_step=1))
            if dataset.provenance.env_id is not None:
                file["metadata/env"] = dataset.provenance.env_id
            file[f"metadata/{OWN_KEY}"] = description_for(dataset.provenance)
            file["metadata/rollpack_digest"] = dataset.digest
