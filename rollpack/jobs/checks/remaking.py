"""Makes the beginnings of stored episodes again, to compare. A function that takes a bench runs in the checker."""

import time
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from rollpack.common.counting import evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage.shard import DamagedShardError
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.jobs.checks.checker import MOST_LANES, Bench
from rollpack.replay.differences import ROUNDING, Departure, EpisodeColumns, compare

_MOST_EPISODES = 64
# However slow the environment is, the episodes that have begun get this far.
_FEWEST_STEPS = 50
_TF32_ROUNDING = 1e-2


class Remade(NamedTuple):
    id: int
    max_steps: int  # With this limit, a repeatable episode has the same digest again.
    digest: str
    departure: Departure


def sample_of(dataset: StoredDataset, episodes: np.ndarray) -> ColumnReader:
    """A reader of some of these rows of an episode table, in the order in which to make them again.

    The first episode comes first. The last comes next, since most has gone before it that could have leaked into it.
    """
    spread = evenly_spaced(episodes, _MOST_EPISODES)
    middle = spread[1:-1][np.random.default_rng(0).permutation(max(len(spread) - 2, 0))]
    table = np.concatenate([spread[:1], spread[1:][-1:], middle])
    shard_numbers, table["shard"] = np.unique(table["shard"], return_inverse=True)
    shards = [dataset.shards[number] for number in shard_numbers]
    return ColumnReader(dataset.layout, shards, table, dataset.header.source_names, memory=0)


def remake(bench: Bench, stored: ColumnReader, seconds: float) -> list[Remade]:
    """Makes as many of the reader's episodes, and as much of them, as it can in about this long."""
    maker = bench.new_maker()
    rows = {int(episode_id): row for row, episode_id in enumerate(stored.table["id"])}
    starts = []
    for episode_id, row in rows.items():
        start = maker.start_of(episode_id)
        # One step more than was stored shows an episode that no longer ends where it did.
        starts.append(start._replace(max_steps=start.max_steps or int(stored.lengths[row]) + 1))
    limits = {start.id: start.max_steps for start in starts}
    rounding = _TF32_ROUNDING if maker.source.tf32 else ROUNDING

    results, deadline, is_out_of_time = [], None, False
    for rollout, finished in bench.play(maker, starts, min(MOST_LANES, len(starts))):
        deadline = deadline or time.monotonic() + seconds
        for episode in finished:
            was_cut = episode.length == limits[episode.id] or (is_out_of_time and episode.length >= _FEWEST_STEPS)
            # A limit at the very step where an episode terminates would add a truncation to it.
            max_steps = episode.length if episode.arrays["truncations"][-1] else episode.length + 1
            again = EpisodeColumns.made(episode, maker.layout, maker.recipe.run.compression)
            with suppress(DamagedShardError):  # The job sets such a shard aside, and makes its episodes anew.
                original = EpisodeColumns.stored(stored, rows[episode.id])
                departure = compare(original, again, was_cut=was_cut, rounding=rounding)
                results.append(Remade(episode.id, max_steps, episode.digest, departure))
        if time.monotonic() > deadline:
            is_out_of_time = True
            starts.clear()
            rollout.truncate_all(_FEWEST_STEPS)
    return sorted(results, key=lambda result: result.id)


def make_once_more(bench: Bench, earlier: list[Remade]) -> Remade | None:
    """Makes the same beginnings once more. Returns the first that does not come out as it did the time before."""
    maker = bench.new_maker()
    starts = [maker.start_of(each.id)._replace(max_steps=each.max_steps) for each in earlier]
    digests = {
        episode.id: episode.digest
        for _, finished in bench.play(maker, starts, min(MOST_LANES, len(starts)))
        for episode in finished
    }
    return next((each for each in earlier if digests[each.id] != each.digest), None)
