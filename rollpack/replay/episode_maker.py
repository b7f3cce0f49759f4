"""Makes a source's episodes again from their stored seeds and actions."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rollpack.collectors.base import Collector
from rollpack.collectors.seeds import EpisodeStart
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.base import Simulator
from rollpack.recipes.episode_maker import EpisodeMaker
from rollpack.recipes.schema import Recipe
from rollpack.replay.differences import EpisodeColumns, compare

_FROM_THE_SIMULATOR = ("observations", "rewards", "terminations", "truncations", "sim_state", "pixels")


@dataclass(frozen=True)
class StoredSource:
    """One source's episodes in the original dataset."""

    reader: ColumnReader
    rows: np.ndarray
    ids: np.ndarray

    def row_of(self, episode_id: int) -> int:
        return int(self.rows[self.ids.searchsorted(episode_id)])


class StoredSteps:
    """Goes through a stored episode on each lane, a step at a time."""

    def __init__(self, reader: ColumnReader, paths: Iterable[str]) -> None:
        self._reader = reader
        self._paths = list(paths)
        self._episodes: dict[int, Arrays] = {}
        self._next_steps: dict[int, int] = {}

    def begin(self, lane: int, row: int) -> None:
        self._episodes[lane] = {path: self._reader.as_stored(path, row) for path in self._paths}
        self._next_steps[lane] = 0

    def advance(self, lanes: np.ndarray) -> Arrays:
        """The next step of these lanes' episodes, with a row for each lane."""
        places = [(self._episodes[lane], self._next_steps[lane]) for lane in lanes.tolist()]
        for lane in lanes.tolist():
            self._next_steps[lane] += 1
        # An episode that fails to end where it did takes its last action once more, and is then cut.
        return {
            path: np.array([columns[path].take(step, axis=0, mode="clip") for columns, step in places])
            for path in self._paths
        }


class ReplayActor:
    """Gives the stored actions, with all else that the policy gave, such as `log_probs`.

    It also gives columns such as infos/lives, since it cannot tell them from a policy's. The simulator's own values
    then replace those.
    """

    def __init__(self, original: StoredSource) -> None:
        self._original = original
        columns = original.reader.layout.columns
        paths = [
            path for path, column in columns.items() if not column.mask and not path.startswith(_FROM_THE_SIMULATOR)
        ]
        self._steps = StoredSteps(original.reader, paths)

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._steps.begin(lane, self._original.row_of(episode_id))

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        return self._steps.advance(lanes)


@dataclass(frozen=True)
class ReplayEpisodeMaker(EpisodeMaker):
    original: StoredSource

    @property
    def budget(self) -> Budget:
        return Budget(episodes=len(self.original.ids))

    def actor(self, simulator: Simulator, lanes: int, device: str) -> ReplayActor:
        return ReplayActor(self.original)

    def start_of(self, episode_id: int) -> EpisodeStart:
        entry = self.original.reader.table[self.original.row_of(episode_id)]
        # It must stop where the stored actions run out. A limit right there would also mark the last step as truncated.
        max_steps = int(entry["length"]) if entry["truncated"] else int(entry["length"]) + 1
        return EpisodeStart(episode_id, env_seed=int(entry["seed"]), noise_seed=0, max_steps=max_steps)

    def fault_of(self, episode: EncodedEpisode) -> str | None:
        stored = EpisodeColumns.stored(self.original.reader, self.original.row_of(episode.id))
        again = EpisodeColumns.made(episode, self.layout, self.recipe.run.compression)
        # A copy that records other info keys has none of the stored ones in its layout.
        with_infos = any(column.mask for column in self.layout.columns.values())
        departure = compare(
            stored, again, was_cut=episode.length == self.start_of(episode.id).max_steps, with_infos=with_infos
        )
        return str(departure) if departure else None


def replay_makers(
    original: StoredDataset, recipe: Recipe, layout: Layout, collector: Collector
) -> dict[str, EpisodeMaker]:
    """One for each source. `layout` is that of the replayed episodes, which may have other columns."""
    reader = ColumnReader.of(original)
    makers: dict[str, EpisodeMaker] = {}
    for name in original.header.source_names:
        rows = original.rows_of(name)
        source = StoredSource(reader, rows, original.episodes["id"][rows])
        makers[name] = ReplayEpisodeMaker(recipe, name, layout, collector, source)
    return makers
