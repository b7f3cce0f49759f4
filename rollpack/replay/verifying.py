"""Checks that stored episodes come out the same when they are replayed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollpack.common.counting import evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.replay.environment import RecordedEnvironment
from rollpack.replay.groups import replay_groups
from rollpack.replay.plan import ReplayPlan
from rollpack.run.ids import ListedIds
from rollpack.run.runner import Runner
from rollpack.run.sinks import FaultSink
from rollpack.run.work import Work


@dataclass
class Comparison:
    """What a replay of a dataset has found."""

    episodes: int  # This many were replayed.
    differences: list[str]  # There is a line for each episode that differs.
    changes: list[str]  # These are the versions, hardware and ROMs that are not as they were.


def compare_with_replay(
    dataset: StoredDataset,
    count: int | None,
    imports: Sequence[str] = (),
    trust: bool = False,
    workers: int | None = None,
) -> Comparison:
    """Replays `count` episodes that are spread evenly over the dataset, or all of them, each in a new environment."""
    groups = replay_groups(dataset, ColumnReader.of(dataset))
    all_rows = np.sort(np.concatenate([source.rows for group in groups for source in group.sources.values()]))
    rows = evenly_spaced(all_rows, count or len(all_rows))
    differences, changes, ids_by_plan = [], set(), []
    for group in groups:
        environment = RecordedEnvironment.of(group.provenance, imports, trust)
        collector = environment.collector()
        changes.update(group.changes(collector))
        if not group.fits(collector):
            differences.append("the environment's spaces are no longer the stored ones")
            continue
        for name, source in group.sources.items():
            plan = ReplayPlan(environment.recipe, name, group.layout_for(collector), collector, source)
            ids = source.ids[np.isin(source.rows, rows)].tolist()
            if ids:
                ids_by_plan.append((plan, ids))
    return Comparison(len(rows), differences + faults_of_replays(ids_by_plan, workers), sorted(changes))


def faults_of_replays(ids_by_plan: list[tuple[ReplayPlan, list[int]]], workers: int | None = None) -> list[str]:
    """Replays these episodes, and gives a line for each that comes out otherwise."""
    lines = []
    with Runner(workers) as runner:
        # Each plan is pickled with the table of all episodes, so only as many are held as can be at work.
        for first in range(0, len(ids_by_plan), runner.workers):
            some = ids_by_plan[first : first + runner.workers]
            # They go last to first, so that state in a class or a module cannot build up as it did when collecting.
            works = [Work(plan, ListedIds(ids[::-1], afresh=True), FaultSink()) for plan, ids in some]
            for (plan, _), faults in zip(some, runner.run_all(works), strict=True):
                lines += [f"{plan.original.name_of(episode_id)} {fault}" for episode_id, fault in sorted(faults)]
    return lines
