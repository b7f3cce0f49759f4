"""Lets an import begin again although its episodes come from a generator."""

import json
import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import zstandard

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.storage import episode_metadata
from rollpack.dataset.storage.spool import Spool, SpooledBytes
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, Reading, naming_faults
from rollpack.formats.foreign.rows import as_rows

_NOT_ARRAYS = ("name", "source", "seed", "metadata", "has_final_observation")


class Rereadable:
    """Keeps a compressed copy of each episode that it has handed out. Most wait in a temporary file in `folder`."""

    def __init__(self, dataset: ForeignDataset, folder: Path) -> None:
        self._dataset = dataset
        self._copies = SpooledBytes(Spool(folder=folder))
        self._unread: Iterator[ForeignEpisode] | None = None

    def episodes(self, reading: Reading) -> Iterator[ForeignEpisode]:
        """All of them, from the first."""
        if self._unread is None:
            self._unread = iter(self._dataset.episodes(reading))
        for copy in self._copies:
            yield pickle.loads(zstandard.decompress(copy))
        for given in self._unread:
            with naming_faults(self._dataset.name, given.name):
                episode = _as_plain_data(given)
            # The result is copied, because it keeps all the memory that was set aside for the worst case.
            self._copies.append(memoryview(zstandard.compress(pickle.dumps(episode, 5), 1)).tobytes())
            yield episode


def _as_plain_data(episode: ForeignEpisode) -> ForeignEpisode:
    """A caller's own objects, such as arrays in an open file, may not survive pickling."""

    def arrays_of(name: str, tree: Any) -> Any:
        # Only a space nests in tuples. Anywhere else, a tuple holds the steps.
        branches = (dict, tuple) if name in ("observations", "actions") else (dict,)
        return trees.fold(
            tree, lambda keys, values: as_rows(values, spaces.column_path(name, keys))[:], branches=branches
        )

    arrays = {
        name: arrays_of(name, tree)
        for name, tree in vars(episode).items()
        if name not in _NOT_ARRAYS and tree is not None
    }
    return replace(episode, **arrays, metadata=json.loads(episode_metadata.encode(episode.metadata) or "{}"))
