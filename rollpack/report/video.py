"""Writes one episode as an MP4 file, from a replay or from its stored frames."""

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.dataset.storage import publishing
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import InputError, import_extra, require
from rollpack.report.film import Film, FilmSink, playback_rate_of, was_collected
from rollpack.report.stored_frames import StoredFrames
from rollpack.run.runner import Runner

log = logging.getLogger(__name__)

_MOST_FRAMES_PER_SECOND = 50
_STAND_IN_RATE = 30


def write_video(
    dataset: StoredDataset, position: int, target: Path, side: int, imports: Sequence[str], trust: bool
) -> None:
    count = len(dataset.episodes)
    require(-count <= position < count, f"There is no episode {position}; the dataset has {count:,}, from 0")
    require(target.suffix.lower() == ".mp4", f"A video is written as MP4, so {target} must end in .mp4")
    _ffmpeg()  # A missing extra is reported before any work is done.
    position %= count
    try:
        film = Film(dataset, position, side, imports, trust)
    except InputError as error:
        frames = StoredFrames(dataset)
        if not frames.views:
            raise
        source = dataset.header.source_names[dataset.episodes["source"][position]]
        if was_collected(dataset, source):
            log.warning("The video shows the stored frames, since the episode cannot be replayed. %s", error)
        _write_stored(frames, position, target, playback_rate_of(dataset, source, imports, trust))
        return
    with publishing.appearing_whole(target, replace=True) as temporary, Runner(workers=1) as runner:
        runner.run_all([film.work_for(_VideoSink(film, temporary))])


def _write_stored(frames: StoredFrames, position: int, target: Path, rate: float) -> None:
    with publishing.appearing_whole(target, replace=True) as temporary, closing(_Video(temporary, rate)) as video:
        for picture in frames.pictures(position, video.every, frames.sizes()):
            video.add(picture)


class _Video:
    """Encodes an MP4 file that plays in real time, as the pictures come. It wants one for every `every` steps."""

    def __init__(self, path: Path, steps_per_second: float) -> None:
        if not steps_per_second:
            log.warning("The task's frame rate is not known, so the video shows %d steps a second.", _STAND_IN_RATE)
            steps_per_second = _STAND_IN_RATE
        self.every = math.ceil(steps_per_second / _MOST_FRAMES_PER_SECOND)
        self._path = path
        self._frames_per_second = steps_per_second / self.every
        self._encoder: Any = None

    def add(self, frame: np.ndarray) -> None:
        # The codec takes only an even height and width.
        frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
        if self._encoder is None:
            height, width, _ = frame.shape
            options = {"fps": self._frames_per_second, "quality": 8, "macro_block_size": 2, "ffmpeg_log_level": "error"}
            self._encoder = _ffmpeg().write_frames(str(self._path), (width, height), **options)
            self._encoder.send(None)  # The encoder is a generator, and this starts it.
        self._encoder.send(np.ascontiguousarray(frame))

    def close(self) -> None:
        if self._encoder is not None:
            self._encoder.close()


class _VideoSink(FilmSink):
    """Writes the film as a video."""

    def __init__(self, film: Film, path: Path) -> None:
        self._video = _Video(path, film.playback_rate)
        super().__init__(film, self._video.every)

    def add_frame(self, frame: np.ndarray) -> None:
        self._video.add(frame)

    def end_film(self) -> None:
        self._video.close()


def _ffmpeg() -> Any:
    return import_extra("imageio_ffmpeg", "video", "Video")
