"""Chooses episodes, and makes short animations of them to put in a page."""

import base64
import io
import logging
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from PIL import Image

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema.layout import is_pixels
from rollpack.dataset.schema.local_paths import without_folders
from rollpack.dataset.storage import episode_metadata
from rollpack.dataset.storage.episode_table import FAILED, SUCCEEDED, UNREPORTED
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import DatasetError, RollpackError
from rollpack.report.charts import number
from rollpack.report.film import Film, FilmSink, playback_rate_of, was_collected
from rollpack.report.stored_frames import StoredFrames
from rollpack.run.runner import Runner

log = logging.getLogger(__name__)

_MOST_CLIP_FRAMES = 150
_CLIP_FRAMES_PER_SECOND = 15
_LONGEST_FRAME_MILLISECONDS = 500
_CLIP_SIDE = 240
_LARGEST_CLIP_SIDE = 400
_LARGEST_CLIP_WIDTH = 960
_MOST_STORED_CLIP_BYTES = 500_000
_QUALITY, _LOW_QUALITY = 80, 40
_LONGEST_INSTRUCTION = 500


class _Pace(NamedTuple):
    """How a clip runs through its episode."""

    every: int  # A frame stands for this many steps.
    milliseconds: int  # A frame is shown this long.
    speed: float | None  # This is its multiple of real time, if the task's rate is known.


class _Clip(NamedTuple):
    """An animated WebP picture of an episode."""

    webp: bytes
    speed: float | None
    views: Sequence[tuple[str, int]] = ()  # These are the names and widths of stored views. A replay has none.


class Clips:
    """The clips of one dataset. Episodes go by their positions in it."""

    def __init__(self, dataset: StoredDataset, imports: Sequence[str], trust: bool) -> None:
        self._dataset, self._imports, self._trust = dataset, imports, trust
        self._frames = StoredFrames(dataset)
        self._rates: dict[int, float] = {}  # They go by source, since finding one may make an environment.
        episodes = dataset.episodes
        by_source = np.array([was_collected(dataset, name) for name in dataset.header.source_names])
        self._collected = by_source[episodes["source"]]
        order = np.argsort(episodes["return" if dataset.layout.has_rewards else "length"], kind="stable")
        if self._collected.any() and not self._frames.views:
            order = order[self._collected[order]]
        # These are the episodes that can be shown, by return, or by length if there are no rewards.
        self.order = order

    def median(self) -> int:
        return _middle(self.order)

    def success_and_failure(self) -> dict[str, int]:
        """The median episode of each outcome that occurs, by its label. It is empty if success is not known."""
        outcomes = self._dataset.episodes["success"][self.order]
        if not np.isin(outcomes, [SUCCEEDED, FAILED]).any():
            return {}
        # As in the success rate, an episode without a report counts as a failure.
        groups = {"Success": outcomes == SUCCEEDED, "Failure": np.isin(outcomes, [FAILED, UNREPORTED])}
        return {label: _middle(self.order[members]) for label, members in groups.items() if members.any()}

    def figures(self, positions: dict[str, int]) -> tuple[list[str], str]:
        """A figure for each labelled episode. If they cannot be shown, there are none, and the text says why."""
        wanted = sorted(set(positions.values()))
        if not self._frames.views:
            to_replay = wanted
        else:
            to_replay = [each for each in wanted if self._collected[each] and self._replay_shows_more()]
        try:
            clips = self._replayed(to_replay) if to_replay else {}
        except DatasetError:
            raise
        except RollpackError as error:
            name = self._dataset.provenance.env_name
            if not self._frames.views:
                log.warning("The report has no clips of %s. %s", name, error)
                return [], without_folders(str(error))
            log.warning("The clips of %s show its stored observations, since it cannot be replayed. %s", name, error)
            clips = {}
        clips |= {position: self._stored(position) for position in wanted if position not in clips}
        return [self._figure(label, position, clips[position]) for label, position in positions.items()], ""

    def _replay_shows_more(self) -> bool:
        """It does where the only stored pictures are observations that are small or grey."""
        return not any(
            is_pixels(view.path) or (view.is_colour and view.height >= _CLIP_SIDE) for view in self._frames.views
        )

    def _replayed(self, positions: list[int]) -> dict[int, _Clip]:
        films = [Film(self._dataset, position, _CLIP_SIDE, self._imports, self._trust) for position in positions]
        # Someone's own environment may hold something that only one process can have, such as a port.
        is_vouched_for = all(film.plan.is_known_to_repeat for film in films)
        with Runner(None if is_vouched_for else 1) as runner:
            clips = runner.run_all([film.work_for(_ClipSink(film)) for film in films])
        return {position: clip for position, [clip] in zip(positions, clips, strict=True)}

    def _stored(self, position: int) -> _Clip:
        source = int(self._dataset.episodes["source"][position])
        if source not in self._rates:
            name = self._dataset.header.source_names[source]
            self._rates[source] = playback_rate_of(self._dataset, name, self._imports, self._trust)
        pace = _pace(self._frames.last_step(position), self._rates[source])
        views = self._frames.views
        most_width = np.clip(len(views) * _CLIP_SIDE, _LARGEST_CLIP_SIDE, _LARGEST_CLIP_WIDTH)
        sizes = self._frames.sizes(_CLIP_SIDE, float(most_width))
        pictures = [Image.fromarray(frame) for frame in self._frames.pictures(position, pace.every, sizes)]
        named = [(view.name, width) for view, (width, _) in zip(views, sizes, strict=True)]
        return _Clip(_small_webp(pictures, pace.milliseconds), pace.speed, named)

    def _figure(self, label: str, position: int, clip: _Clip) -> str:
        episode = self._dataset.episodes[position]
        facts = [f"episode {position}", f"{episode['length']:,} steps"]
        if self._dataset.layout.has_rewards:
            facts.append(f"return {number(episode['return'])}")
        if clip.speed is not None:
            facts.append(f"{clip.speed:.1f}&times; speed")
        caption = f"{escape(label)}: {', '.join(facts)}"
        parts = [f"<figcaption>{caption}</figcaption>"]
        parts.append(f'<img alt="{caption}" src="data:image/webp;base64,{base64.b64encode(clip.webp).decode()}">')
        if clip.views:
            names = "".join(f'<span style="flex: {width}">{escape(name)}</span>' for name, width in clip.views)
            parts.append(f'<div class="note views">{names}</div>')
        if instruction := self._instruction(position):
            parts.append(f'<p class="instruction" dir="auto">{escape(instruction)}</p>')
        style = f' class="stored" style="--views: {len(clip.views)}"' if clip.views else ""
        return f"<figure{style}>{''.join(parts)}</figure>"

    def _instruction(self, position: int) -> str:
        episode = self._dataset.episodes[position]
        metadata = episode_metadata.decode(self._dataset.shards[episode["shard"]].read_episode_metadata(episode))
        text = metadata.get(episode_metadata.INSTRUCTION)
        if not isinstance(text, str):
            return ""
        return text if len(text) <= _LONGEST_INSTRUCTION else f"{text[:_LONGEST_INSTRUCTION]}…"


def _middle(positions: np.ndarray) -> int:
    return int(positions[len(positions) // 2])


def _pace(length: int, steps_per_second: float) -> _Pace:
    """The pace at which a clip plays in real time, or faster if that would take too many frames."""
    rate = steps_per_second or _CLIP_FRAMES_PER_SECOND
    in_real_time = max(round(rate / _CLIP_FRAMES_PER_SECOND), 1)
    milliseconds = min(round(1000 * in_real_time / rate), _LONGEST_FRAME_MILLISECONDS)
    every = max(in_real_time, divide_rounding_up(length, _MOST_CLIP_FRAMES))
    return _Pace(every, milliseconds, 1000 * every / (rate * milliseconds) if steps_per_second else None)


class _ClipSink(FilmSink):
    """Gives the film as a clip."""

    def __init__(self, film: Film) -> None:
        self._pace = _pace(film.length, film.playback_rate)
        super().__init__(film, self._pace.every)
        self._pictures: list[Image.Image] = []

    def add_frame(self, frame: np.ndarray) -> None:
        picture = Image.fromarray(frame)
        picture.thumbnail((_LARGEST_CLIP_SIDE, _LARGEST_CLIP_SIDE))  # All pictures of a clip are held at once.
        self._pictures.append(picture)

    def end_film(self) -> _Clip:
        return _Clip(_webp(self._pictures, self._pace.milliseconds, allow_mixed=True), self._pace.speed)


def _webp(pictures: list[Image.Image], milliseconds: int, **options: int) -> bytes:
    first, *rest = pictures
    buffer = io.BytesIO()
    first.save(buffer, "WEBP", save_all=True, append_images=rest, duration=milliseconds, method=1, **options)
    return buffer.getvalue()


def _small_webp(pictures: list[Image.Image], milliseconds: int) -> bytes:
    """Real cameras' pictures compress badly. Such a clip gives up quality, and then frames, but keeps its speed."""
    webp = _webp(pictures, milliseconds, quality=_QUALITY)
    if len(webp) > _MOST_STORED_CLIP_BYTES:
        webp = _webp(pictures, milliseconds, quality=_LOW_QUALITY)
    every = divide_rounding_up(len(webp), _MOST_STORED_CLIP_BYTES)
    if every > 1:
        # Counting back from the last picture keeps the one that shows how the episode ended.
        webp = _webp(pictures[::-every][::-1], every * milliseconds, quality=_LOW_QUALITY)
    return webp
