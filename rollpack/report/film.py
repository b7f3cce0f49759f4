"""Replays an episode to film it in colour and at full size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import cast

import numpy as np

from rollpack.common import global_generators
from rollpack.common.settings import changed
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage import publishing
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.base import ONLY_LANE
from rollpack.errors import RollpackError, import_extra, one_line, require
from rollpack.replay.environment import RecordedEnvironment
from rollpack.replay.episode_maker import ReplayEpisodeMaker, StoredSource
from rollpack.run.checker import Checker, Player

_MOST_FRAMES_PER_SECOND = 50


class Film:
    def __init__(self, dataset: StoredDataset, position: int, side: int, imports: Sequence[str], trust: bool) -> None:
        """`side` is the size of the pictures, for a family that can draw at any size."""
        self.position = position
        source = dataset.header.source_names[dataset.episodes["source"][position]]
        provenance, _ = dataset.provenance.root_of(source)
        require(
            provenance.recipe is not None,
            f"Episode {position} cannot be replayed, since rollpack did not collect its source, {source}",
        )
        environment = RecordedEnvironment.of(provenance, imports, trust)
        record = changed(environment.recipe.record, pixels=environment.family.film_pixels(side), infos=False)
        collector = environment.collector(record)
        stored = StoredSource(ColumnReader.of(dataset), source, np.array([position]), np.array([position]))
        self._maker = ReplayEpisodeMaker(environment.recipe, source, collector.layout, collector, stored)
        self.playback_rate = collector.playback_rate
        self.height, self.width, _ = collector.probes["pixels"].column.shape

    def frames(self, every: int) -> Iterator[np.ndarray]:
        """Pictures of the start, of every so many steps, and of the end. Raises if the replay is not as stored."""
        with closing(Checker()) as checker:
            yield from checker.stream(_frames, self._maker, self.position, every)


def _frames(player: Player, position: int, every: int) -> Iterator[np.ndarray]:
    """Runs in the checker."""
    maker = cast(ReplayEpisodeMaker, player.new_maker())
    reader, camera = cast(ColumnReader, maker.original.reader), maker.collector.probes["pixels"]
    actions = {path: reader.as_stored(path, position) for path in reader.layout.action_specs}
    observations = {
        path: itertools.islice(itertools.chain.from_iterable(reader.blocks_as_stored(path, position)), 1, None)
        for path in reader.layout.observation_specs
    }
    global_generators.assume_all_in_use()
    length = int(reader.lengths[position])
    with closing(maker.simulator(1)) as simulator:
        simulator.reset(0, int(reader.table["seed"][position]))
        yield np.array(camera.read(simulator.backend(0)))
        for step in range(length):
            outcome = simulator.step(ONLY_LANE, {path: rows[step : step + 1] for path, rows in actions.items()})
            player.show_life()
            steps_taken = step + 1
            for path, rows in observations.items():
                if not np.array_equal(outcome.columns[path][0], next(rows)):
                    raise RollpackError(
                        f"The replay of episode {position} strays from the dataset at step {step}. "
                        "`rollpack verify --replay` says what has changed."
                    )
            if steps_taken % every == 0 or steps_taken == length:
                yield np.array(camera.read(simulator.backend(0)))


def write_video(
    dataset: StoredDataset, position: int, target: Path, side: int, imports: Sequence[str], trust: bool
) -> None:
    count = len(dataset.episodes)
    require(-count <= position < count, f"There is no episode {position}; the dataset has {count:,}, from 0")
    require(target.suffix.lower() == ".mp4", f"A video is written as MP4, so {target} must end in .mp4")
    ffmpeg = import_extra("imageio_ffmpeg", "video", "Video")
    film = Film(dataset, position % count, side, imports, trust)
    every = math.ceil(film.playback_rate / _MOST_FRAMES_PER_SECOND)
    options = {"fps": film.playback_rate / every, "quality": 8, "macro_block_size": 2, "ffmpeg_log_level": "error"}
    with publishing.appearing_whole(target, replace=True) as temporary:
        try:
            with closing(ffmpeg.write_frames(str(temporary), (film.width, film.height), **options)) as encoder:
                encoder.send(None)  # The encoder is a generator, and this starts it.
                for frame in film.frames(every):
                    encoder.send(np.ascontiguousarray(frame))
        except OSError as error:
            raise RollpackError(f"ffmpeg could not write {target}: {one_line(error)}") from error
