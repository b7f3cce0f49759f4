"""Makes the beginnings of stored episodes again, to compare. A function that takes a player runs in the checker."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollpack.common.counting import evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.shard import DamagedShardError, Shard
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.base import Simulator
from rollpack.jobs.checks.checker import MOST_LANES, Player
from rollpack.jobs.checks.stored_actions import WithStoredActions
from rollpack.replay.differences import ROUNDING, Departure, EpisodeColumns, compare

_MOST_EPISODES = 64
# However slow the environment is, the episodes that have begun get this far.
_FEWEST_STEPS = 50
# Many tasks reward only their last step. So one episode is played to its end, unless that takes more than this.
_WHOLE_EPISODE_STEPS = 5000
_WHOLE_EPISODE_SECONDS = 10
_TF32_ROUNDING = 1e-2


class Remade(NamedTuple):
    id: int
    max_steps: int  # With this limit, a repeatable episode has the same digest again.
    digest: str
    departure: Departure


def sample_of(dataset: StoredDataset, episodes: np.ndarray) -> ColumnReader | None:
    """A reader of some of these rows of an episode table, in the order in which to make them again.

    The shortest comes first, as it is the likeliest to be finished in time. The last comes next, since most has gone
    before it that could have leaked into it. Damaged shards are left out, so there may be none.
    """
    spread = evenly_spaced(episodes, _MOST_EPISODES)
    shuffled = np.random.default_rng(0).permutation(len(spread)).tolist()
    order = dict.fromkeys([int(spread["length"].argmin()), len(spread) - 1, 0, *shuffled])
    table = spread[[position for position in order if _is_sound(dataset.shards[spread["shard"][position]])]]
    shard_numbers, table["shard"] = np.unique(table["shard"], return_inverse=True)
    shards = [dataset.shards[number] for number in shard_numbers]
    return ColumnReader(dataset.layout, shards, table, dataset.header.source_names, memory=0) if shards else None


def _is_sound(shard: Shard) -> bool:
    try:
        shard.check_checksum()
    except DamagedShardError:  # The job sets it aside, and makes its episodes anew.
        return False
    return True


def remake(player: Player, stored: ColumnReader, seconds: float) -> list[Remade]:
    """Makes as many of the reader's episodes, and as much of them, as it can in about this long."""
    maker = player.new_maker()
    rows = {int(episode_id): row for row, episode_id in enumerate(stored.table["id"])}
    starts = []
    for episode_id, row in rows.items():
        start = maker.start_of(episode_id)
        # One step more than was stored shows an episode that no longer ends where it did.
        starts.append(start._replace(max_steps=start.max_steps or int(stored.lengths[row]) + 1))
    limits = {start.id: start.max_steps or 0 for start in starts}
    rounding = _TF32_ROUNDING if maker.source.tf32 else ROUNDING
    to_finish_one = max(limits[starts[0].id], _FEWEST_STEPS)
    if to_finish_one > _WHOLE_EPISODE_STEPS:
        to_finish_one = _FEWEST_STEPS

    results, started, cut_at = [], None, math.inf
    for rollout, finished in player.play(maker, starts, MOST_LANES, _on_the_path_of(stored)):
        started = started or time.monotonic()
        for episode in finished:
            original = EpisodeColumns.stored(stored, rows[episode.id])
            again = EpisodeColumns.made(episode, maker.layout, maker.recipe.run.compression)
            departure = compare(
                original, again, was_cut=episode.length >= min(limits[episode.id], cut_at), rounding=rounding
            )
            _note_new_info_keys(departure, episode, stored, rows[episode.id])
            # A limit at the very step where an episode terminates would add a truncation to it.
            max_steps = episode.length if episode.arrays["truncations"][-1] else episode.length + 1
            results.append(Remade(episode.id, max_steps, episode.digest, departure))
        elapsed = time.monotonic() - started
        if elapsed > seconds:
            starts.clear()
            cut_at = to_finish_one if elapsed < _WHOLE_EPISODE_SECONDS else _FEWEST_STEPS
            rollout.truncate_all(int(cut_at))
    return sorted(results, key=lambda result: result.id)


def _on_the_path_of(stored: ColumnReader) -> Callable[[Simulator], Simulator]:
    return lambda simulator: WithStoredActions(simulator, stored)


def _note_new_info_keys(departure: Departure, episode: EncodedEpisode, stored: ColumnReader, row: int) -> None:
    unknown = episode.info_columns.keys() - stored.layout.columns.keys()
    if unknown:  # The dataset leaves out a key whose shape differs between shards, so the shard itself is asked.
        unknown -= stored.shards[stored.table["shard"][row]].read_metadata().header.layout.columns.keys()
    for path in unknown:
        step = int(episode.arrays[episode.info_columns[path].mask].argmax())
        for steps in (departure.steps, departure.steps_beyond_rounding, departure.steps_of_gross_differences):
            steps[path] = step


def comes_out_otherwise(player: Player, stored: ColumnReader, earlier: list[Remade]) -> bool:
    """Makes the same beginnings twice more, one after the other, and says whether any differs from the earlier time."""
    maker = player.new_maker()
    starts = [maker.start_of(each.id)._replace(max_steps=each.max_steps) for each in [*reversed(earlier), *earlier]]
    digests = {each.id: each.digest for each in earlier}
    return any(
        episode.digest != digests[episode.id]
        for _, finished in player.play(maker, starts, 1, _on_the_path_of(stored))
        for episode in finished
    )
