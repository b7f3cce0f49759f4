"""Replays an episode to film it in colour and at full size."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from rollpack.dataset import files, spaces
from rollpack.dataset.manifest import Catalog
from rollpack.dataset.store import Store
from rollpack.envs import names
from rollpack.errors import RollpackError, import_extra, one_line, require
from rollpack.jobs.replay import recorded_collector

_MOST_FRAMES_PER_SECOND = 50
_ONLY_LANE = np.zeros(1, np.intp)


class Film:
    def __init__(self, catalog: Catalog, mujoco_size: int, imports: Sequence[str], trust: bool) -> None:
        recipe = catalog.header.recipe
        pixels = {"size": mujoco_size} if names.mujoco_id(recipe["env"]["id"]) else {}
        _, self._collector = recorded_collector(recipe, imports, trust, pixels=pixels, infos=False)
        self._store = Store.of(catalog)
        self.steps_per_second = self._collector.steps_per_second
        self.size = self._collector.probes["pixels"].column.shape[:2]

    def frames(self, position: int, every: int) -> Iterator[np.ndarray]:
        """Of every so many states, and the last. Raises if the replay strays from what was stored."""
        store, look = self._store, self._collector.probes["pixels"].read
        actions = {path: store.frames(path, position) for path in spaces.leaves(store.layout.action_space, "actions")}
        stored = {
            path: store.frames(path, position) for path in spaces.leaves(store.layout.observation_space, "observations")
        }
        length = int(store.lengths[position])
        with closing(self._collector.simulator(1)) as simulator:
            simulator.reset(0, int(store.table["seed"][position]))
            yield np.array(look(simulator.subject(0)))
            for step in range(1, length + 1):
                outcome = simulator.step(_ONLY_LANE, {path: each[step - 1 : step] for path, each in actions.items()})
                if not all(np.array_equal(outcome.columns[path][0], each[step]) for path, each in stored.items()):
                    raise RollpackError(
                        f"The replay of episode {position} strays from the dataset at step {step - 1}. "
                        "`rollpack verify --replay` says what has changed."
                    )
                if step % every == 0 or step == length:
                    yield np.array(look(simulator.subject(0)))


def write_video(catalog: Catalog, position: int, target: Path, size: int, imports: Sequence[str], trust: bool) -> None:
    count = len(catalog.episodes)
    require(-count <= position < count, f"There is no episode {position}; the dataset has {count:,}, from 0")
    require(target.suffix.lower() == ".mp4", f"A video is written as MP4, so {target} must end in .mp4")
    ffmpeg = import_extra("imageio_ffmpeg", "video", "Video")
    film = Film(catalog, size, imports, trust)
    every = int(np.ceil(film.steps_per_second / _MOST_FRAMES_PER_SECOND))
    with files.appearing_whole(target) as temporary:
        options = {
            "fps": film.steps_per_second / every,
            "quality": 8,
            "macro_block_size": 2,
            "ffmpeg_log_level": "error",
        }
        try:
            with closing(ffmpeg.write_frames(str(temporary), film.size[::-1], **options)) as encoder:
                encoder.send(None)
                for frame in film.frames(position % count, every):
                    encoder.send(np.ascontiguousarray(frame))
        except OSError as error:
            raise RollpackError(f"ffmpeg could not write {target}: {one_line(error)}") from error
