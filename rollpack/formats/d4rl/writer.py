"""D4RL's flat HDF5 file, which has a row for every step."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage import hdf5
from rollpack.dataset.storage.episode_table import is_open_ended
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.formats.base import ExportFormat
from rollpack.formats.blocks import read_blocks, write_blocks
from rollpack.formats.own_exports import OWN_KEY, description_for, facts_of_episode

# The first holds the JSON of each episode's facts. The second has the last rows that have no other place.
EPISODE_FACTS, FINAL_STATES = "rollpack_episodes", "rollpack_final"
_FACTS_PER_BLOCK = 2**10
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
        episode_count, total_steps = len(reader.table), int(reader.lengths.sum())
        # Many D4RL files have no next_observations, and their readers know not to look past an episode's last step.
        has_next = not is_open_ended(reader.table).any()

        with hdf5.writing_on_disk(path) as growing:
            file = growing.root

            def blocks(column_path: str, first_step: int = 0) -> Iterator[np.ndarray]:
                all_rows = np.arange(episode_count)
                return growing.watching(read_blocks(reader, column_path, all_rows, reader.lengths, first_step))

            for column_path, column in dataset.layout.columns.items():
                if column_path == "truncations":
                    # In D4RL a step is a terminal or a timeout, but never both.
                    flags = zip(blocks("truncations"), blocks("terminations"), strict=True)
                    timeouts = (truncated & ~terminated for truncated, terminated in flags)
                    write_blocks(file, "timeouts", column, total_steps, timeouts)
                    continue
                write_blocks(file, _D4RL_NAMES.get(column_path, column_path), column, total_steps, blocks(column_path))
                if column_path.startswith("observations") and has_next:
                    write_blocks(file, f"next_{column_path}", column, total_steps, blocks(column_path, first_step=1))
                elif column.extra_row:
                    finals = (
                        reader.gather(column_path, np.array([row]), reader.lengths[row : row + 1])
                        for row in range(episode_count)
                    )
                    name_in_file = f"metadata/{FINAL_STATES}/{column_path}"
                    write_blocks(file, name_in_file, column, episode_count, growing.watching(finals))
            facts = file.create_dataset(f"metadata/{EPISODE_FACTS}", (episode_count,), h5py.string_dtype())
            for start in growing.watching(range(0, episode_count, _FACTS_PER_BLOCK)):
                rows = range(episode_count)[start : start + _FACTS_PER_BLOCK]
                facts[start : rows.stop] = [facts_of_episode(reader, row) for row in rows]
            if dataset.provenance.env_id is not None:
                file["metadata/env"] = dataset.provenance.env_id
            file[f"metadata/{OWN_KEY}"] = description_for(dataset.provenance)
            file["metadata/rollpack_digest"] = dataset.digest
