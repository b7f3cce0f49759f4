"""Makes episodes a second time, in a worker of the checks' own, to compare them with stored ones."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rollpack.common.counting import evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.shard import DamagedShardError, Shard
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.base import Outcome, Simulator, SimulatorWrapper
from rollpack.errors import CollectionError, InputError
from rollpack.recipes.plan import Plan
from rollpack.replay.differences import ROUNDING, Departure, EpisodeColumns, compare
from rollpack.replay.plan import StoredSteps
from rollpack.run.ids import ListedIds
from rollpack.run.runner import Runner
from rollpack.run.sinks import Sink
from rollpack.run.work import HangError, Work, WorkersDiedError

_MOST_EPISODES = 64
_TF32_ROUNDING = 1e-2


class CheckFailedError(CollectionError):
    """An episode has raised an error or crashed, so the check has no result."""


def run_check(
    runner: Runner,
    plan: Plan,
    ids: list[int],
    sink: Sink,
    lanes: int | None = None,
    afresh: bool = False,
    seconds: float = math.inf,
) -> list[Any]:
    """Runs episodes for a check, as `ListedIds` describes. Raises CheckFailedError, or else HangError."""
    attempts_left = 2  # An error may be a passing one, such as a lack of memory. The runner itself retries crashes.
    while True:
        attempts_left -= 1
        work = Work(plan, ListedIds(ids, lanes, afresh, seconds), sink)
        work.users_code = ""  # One process checks all sources of a job, since starting one for each would be slow.
        try:
            return runner.run_all([work])[0]
        except HangError:
            raise
        except (CollectionError, InputError) as error:
            if not attempts_left or isinstance(error, WorkersDiedError):
                raise CheckFailedError(str(error)) from error


class Remade(NamedTuple):
    """How a stored episode has come out the second time."""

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


def remake(runner: Runner, plan: Plan, stored: ColumnReader, ids: list[int], seconds: float = math.inf) -> list[Remade]:
    """Makes these of the reader's episodes again, and gives the results in order of id.

    They go one after the other, where a worker has them side by side, so that a leak between them shows.
    """
    # One step more than was stored shows an episode that no longer ends where it did.
    cut_after = dict(zip(stored.table["id"].tolist(), (stored.lengths + 1).tolist(), strict=True))
    results = run_check(runner, replace(plan, cut_after=cut_after), ids, RemakeSink(stored), lanes=1, seconds=seconds)
    return sorted(results, key=lambda result: result.id)


class RemakeSink(Sink):
    """Keeps each episode on the path of the stored one, and compares the two."""

    def __init__(self, stored: ColumnReader) -> None:
        self._stored = stored
        self._rows = {episode_id: row for row, episode_id in enumerate(stored.table["id"].tolist())}

    def watch(self, simulator: Simulator) -> Simulator:
        return _WithStoredActions(simulator, self._stored)

    def take(self, episode: EncodedEpisode) -> Remade:
        plan, row = self.plan, self._rows[episode.id]
        departure = compare(
            EpisodeColumns.stored(self._stored, row),
            EpisodeColumns.made(episode, plan.layout, plan.recipe.run.compression),
            was_cut=episode.length == plan.start_of(episode.id).max_steps,
            rounding=_TF32_ROUNDING if any(keys.tf32 for keys in plan.source.policies) else ROUNDING,
        )
        _note_new_info_keys(departure, episode, self._stored, row)
        return Remade(episode.id, episode.digest, departure)


class _WithStoredActions(SimulatorWrapper):
    """Steps a simulator with an episode's stored actions, while the rollout records those that the policy chooses.

    So the policy and the environment are each compared at every step, whatever the other has done before.
    """

    def __init__(self, simulator: Simulator, stored: ColumnReader) -> None:
        super().__init__(simulator)
        self._row_by_seed = {int(seed): row for row, seed in enumerate(stored.table["seed"])}
        self._actions = StoredSteps(stored, stored.layout.action_specs)

    def reset(self, lane: int, seed: int) -> Arrays:
        self._actions.begin(lane, self._row_by_seed[seed])
        return self._simulator.reset(lane, seed)

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        return self._simulator.step(lanes, actions | self._actions.advance(lanes))


def _note_new_info_keys(departure: Departure, episode: EncodedEpisode, stored: ColumnReader, row: int) -> None:
    unknown = episode.info_columns.keys() - stored.layout.columns.keys()
    if unknown:  # The dataset leaves out a key whose shape differs between shards, so the shard itself is asked.
        unknown -= stored.shards[stored.table["shard"][row]].read_metadata().header.layout.columns.keys()
    for path in unknown:
        step = int(episode.arrays[episode.info_columns[path].mask].argmax())
        for steps in (departure.steps, departure.steps_beyond_rounding, departure.steps_of_gross_differences):
            steps[path] = step
