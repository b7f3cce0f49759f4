"""The pictures that a dataset holds, made fit to look at. Reading them needs no simulator."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
from PIL import Image

from rollpack.common.counting import evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.layout import is_pixels
from rollpack.dataset.storage.stored_dataset import StoredDataset

# An observation with a shorter side, more channels or only such low numbers is a grid of symbols, and no picture.
_SHORTEST_SIDE = 32
_MOST_CHANNELS = 16
_HIGHEST_SYMBOL = 31
_SAMPLED_FRAMES = 4
_BYTES_READ_AT_ONCE = 2**22


class View(NamedTuple):
    """A column of pictures."""

    path: str
    width: int
    height: int
    is_colour: bool
    black: float  # These two are the stored values of black and of white.
    white: float

    @property
    def name(self) -> str:
        """Its camera's name, or its key in the observation."""
        return unquote(self.path.partition("/")[2] or self.path)


class StoredFrames:
    """A dataset's `pixels`, or else those of its observations that are pictures. `views` is empty if it has neither."""

    def __init__(self, dataset: StoredDataset) -> None:
        # Only the newest frame of a stack is shown, and with no memory the reader holds no whole column.
        single = {path: replace(column, stack=0, stack_padding="") for path, column in dataset.layout.columns.items()}
        layout = dataset.layout.with_columns(single)
        self._reader = ColumnReader(layout, dataset.shards, dataset.episodes, dataset.header.source_names, memory=0)
        self.views = [view for path in layout.pixel_paths or layout.observation_specs if (view := self._view_of(path))]

    def last_step(self, position: int) -> int:
        """The number of an episode's last picture. A row that only fills the final observation's place is none."""
        episode = self._reader.table[position]
        return int(episode["length"]) - int(episode["lacks_final_observation"])

    def sizes(self, most_height: float = np.inf, most_width: float = np.inf) -> list[tuple[int, int]]:
        """The width and height of each view, so that all are equally high, and side by side are within the limits."""
        shapes = [view.width / view.height for view in self.views]
        height = min(max(view.height for view in self.views), most_height, most_width / sum(shapes))
        return [(max(round(shape * height), 1), max(round(height), 1)) for shape in shapes]

    def pictures(self, position: int, every: int, sizes: Sequence[tuple[int, int]]) -> Iterator[np.ndarray]:
        """RGB pictures of the views side by side, at the start, at every so many steps, and at the end."""
        last = self.last_step(position)
        steps = np.append(np.arange(0, last, every), last)
        columns = self._reader.layout.columns
        count = max(_BYTES_READ_AT_ONCE // sum(columns[view.path].row_bytes for view in self.views), 1)
        for start in range(0, len(steps), count):
            some = steps[start : start + count]
            blocks = [self._reader.gather(view.path, np.full(len(some), position), some) for view in self.views]
            for frames in zip(*blocks, strict=True):
                yield np.hstack(list(map(_as_rgb, frames, self.views, sizes)))

    def _view_of(self, path: str) -> View | None:
        column = self._reader.layout.columns[path]
        if not 2 <= len(column.shape) <= 4 or column.is_text or not column.row_bytes:
            return None
        height, width, channels = _channels_last(np.empty(column.shape, bool)).shape
        if not is_pixels(path):
            has_shades = column.dtype == np.uint8 or column.dtype.kind == "f"
            if not has_shades or min(height, width) < _SHORTEST_SIDE or channels > _MOST_CHANNELS:
                return None
        view = View(path, width, height, channels % 3 == 0, 0, 255)
        if column.dtype.kind != "f":
            return view if is_pixels(path) or self._sample(path).max() > _HIGHEST_SYMBOL else None
        sample = self._sample(path)
        sample = sample[np.isfinite(sample)]
        return view._replace(black=float(sample.min(initial=0)), white=float(sample.max(initial=1)))

    def _sample(self, path: str) -> np.ndarray:
        rows = evenly_spaced(np.arange(len(self._reader.table)), _SAMPLED_FRAMES)
        return self._reader.gather(path, rows, self._reader.lengths[rows] // 2)


def _channels_last(frame: np.ndarray) -> np.ndarray:
    """A frame by height, width and channel. Of a stack of whole pictures, it is the newest."""
    if frame.ndim == 4:
        frame = frame[-1]
    if frame.ndim == 2:
        return frame[..., None]
    is_so_already = frame.shape[2] in (1, 3, 4) or frame.shape[2] < frame.shape[0]
    return frame if is_so_already else frame.transpose(1, 2, 0)


def _as_rgb(frame: np.ndarray, view: View, size: tuple[int, int]) -> np.ndarray:
    frame = _channels_last(frame)
    if frame.dtype != np.uint8:
        shades = (frame.astype(np.float32) - view.black) / (view.white - view.black)
        frame = (255 * np.nan_to_num(shades).clip(0, 1)).round().astype(np.uint8)
    if frame.shape[2] == 4 and (frame[..., 3] == 255).all():  # The fourth channel only says that it is opaque.
        shown = frame[..., :3]
    else:  # Further channels are a stack of frames, with the newest last.
        shown = frame[..., -3:] if view.is_colour else frame[..., -1]
    return np.asarray(Image.fromarray(np.ascontiguousarray(shown)).resize(size).convert("RGB"))
