"""Reads an episode's frames from one of LeRobot's videos, once it has checked that they match the episode's table."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollpack.errors import import_extra, one_line
from rollpack.formats.foreign.rows import LazyRows

# A frame may lie this share of a step from its timestamp. After an hour, a float32 misses LeRobot's own 0.1 ms.
_TOLERANCE = 0.25
# FFmpeg also knows playlists, which lead to other files and to other hosts.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi"}
# A frame has the tick at which it is shown, and the tick of the key frame from which it can be decoded.
_TICKS = np.dtype([("shown", np.int64), ("key", np.int64)])
_HIGHEST_DEPTH_CODE = 2**12 - 1


class Span(NamedTuple):
    """The seconds of a video that belong to one episode."""

    path: Path
    start: float
    stop: float


class Video:
    """One file of one feature. Going through its spans in order decodes each frame once."""

    def __init__(self, path: Path, feature: dict[str, Any], fps: float) -> None:
        av = import_extra("av", "lerobot", "Reading a LeRobot dataset's videos")
        self.path = path
        self._step_seconds = 1 / fps
        self._details = (feature.get("video_info") or {}) | (feature.get("info") or {})
        try:
            self._container = av.open(str(path.absolute()), container_options=_CONTAINERS)
            self._stream = self._container.streams.video[0]
            self._ticks = np.sort(np.fromiter(self._ticks_of_frames(), _TICKS), order="shown")
        except (av.FFmpegError, IndexError, TypeError) as error:
            raise ValueError(f"needs {path}, which cannot be read as a video ({one_line(error)})") from error
        self._seconds = self._ticks["shown"] * float(self._stream.time_base)
        self._size = (self._stream.height, self._stream.width)
        self._require_shape(feature.get("shape"))
        pixel_format = self._stream.codec_context.pix_fmt or ""
        is_marked = self._details.get("is_depth_map") or self._details.get("video.is_depth_map")
        self._has_depth_codes = bool(is_marked) and pixel_format.endswith("12le")
        self._format = "gray12le" if self._has_depth_codes else "gray16le" if "gray16" in pixel_format else "rgb24"
        self._converter = av.video.reformatter.VideoReformatter()
        self._decoded: Iterator[Any] = iter(())
        self._next_position: int | None = None

    def close(self) -> None:
        self._container.close()

    def frames(self, span: Span, timestamps: np.ndarray, ends_video: bool) -> LazyRows:
        """A frame for each of an episode's timestamps. If `ends_video`, no frame may come after the span."""
        bounds = np.array([span.start, math.inf if ends_video else span.stop])
        first, end = np.searchsorted(self._seconds, bounds - self._step_seconds / 2).tolist()
        if end - first != len(timestamps):
            raise ValueError(f"has {len(timestamps):,} rows in its table, but {end - first:,} frames in {self.path}")
        seconds = self._seconds[first:end] - span.start
        is_close = np.abs(seconds - timestamps) <= _TOLERANCE * self._step_seconds
        if not is_close.all():
            step = is_close.argmin()
            raise ValueError(
                f"has step {step} at {timestamps[step]:.4f} s in its table, but at {seconds[step]:.4f} s in {self.path}"
            )
        shape, dtype = ((*self._size, 3), np.uint8) if self._format == "rgb24" else (self._size, np.uint16)

        def read(start: int, stop: int) -> np.ndarray:
            block = np.empty((stop - start, *shape), dtype)
            for step in range(start, stop):
                block[step - start] = self._picture(first + step)
            return block

        return LazyRows((len(timestamps), *shape), np.dtype(dtype), read)

    def _ticks_of_frames(self) -> Iterator[tuple[int, int]]:
        """Goes through the file without decoding it."""
        key_tick = earlier_key_tick = 0
        for packet in self._container.demux(self._stream):
            if not packet.size or packet.is_corrupt or packet.is_discard:
                continue
            if packet.is_keyframe:
                key_tick, earlier_key_tick = packet.pts, key_tick
            # A frame may be stored after a key frame but shown before it. It then builds on the frames before.
            yield packet.pts, key_tick if packet.pts >= key_tick else earlier_key_tick

    def _require_shape(self, stated: list[int] | None) -> None:
        # Datasets give the height, the width and the channels in any order, and may leave the channels out.
        fitting = [sorted([*self._size, *channels]) for channels in ([], [1], [3])]
        if stated and sorted(stated) not in fitting:
            height, width = self._size
            raise ValueError(f"has frames {height} high and {width} wide in {self.path}, where their shape is {stated}")

    def _picture(self, position: int) -> np.ndarray:
        frame = self._frame(position)
        if (frame.height, frame.width) != self._size:
            raise ValueError(f"the frames of {self.path} change their size")
        picture = self._converter.reformat(frame, format=self._format).to_ndarray()
        return _millimetres(picture, self._details) if self._has_depth_codes else picture

    def _frame(self, position: int) -> Any:
        tick, key_tick = self._ticks[position].item()
        if position != self._next_position:
            self._container.seek(key_tick, stream=self._stream)
            self._decoded = self._container.decode(self._stream)
        self._next_position = position + 1
        frame = next((frame for frame in self._decoded if frame.pts >= tick), None)
        if frame is None or frame.pts != tick or frame.is_corrupt:
            raise ValueError(f"{self.path} is damaged at {self._seconds[position]:.4f} s")
        return frame


def _millimetres(codes: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    """A depth map from its codes. They are evenly spaced between two depths, or else between their logarithms."""
    defaults = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
    stated = {name: details[f"video.{name}"] for name in defaults if details.get(f"video.{name}") is not None}
    nearest, farthest, shift, is_logarithmic = (defaults | stated).values()
    if is_logarithmic:
        metres = np.geomspace(nearest + shift, farthest + shift, _HIGHEST_DEPTH_CODE + 1) - shift
    else:
        metres = np.linspace(nearest, farthest, _HIGHEST_DEPTH_CODE + 1)
    return np.rint(metres * 1000).clip(0, 2**16 - 1).astype(np.uint16)[codes]
