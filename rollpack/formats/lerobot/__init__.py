"""LeRobot's format v3.0: Parquet tables with a row for each frame, and MP4 videos, each file with many episodes."""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from pathlib import Path

from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import InputError, one_line, require
from rollpack.formats.base import DatasetFormat
from rollpack.formats.foreign.episodes import ForeignDataset
from rollpack.formats.lerobot.features import Features, features_of
from rollpack.formats.lerobot.reader import find_dataset
from rollpack.formats.lerobot.table_writer import import_arrow
from rollpack.formats.lerobot.video_writer import Encoding
from rollpack.formats.lerobot.writer import VERSION, write_export
from rollpack.replay.environment import frame_rate_of

_FILE = r"chunk-\d+/file-\d+"
# This is large enough for television's 30000/1001 frames a second.
_LARGEST_DENOMINATOR = 1001
_LOWEST_FPS, _HIGHEST_FPS = 0.01, 10_000


class LerobotFormat(DatasetFormat):
    """A folder. A suite becomes one dataset of many tasks."""

    file_pattern = (
        rf"meta/(info|stats|rollpack)\.json|meta/tasks\.parquet|(data|meta/episodes)/{_FILE}\.parquet"
        rf"|videos/[^/]+/{_FILE}\.mp4"
    )
    options = ("codec", "crf", "fps")
    hub_tag = VERSION

    # The check finds these, for the writing that follows it.
    _features: Features
    _rate: Fraction

    def __init__(
        self,
        imports: Sequence[str] = (),
        trust: bool = False,
        codec: str = "av1",
        crf: int | None = None,
        fps: float | None = None,
    ) -> None:
        super().__init__(imports, trust)
        is_rate = isinstance(fps, Real) and _LOWEST_FPS <= fps <= _HIGHEST_FPS
        require(fps is None or is_rate, f"--fps takes a number from {_LOWEST_FPS} to {_HIGHEST_FPS:,}, not {fps!r}")
        self._encoding = Encoding.chosen(codec, crf)
        self._given_fps = fps

    @staticmethod
    def find(path: Path) -> ForeignDataset | None:
        return find_dataset(path)

    def check(self, dataset: StoredDataset, name: str) -> None:
        self.check_suite({"": dataset}, name)

    def check_suite(self, datasets: dict[str, StoredDataset], name: str) -> None:
        import_arrow()
        self._features = features_of(datasets)
        fps = self._given_fps or self._shared_fps(datasets)
        self._rate = Fraction(float(fps)).limit_denominator(_LARGEST_DENOMINATOR)
        for key, camera in self._features.cameras.items():
            self._encoding.require_fit_for(key, camera.height, camera.width, self._rate)

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        self.write_suite({"": dataset}, path, name)

    def write_suite(self, datasets: dict[str, StoredDataset], path: Path, name: str) -> None:
        write_export(datasets, path, self._features, self._rate, self._encoding)

    def _shared_fps(self, datasets: dict[str, StoredDataset]) -> float:
        roots = [(task, root) for task, dataset in datasets.items() for root in dataset.provenance.roots]
        (first_name, first_fps), *others = [(task or root.env_name, self._fps_of(root)) for task, root in roots]
        for name, fps in others:
            require(
                math.isclose(fps, first_fps),
                f"A LeRobot dataset has one frame rate, but {first_name} has {first_fps:g} steps a second and {name} "
                f"has {fps:g}. Export them one by one",
            )
        return first_fps

    def _fps_of(self, root: Provenance) -> float:
        need = f"LeRobot needs the number of steps in a second of {root.env_name}"
        try:
            fps = frame_rate_of(root, self.imports, self.trust)
        except InputError as error:
            raise InputError(f"{need}. Give it with --fps, or let rollpack look it up: {one_line(error)}") from error
        require(fps, f"{need}, which is not known. Give it with --fps")
        return fps
