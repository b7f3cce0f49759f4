"""Makes stored episodes again, whole, to compare. A function that takes a player runs in the checker."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollpack.collectors.seeds import EpisodeStart
from rollpack.common.counting import evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.shard import DamagedShardError, Shard
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.base import Simulator
from rollpack.jobs.checks.stored_actions import WithStoredActions
from rollpack.recipes.episode_maker import EpisodeMaker
from rollpack.replay.differences import ROUNDING, Departure, EpisodeColumns, compare
from rollpack.run.checker import Player

_MOST_EPISODES = 64
# However slow the environment is, this many are made again.
_FEWEST_EPISODES = 2
_TF32_ROUNDING = 1e-2


class Remade(NamedTuple):
    id: int
    digest: str
    departure: Departure


def sample_of(dataset: StoredDataset, episodes: np.ndarray, is_vouched_for: bool) -> ColumnReader | None:
    """A reader of some of these rows of an episode table, in the order in which to make them again.

    The longest comes first, since much shows only late in an episode. In a task that rollpack vouches for, the
    shortest will do. The last comes next, since most has gone before it that could have leaked into it. Damaged shards
    are left out, so there may be none.
    """
    lengths = episodes["length"]
    first = int(lengths.argmin() if is_vouched_for else lengths.argmax())
    spread = np.random.default_rng(0).permutation(evenly_spaced(np.arange(len(episodes)), _MOST_EPISODES))
    order = dict.fromkeys([first, len(episodes) - 1, 0, *spread.tolist()])
    table = episodes[[row for row in order if _is_sound(dataset.shards[episodes["shard"][row]])]]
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
    """Makes the reader's episodes until about this much time has passed. It finishes each that it begins.

    They go one after the other, where a worker has them side by side, so that a leak between them shows.
    """
    maker = player.new_maker()
    rows = {int(episode_id): row for row, episode_id in enumerate(stored.table["id"])}
    starts = [_start_of(maker, stored, row) for row in rows.values()]
    limits = {start.id: start.max_steps for start in starts}
    rounding = _TF32_ROUNDING if maker.source.tf32 else ROUNDING

    results, started = [], None
    for finished in player.play(maker, starts, 1, _on_the_path_of(stored)):
        started = started or time.monotonic()
        for episode in finished:
            original = EpisodeColumns.stored(stored, rows[episode.id])
            again = EpisodeColumns.made(episode, maker.layout, maker.recipe.run.compression)
            departure = compare(original, again, was_cut=episode.length == limits[episode.id], rounding=rounding)
            _note_new_info_keys(departure, episode, stored, rows[episode.id])
            results.append(Remade(episode.id, episode.digest, departure))
        if len(results) >= _FEWEST_EPISODES and time.monotonic() - started > seconds:
            starts.clear()
    return sorted(results, key=lambda result: result.id)


def _start_of(maker: EpisodeMaker, stored: ColumnReader, row: int) -> EpisodeStart:
    start = maker.start_of(int(stored.table["id"][row]))
    # One step more than was stored shows an episode that no longer ends where it did.
    return start._replace(max_steps=start.max_steps or int(stored.lengths[row]) + 1)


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
    """Makes the same episodes twice more, one after the other, and says whether any differs from the earlier time."""
    maker = player.new_maker()
    digests = {each.id: each.digest for each in earlier}
    starts = [_start_of(maker, stored, row) for row, number in enumerate(stored.table["id"]) if number in digests]
    return any(
        episode.digest != digests[episode.id]
        for finished in player.play(maker, [*reversed(starts), *starts], 1, _on_the_path_of(stored))
        for episode in finished
    )
