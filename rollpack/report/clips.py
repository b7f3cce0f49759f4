"""Short animations of episodes, to put in a page."""

import base64
import io
import logging
from collections.abc import Sequence
from html import escape

import numpy as np
from PIL import Image

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema.local_paths import without_folders
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import DatasetError, RollpackError
from rollpack.report.charts import number
from rollpack.report.film import Film, FilmSink
from rollpack.run.runner import Runner

log = logging.getLogger(__name__)

_MOST_CLIP_FRAMES = 150
_CLIP_FRAMES_PER_SECOND = 15
_CLIP_SIDE = 240
_LARGEST_CLIP_SIDE = 400


def worst_first(dataset: StoredDataset) -> list[int]:
    """The positions of the episodes, by return. Imported ones cannot be filmed, so they count only if all are."""
    has_recipe = [dataset.provenance.root_of(source)[0].recipe is not None for source in dataset.header.source_names]
    order = np.argsort(dataset.episodes["return"], kind="stable")
    collected = order[np.array(has_recipe)[dataset.episodes["source"][order]]]
    return list(map(int, collected if len(collected) else order))


def clips_of(
    dataset: StoredDataset, positions: dict[str, int], imports: Sequence[str], trust: bool
) -> tuple[list[str], str]:
    """A figure for each labelled episode. If they cannot be filmed, there are none, and the text says why."""
    try:
        films = {label: Film(dataset, position, _CLIP_SIDE, imports, trust) for label, position in positions.items()}
        # Someone's own environment may hold something that only one process can have, such as a port.
        is_vouched_for = all(film.plan.is_known_to_repeat for film in films.values())
        with Runner(None if is_vouched_for else 1) as runner:
            clips = runner.run_all([film.work_for(_ClipSink(film)) for film in films.values()])
    except DatasetError:
        raise
    except RollpackError as error:
        log.warning("The report has no clips of %s. %s", dataset.provenance.env_name, error)
        return [], without_folders(str(error))
    returns = dataset.episodes["return"]
    filmed = zip(films.items(), clips, strict=True)
    return [_figure(film, label, returns[film.position], clip) for (label, film), [clip] in filmed], ""


def _steps_per_frame(film: Film) -> int:
    """The steps that make the clip play in real time, or more if that would take too many frames."""
    in_real_time = round(film.playback_rate / _CLIP_FRAMES_PER_SECOND)
    return max(in_real_time, divide_rounding_up(film.length, _MOST_CLIP_FRAMES))


class _ClipSink(FilmSink):
    """Gives the film as an animated WebP picture."""

    def __init__(self, film: Film) -> None:
        super().__init__(film, _steps_per_frame(film))
        self._pictures: list[Image.Image] = []

    def add_frame(self, frame: np.ndarray) -> None:
        picture = Image.fromarray(frame)
        picture.thumbnail((_LARGEST_CLIP_SIDE, _LARGEST_CLIP_SIDE))  # All pictures of a clip are held at once.
        self._pictures.append(picture)

    def end_film(self) -> bytes:
        first, *rest = self._pictures
        buffer = io.BytesIO()
        milliseconds = 1000 // _CLIP_FRAMES_PER_SECOND
        first.save(buffer, "WEBP", save_all=True, append_images=rest, duration=milliseconds, allow_mixed=True, method=1)
        return buffer.getvalue()


def _figure(film: Film, label: str, score: float, clip: bytes) -> str:
    speed = _steps_per_frame(film) * _CLIP_FRAMES_PER_SECOND / film.playback_rate
    caption = f"{escape(label)}: episode {film.position}, return {number(score)}, {speed:.1f}&times; speed"
    source = f"data:image/webp;base64,{base64.b64encode(clip).decode()}"
    return f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="{source}"></figure>'
