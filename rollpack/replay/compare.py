"""Checks that stored episodes come out the same when they are replayed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollpack.collectors.base import Collector
from rollpack.common import versions
from rollpack.common.counting import evenly_spaced
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.recipes.schema import Recipe
from rollpack.replay.environment import RecordedEnvironment
from rollpack.replay.episode_maker import replay_makers


@dataclass
class Comparison:
    episodes: int  # This many were replayed.
    differences: list[str]  # There is a line for each episode that differs.
    changes: list[str]  # These are the versions, hardware and ROMs that are not as they were.


def compare_with_replay(
    dataset: StoredDataset, count: int | None, imports: Sequence[str] = (), trust: bool = False
) -> Comparison:
    """Replays `count` episodes that are spread evenly over the dataset, or all of them, each in a new environment."""
    environment = RecordedEnvironment(dataset.provenance, imports, trust)
    collector = environment.collector()
    all_rows = np.arange(len(dataset.episodes))
    rows = evenly_spaced(all_rows, count or len(all_rows))
    if collector.layout.has_spaces_of(dataset.layout):
        differences = _differences(dataset, rows, environment.recipe, collector)
    else:
        differences = ["the environment's spaces are no longer the stored ones"]
    now = versions.current(collector.libraries) | collector.assets
    del now["device"]  # No network runs in a replay.
    return Comparison(len(rows), differences, versions.changes(dataset.versions, now))


def _differences(dataset: StoredDataset, rows: np.ndarray, recipe: Recipe, collector: Collector) -> list[str]:
    """Replays these rows of the episode table in this process, and gives a line for each that comes out otherwise."""
    lines = []
    for name, maker in replay_makers(dataset, recipe, dataset.layout, collector).items():
        ids = dataset.episodes["id"][np.intersect1d(rows, dataset.rows_of(name))].tolist()
        if not ids:
            continue
        # They go last to first, so that state in a class or a module cannot build up as it did in a worker.
        faults = {episode.id: maker.fault_of(episode) for episode in maker.make_here(ids[::-1])}
        lines += [f"episode {number} of source {name} {faults[number]}" for number in ids if faults[number]]
    return lines
