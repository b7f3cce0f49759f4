"""How far a run had got when each of its recorded episodes ended."""

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage import episode_metadata
from rollpack.errors import require


def run_steps_of(reader: ColumnReader, rows: np.ndarray) -> np.ndarray:
    """Reads each shard's metadata at once, since a run may have a million short episodes."""
    table = reader.table[rows]
    found = np.zeros(len(table), np.int64)
    for shard in np.unique(table["shard"]).tolist():
        positions = np.flatnonzero(table["shard"] == shard)
        rows_in_shard = table["row"][positions].tolist()
        texts = reader.shards[shard].read_metadata_of_episodes(0, max(rows_in_shard) + 1)
        steps = [episode_metadata.decode(texts[row]).get(episode_metadata.RUN_STEPS) for row in rows_in_shard]
        are_known = all(isinstance(each, int) for each in steps)
        require(are_known, "There are no run_steps, since not all of these episodes come from rollpack.record")
        found[positions] = np.array(steps)
    return found
