"""Replays an episode to film it in colour and at full size."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.common import global_generators
from rollpack.common.settings import changed
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage import publishing
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.base import Outcome, Simulator, SimulatorWrapper
from rollpack.errors import RollpackError, import_extra, require
from rollpack.recipes.plan import Plan
from rollpack.replay.environment import RecordedEnvironment
from rollpack.replay.groups import replay_groups
from rollpack.replay.plan import ReplayPlan
from rollpack.run.ids import ListedIds
from rollpack.run.runner import Runner
from rollpack.run.sinks import Sink
from rollpack.run.work import Work

_MOST_FRAMES_PER_SECOND = 50


class Film:
    """One stored episode, with a camera on its environment."""

    def __init__(self, dataset: StoredDataset, position: int, side: int, imports: Sequence[str], trust: bool) -> None:
        """`side` is the size of the pictures, for a family that can draw at any size."""
        self.position = position
        self.length = int(dataset.episodes["length"][position])
        source_name = dataset.header.source_names[dataset.episodes["source"][position]]
        require(
            dataset.provenance.root_of(source_name)[0].recipe is not None,
            f"Episode {position} cannot be replayed, since rollpack did not collect its source, {source_name}",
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
        self.playback_rate = collector.playback_rate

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


class _VideoSink(FilmSink):
    """Encodes an MP4 file as the pictures come."""

    def __init__(self, film: Film, path: Path) -> None:
        every = math.ceil(film.playback_rate / _MOST_FRAMES_PER_SECOND)
        super().__init__(film, every)
        self._path = path
        self._frames_per_second = film.playback_rate / every
        self._encoder: Any = None

    def add_frame(self, frame: np.ndarray) -> None:
        if self._encoder is None:
            height, width, _ = frame.shape
            options = {"fps": self._frames_per_second, "quality": 8, "macro_block_size": 2, "ffmpeg_log_level": "error"}
            self._encoder = _ffmpeg().write_frames(str(self._path), (width, height), **options)
            self._encoder.send(None)  # The encoder is a generator, and this starts it.
        self._encoder.send(np.ascontiguousarray(frame))

    def end_film(self) -> None:
        self._encoder.close()


def _ffmpeg() -> Any:
    return import_extra("imageio_ffmpeg", "video", "Video")


def write_video(
    dataset: StoredDataset, position: int, target: Path, side: int, imports: Sequence[str], trust: bool
) -> None:
    count = len(dataset.episodes)
    require(-count <= position < count, f"There is no episode {position}; the dataset has {count:,}, from 0")
    require(target.suffix.lower() == ".mp4", f"A video is written as MP4, so {target} must end in .mp4")
    _ffmpeg()  # A missing extra is reported before any work is done.
    film = Film(dataset, position % count, side, imports, trust)
    with publishing.appearing_whole(target, replace=True) as temporary, Runner(workers=1) as runner:
        runner.run_all([film.work_for(_VideoSink(film, temporary))])
