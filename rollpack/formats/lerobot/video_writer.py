"""Encodes short clips on all cores, and joins them into LeRobot's videos without encoding them again."""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from io import BytesIO
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollpack.errors import InputError, import_extra, one_line, require
from rollpack.formats.lerobot import statistics
from rollpack.formats.lerobot.table_writer import new_file, place_of
from rollpack.run.machine import usable_cores

VIDEO_MEGABYTES = 200
CLIP_FRAMES = 256
# Until a file is closed, its writer holds about 60 bytes for each frame.
_MOST_FRAMES_IN_A_FILE = 2**18
_TICKS_PER_SECOND = 2**16
# From here on, the nearest float32 may be further from a time than the 0.1 ms that LeRobot tolerates.
_COARSE_SECONDS = 2048

# These three are LeRobot's defaults.
_DEFAULT_CRF = 30
_KEY_FRAME_EVERY = 2
_AV1_PRESET = 12

# All encoders together get this much memory. Each takes a fixed amount, and more for each pixel of a picture.
_MEMORY = 260 * 2**20
_BYTES_PER_ENCODER = 26 * 2**20
_BYTES_PER_PIXEL = 120


class _Codec(NamedTuple):
    encoder: str
    name: str  # This is what a reader finds in the file, as is the next.
    pixel_format: str
    preset: int | str | None
    highest_crf: int
    options: dict[str, str]


_CODECS = {
    # With so many key frames, looking further ahead would double the memory and gain nothing.
    "av1": _Codec(
        "libsvtav1", "av1", "yuv420p", _AV1_PRESET, 63, {"svtav1-params": "lp=1:lookahead=0:hierarchical-levels=2"}
    ),
    "h264": _Codec("libx264", "h264", "yuv420p", None, 51, {"bf": "0", "rc-lookahead": "2"}),
    "lossless": _Codec("libx264rgb", "h264", "gbrp", "veryfast", 0, {"bf": "0"}),
}


@dataclass(frozen=True)
class Encoding:
    """A codec and its constant rate factor."""

    codec: _Codec
    crf: int

    @classmethod
    def chosen(cls, name: str, crf: int | None) -> "Encoding":
        require(name in _CODECS, f"--codec takes one of {', '.join(_CODECS)}, not {name}")
        codec = _CODECS[name]
        if name == "lossless":
            require(crf is None, "--crf does not apply to --codec lossless. Leave it out")
            return cls(codec, 0)
        chosen_crf = _DEFAULT_CRF if crf is None else crf
        is_valid = isinstance(chosen_crf, Integral) and 1 <= chosen_crf <= codec.highest_crf
        require(is_valid, f"With {name}, --crf takes a whole number from 1 to {codec.highest_crf}, not {crf!r}")
        return cls(codec, int(chosen_crf))

    def require_fit_for(self, key: str, height: int, width: int, rate: Fraction) -> None:
        """Tries the encoder, since what it takes depends on its version."""
        av = import_extra("av", "lerobot", "Writing LeRobot's videos")
        try:
            self.encode([np.zeros((height, width, 3), np.uint8)], rate, BytesIO())
        except (av.FFmpegError, ValueError) as error:
            raise InputError(
                f"{self.codec.encoder} cannot encode {key}, of {height} by {width} pixels at {float(rate):g} frames a "
                f"second ({one_line(error)}). Choose another --codec."
            ) from error

    def encode(self, pictures: Iterable[np.ndarray], rate: Fraction, target: str | BytesIO) -> None:
        """Writes RGB pictures as an MP4 file, with one thread's worth of work."""
        import av

        os.environ.setdefault("SVT_LOG", "0")  # Otherwise each encoder prints its settings.
        options = {"g": str(_KEY_FRAME_EVERY), "crf": str(self.crf), **self.codec.options}
        if self.codec.preset:
            options["preset"] = str(self.codec.preset)
        with av.open(target, "w", format="mp4") as file:
            stream: Any = file.add_stream(self.codec.encoder, rate, options=options)
            stream.pix_fmt = "rgb24" if self.codec.pixel_format == "gbrp" else self.codec.pixel_format
            stream.thread_count = 1
            for number, picture in enumerate(pictures):
                if number == 0:
                    stream.height, stream.width = picture.shape[:2]
                frame = av.VideoFrame.from_ndarray(picture, "rgb24")
                frame.pts = number
                file.mux(stream.encode(frame))
            file.mux(stream.encode(None))

    def description(self, height: int, width: int, fps: float) -> dict[str, Any]:
        """The entry `info` of a video's feature."""
        facts = {"height": height, "width": width, "codec": self.codec.name, "pix_fmt": self.codec.pixel_format}
        facts |= {"fps": fps, "channels": 3, "g": _KEY_FRAME_EVERY, "crf": self.crf, "preset": self.codec.preset}
        return {f"video.{key}": value for key, value in facts.items()} | {"has_audio": False, "is_depth_map": False}


class Clip(NamedTuple):
    """Some frames of one camera in one episode, in a file of their own."""

    path: Path
    level_counts: np.ndarray


def encode_clip(pictures: Iterable[np.ndarray], encoding: Encoding, rate: Fraction, path: Path) -> Clip:
    """Encodes grey or RGB pictures, and counts their levels on the way."""
    counts = statistics.no_levels()

    def counted() -> Iterator[np.ndarray]:
        for picture in pictures:
            rgb = np.ascontiguousarray(np.broadcast_to(np.atleast_3d(picture), (*picture.shape[:2], 3)))
            counts[:] += statistics.count_levels(rgb)
            yield rgb

    encoding.encode(counted(), rate, str(path))
    return Clip(path, counts)


def encoded_in_order(jobs: Iterator[Callable[[], Clip]], most_pixels: int) -> Generator[Clip, None, None]:
    """Runs the jobs a little ahead of the caller, on as many threads as there are cores and as memory allows."""
    affordable = _MEMORY // (_BYTES_PER_ENCODER + _BYTES_PER_PIXEL * most_pixels)
    threads = max(1, min(usable_cores(), affordable))
    pool = ThreadPoolExecutor(threads)
    try:
        started: deque[Future[Clip]] = deque(map(pool.submit, itertools.islice(jobs, 4 * threads)))
        while started:
            started.extend(map(pool.submit, itertools.islice(jobs, 1)))
            yield started.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def timestamps(steps: np.ndarray, rate: Fraction) -> np.ndarray:
    """The times of these steps of an episode, in the float32 that LeRobot reads them as.

    Late in a very long episode they are rounded up, and the video shows its frames at those very times. Rounding down
    would not do, as torchcodec takes the first frame that is not before the time which the frame rate gives.
    """
    exact = steps / float(rate)
    rounded = exact.astype(np.float32)
    is_early = (exact >= _COARSE_SECONDS) & (rounded < exact)
    return np.where(is_early, np.nextafter(rounded, np.float32(np.inf)), rounded)


class VideoFiles:
    """The videos of one camera. Every time in them follows from a count of frames, so that none can drift."""

    def __init__(self, folder: Path, rate: Fraction) -> None:
        self._folder = folder
        self._rate = rate
        self._ticks_per_second = rate.numerator * math.ceil(_TICKS_PER_SECOND / rate.numerator)
        self._ticks_per_frame = int(self._ticks_per_second / rate)
        self._number = 0
        self._file: Any = None
        self._frames = self._bytes = 0

    def add_episode(self, clips: Iterator[Clip], length: int) -> tuple[dict[str, Any], statistics.Statistics]:
        """Takes one episode's clips from the iterator. It returns where the episode lies, and its statistics."""
        if self._bytes >= VIDEO_MEGABYTES * 2**20 or self._frames >= _MOST_FRAMES_IN_A_FILE:
            self.close()
            self._number += 1
            self._frames = self._bytes = 0
        start, counts = self._frames, statistics.no_levels()
        for first in range(0, length, CLIP_FRAMES):
            clip = next(clips)
            steps = np.arange(first, min(first + CLIP_FRAMES, length) + 1)
            self._append(clip.path, start * self._ticks_per_frame + self._ticks_of(steps))
            clip.path.unlink()
            counts += clip.level_counts
        self._frames += length
        times = {"from_timestamp": float(start / self._rate), "to_timestamp": float(self._frames / self._rate)}
        return place_of(self._number) | times, statistics.of_levels(counts, length)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _ticks_of(self, steps: np.ndarray) -> np.ndarray:
        seconds = timestamps(steps, self._rate).astype(np.float64)
        as_in_table = np.ceil(seconds * self._ticks_per_second).astype(np.int64)
        return np.where(seconds < _COARSE_SECONDS, steps * self._ticks_per_frame, as_in_table)

    def _append(self, path: Path, ticks: np.ndarray) -> None:
        """Copies a clip's frames. `ticks` says when each begins, and then when the last one ends."""
        import av

        with av.open(str(path)) as clip:
            if self._file is None:
                options = {"movflags": "faststart", "video_track_timescale": str(self._ticks_per_second)}
                self._file = av.open(str(new_file(self._folder, self._number, ".mp4")), "w", options=options)
                self._file.add_stream_from_template(clip.streams.video[0], opaque=True)
            packets = (packet for packet in clip.demux() if packet.size)
            for packet, (begin, end) in zip(packets, itertools.pairwise(ticks.tolist()), strict=True):
                packet.stream = self._file.streams.video[0]
                packet.time_base = Fraction(1, self._ticks_per_second)
                packet.pts = packet.dts = begin
                packet.duration = end - begin
                self._bytes += packet.size
                self._file.mux(packet)
