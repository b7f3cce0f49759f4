"""Checks that stored episodes come out the same when they are replayed."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from rollpack.collectors.base import Collector
from rollpack.common.counting import evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.recipes.schema import Recipe
from rollpack.replay.environment import RecordedEnvironment
from rollpack.replay.episode_maker import ReplayEpisodeMaker
from rollpack.replay.groups import ReplayGroup, replay_groups
from rollpack.run.checker import Checker, Player


@dataclass
class Comparison:
    episodes: int  # This many were replayed.
    differences: list[str]  # There is a line for each episode that differs.
    changes: list[str]  # These are the versions, hardware and ROMs that are not as they were.


def compare_with_replay(
    dataset: StoredDataset, count: int | None, imports: Sequence[str] = (), trust: bool = False
) -> Comparison:
    """Replays `count` episodes that are spread evenly over the dataset, or all of them, each in a new environment."""
    groups = replay_groups(dataset, ColumnReader.of(dataset))
    all_rows = np.sort(np.concatenate([source.rows for group in groups for source in group.sources.values()]))
    rows = evenly_spaced(all_rows, count or len(all_rows))
    differences, changes = [], set()
    for group in groups:
        environment = RecordedEnvironment.of(group.provenance, imports, trust)
        collector = environment.collector()
        if group.fits(collector):
            differences += _differences(group, rows, environment.recipe, collector)
        else:
            differences.append("the environment's spaces are no longer the stored ones")
        changes.update(group.changes(collector))
    return Comparison(len(rows), differences, sorted(changes))


def _differences(group: ReplayGroup, rows: np.ndarray, recipe: Recipe, collector: Collector) -> list[str]:
    """Replays these rows of the episode table, and gives a line for each that comes out otherwise."""
    lines = []
    with closing(Checker()) as checker:
        for name, source in group.sources.items():
            maker = ReplayEpisodeMaker(recipe, name, group.layout_for(collector), collector, source)
            faults = checker.stream(faults_among, maker, source.ids[np.isin(source.rows, rows)].tolist())
            lines += [f"{source.name_of(episode_id)} {fault}" for episode_id, fault in sorted(faults)]
    return lines


def faults_among(player: Player, episode_ids: list[int]) -> Iterator[tuple[int, str]]:
    """Replays episodes in the checker. For each that differs, it gives the id and the rest of a sentence."""
    maker = player.new_maker()
    # They go last to first, so that state in a class or a module cannot build up as it did in a worker.
    for episode in player.play_afresh(maker, episode_ids[::-1]):
        fault = maker.fault_of(episode)
        if fault:
            yield episode.id, fault
