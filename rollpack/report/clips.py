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
from rollpack.report.film import Film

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
        return [_clip(film, label, dataset.episodes[film.position]) for label, film in films.items()], ""
    except DatasetError:
        raise
    except RollpackError as error:
        log.warning("The report has no clips of %s. %s", dataset.provenance.env_name, error)
        return [], without_folders(str(error))


def _clip(film: Film, label: str, episode: np.void) -> str:
    """It plays in real time, or faster if that would take too many frames."""
    steps_per_frame = max(
        round(film.playback_rate / _CLIP_FRAMES_PER_SECOND),
        divide_rounding_up(int(episode["length"]), _MOST_CLIP_FRAMES),
    )
    first, *rest = map(_small_picture, film.frames(steps_per_frame))
    buffer = io.BytesIO()
    milliseconds = 1000 // _CLIP_FRAMES_PER_SECOND
    first.save(buffer, "WEBP", save_all=True, append_images=rest, duration=milliseconds, allow_mixed=True, method=1)
    speed = steps_per_frame * _CLIP_FRAMES_PER_SECOND / film.playback_rate
    caption = f"{escape(label)}: episode {film.position}, return {number(episode['return'])}, {speed:.1f}&times; speed"
    source = f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="{source}"></figure>'


def _small_picture(frame: np.ndarray) -> Image.Image:
    """All pictures of a clip are held at once."""
    picture = Image.fromarray(frame)
    picture.thumbnail((_LARGEST_CLIP_SIDE, _LARGEST_CLIP_SIDE))
    return picture
