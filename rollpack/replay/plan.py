"""Makes a source's episodes again from their stored seeds and actions."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol, cast

import numpy as np

from rollpack.collectors.base import goes_in_rounds
from rollpack.collectors.seeds import EpisodeStart
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.envs.base import Simulator
from rollpack.errors import require
from rollpack.recipes.plan import Plan
from rollpack.replay.differences import EpisodeColumns, compare

_FROM_THE_SIMULATOR = ("observations", "rewards", "terminations", "truncations", "sim_state", "pixels")


def is_from_the_simulator(path: str, column: Column) -> bool:
    """Columns such as infos/lives come from it too, but cannot be told from those of a policy."""
    return column.is_info_key or path.startswith(_FROM_THE_SIMULATOR)


class EpisodeReader(Protocol):
    """Stored episodes, in shards or in a thin file. `ColumnReader` says what each of these is."""

    layout: Layout
    table: np.ndarray
    source_names: list[str]

    def as_stored(self, path: str, row: int) -> np.ndarray: ...

    def metadata(self, row: int) -> bytes: ...


@dataclass(frozen=True)
class StoredSource:
    """One source's episodes in the original dataset."""

    reader: EpisodeReader
    name: str
    rows: np.ndarray
    ids: np.ndarray  # The replay knows them by these, which ascend.

    def name_of(self, episode_id: int, with_source: bool = True) -> str:
        """The episode's name in the original dataset."""
        name = f"episode {self.reader.table['id'][self.row_of(episode_id)]}"
        return f"{name} of source {self.name}" if with_source else name

    def row_of(self, episode_id: int) -> int:
        return int(self.rows[self.ids.searchsorted(episode_id)])


class StoredSteps:
    """Goes through a stored episode on each lane, a step at a time."""

    def __init__(self, reader: EpisodeReader, paths: Iterable[str]) -> None:
        self._reader = reader
        self._paths = list(paths)
        self._episodes: dict[int, Arrays] = {}
        self._next_steps: dict[int, int] = {}

    def begin(self, lane: int, row: int) -> Arrays:
        """Returns the first row of each column that has T+1 rows."""
        columns = {path: self._reader.as_stored(path, row) for path in self._paths}
        first_rows = {path: rows[0] for path, rows in columns.items() if self._reader.layout.columns[path].extra_row}
        self._episodes[lane] = {path: rows[1:] if path in first_rows else rows for path, rows in columns.items()}
        self._next_steps[lane] = 0
        return {path: np.asarray(first_row) for path, first_row in first_rows.items()}

    def advance(self, lanes: np.ndarray) -> Arrays:
        """The next step of these lanes' episodes, with a row for each lane."""
        places = []
        for lane in lanes.tolist():
            columns = self._episodes[lane]
            # An episode that fails to end where it did takes its last action once more, and is then cut.
            places.append((columns, min(self._next_steps[lane], len(columns[self._paths[0]]) - 1)))
            self._next_steps[lane] += 1
        return {path: np.array([columns[path][step] for columns, step in places]) for path in self._paths}


class ReplayActor:
    """Gives the stored actions, with all else that the policy gave, such as `log_probs`.

    It also gives columns such as infos/lives, since it cannot tell them from a policy's. The simulator's own values
    then replace those.
    """

    def __init__(self, original: StoredSource) -> None:
        self._original = original
        columns = original.reader.layout.columns
        paths = [
            path for path, column in columns.items() if not (is_from_the_simulator(path, column) or column.extra_row)
        ]
        self._steps = StoredSteps(original.reader, paths)

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._steps.begin(lane, self._original.row_of(episode_id))

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        return self._steps.advance(lanes)


@dataclass(frozen=True)
class ReplayPlan(Plan):
    """Makes stored episodes again, with their actions in the place of a policy."""

    original: StoredSource
    may_differ: tuple[str, ...] = field(default=(), kw_only=True)  # These columns are not held to the stored ones.

    def __post_init__(self) -> None:
        require(
            not goes_in_rounds(self.collector),
            f"Episodes of {self.recipe.env.id} cannot be replayed, since that vector environment cannot seed each one",
        )

    @property
    def budget(self) -> Budget:
        return Budget(episodes=len(self.original.ids))

    def actor(self, simulator: Simulator, lanes: int) -> ReplayActor:
        return ReplayActor(self.original)

    def _uncut_start_of(self, episode_id: int) -> EpisodeStart:
        entry = self.original.reader.table[self.original.row_of(episode_id)]
        # It must stop where the stored actions run out. A limit right there would also mark the last step as truncated.
        max_steps = int(entry["length"]) if entry["truncated"] else int(entry["length"]) + 1
        return EpisodeStart(episode_id, env_seed=int(entry["seed"]), noise_seed=0, max_steps=max_steps)

    def name_of(self, episode_id: int) -> str:
        return self.original.name_of(episode_id, with_source=False)

    def fault_of(self, episode: EncodedEpisode) -> str | None:
        stored = EpisodeColumns.stored(cast(ColumnReader, self.original.reader), self.original.row_of(episode.id))
        layout = self.layout.without(self.may_differ)
        again = EpisodeColumns.made(episode, layout, self.recipe.run.compression)
        # A copy that records other info keys has none of the stored ones in its layout.
        with_infos = any(column.is_info_key for column in self.layout.columns.values())
        departure = compare(
            stored, again, was_cut=episode.length == self.start_of(episode.id).max_steps, with_infos=with_infos
        )
        return str(departure) if departure else None
