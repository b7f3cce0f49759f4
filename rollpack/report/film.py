"""Replays an episode to film it in colour and at full size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollpack.common import global_generators
from rollpack.common.settings import changed
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.base import Outcome, Simulator, SimulatorWrapper
from rollpack.errors import InputError, RollpackError, require
from rollpack.recipes.plan import Plan
from rollpack.replay.environment import RecordedEnvironment, frame_rate_of
from rollpack.replay.groups import replay_groups
from rollpack.replay.plan import ReplayPlan
from rollpack.run.ids import ListedIds
from rollpack.run.sinks import Sink
from rollpack.run.work import Work


def was_collected(dataset: StoredDataset, source: str) -> bool:
    return dataset.provenance.root_of(source)[0].recipe is not None


def playback_rate_of(dataset: StoredDataset, source: str, imports: Sequence[str], trust: bool) -> float:
    """A source's steps in a second, or 0 if that is not known or if the environment cannot be made here."""
    try:
        return frame_rate_of(dataset.provenance.root_of(source)[0], imports, trust)
    except InputError:
        return 0


class Film:
    """One stored episode, with a camera on its environment."""

    def __init__(self, dataset: StoredDataset, position: int, side: int, imports: Sequence[str], trust: bool) -> None:
        """`side` is the size of the pictures, for a family that can draw at any size."""
        self.position = position
        self.length = int(dataset.episodes["length"][position])
        source_name = dataset.header.source_names[dataset.episodes["source"][position]]
        require(
            was_collected(dataset, source_name),
            f"Episode {position} has no stored pictures. It cannot be replayed either, since rollpack did not collect "
            "it",
        )
        [(group, name, source)] = [
            (group, name, source)
            for group in replay_groups(dataset, ColumnReader.of(dataset))
            for name, source in group.sources.items()
            if source.name == source_name
        ]
        environment = RecordedEnvironment.of(group.provenance, imports, trust)
        record = changed(environment.recipe.record, pixels=environment.family.film_pixels(side), infos=False)
        collector = environment.collector(record)
        # Only some steps are drawn, so the pictures are no column.
        layout = group.layout_for(collector).without_probes_and_info_keys()
        # The pictures are true if the observations and the end are.
        unseen = tuple(path for path in layout.columns if not path.startswith(("observations", "terminations")))
        recipe = changed(environment.recipe, record=record)
        self.plan = ReplayPlan(recipe, name, layout, collector, source, may_differ=unseen)
        self._ids = source.ids[source.rows == position].tolist()
        self.playback_rate = collector.frame_rate

    def work_for(self, sink: "FilmSink") -> Work:
        return Work(self.plan, ListedIds(self._ids), sink)


class FilmSink(Sink):
    """Takes pictures of the start, of every so many steps, and of the end. It fails if the replay is not as stored."""

    def __init__(self, film: Film, every: int) -> None:
        self._position, self._length, self._every = film.position, film.length, every

    def add_frame(self, frame: np.ndarray) -> None:
        raise NotImplementedError

    def end_film(self) -> Any:
        """Finishes the film, and gives what the runner's caller is to get."""
        raise NotImplementedError

    def open(self, plan: Plan) -> None:
        super().open(plan)
        global_generators.assume_all_in_use()  # Otherwise the episode might begin again, in the middle of the film.

    def watch(self, simulator: Simulator) -> Simulator:
        def on_step(steps_taken: int) -> None:
            if steps_taken % self._every == 0 or steps_taken == self._length:
                self.add_frame(np.array(self.plan.collector.probes["pixels"].read(simulator.backend(0))))

        return _Counted(simulator, on_step)

    def take(self, episode: EncodedEpisode) -> Any:
        fault = self.plan.fault_of(episode)
        if fault:
            raise RollpackError(
                f"The replay of episode {self._position} strays from the dataset: it {fault}. "
                "`rollpack verify --replay` says what has changed."
            )
        return self.end_film()


class _Counted(SimulatorWrapper):
    """A simulator of one lane, which calls a function with the steps taken after its reset and after each step."""

    def __init__(self, simulator: Simulator, on_step: Callable[[int], None]) -> None:
        super().__init__(simulator)
        self._on_step = on_step
        self._steps_taken = 0

    def reset(self, lane: int, seed: int) -> Arrays:
        first_rows = self._simulator.reset(lane, seed)
        self._on_step(0)
        return first_rows

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        outcome = self._simulator.step(lanes, actions)
        self._steps_taken += 1
        self._on_step(self._steps_taken)
        return outcome
