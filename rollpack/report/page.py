"""One self-contained HTML page about a dataset. It has no scripts, and fetches nothing."""

import base64
import io
import logging
from collections import Counter
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np
import tomli_w
from PIL import Image
from tqdm import tqdm

from rollpack.collectors.families.registry import reference_scores
from rollpack.common.counting import divide_rounding_up, evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.statistics import column_statistics
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import DatasetError, RollpackError, require
from rollpack.report import charts
from rollpack.report.charts import number
from rollpack.report.film import Film
from rollpack.report.health import warnings_about
from rollpack.report.reproducibility import verdict_on

log = logging.getLogger(__name__)

_SAMPLED_STEPS = 200_000
_SAMPLED_IMAGE_STEPS = 5000
_MOST_ACTION_CHARTS = 24
_MOST_OBSERVATION_ROWS = 400
_MOST_TEXT_EPISODES = 1000
_MOST_TEXTS = 10
_LONGEST_TEXT = 300
_MOST_CLIP_FRAMES = 150
_CLIP_FRAMES_PER_SECOND = 15
_CLIP_SIDE = 240
_LARGEST_CLIP_SIDE = 400
_CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render_page(dataset: StoredDataset, imports: Sequence[str], trust: bool, clips: bool = True) -> str:
    require(len(dataset.episodes), "The dataset has no episodes yet")
    reader = ColumnReader.of(dataset)
    totals = dataset.totals()
    size = tqdm.format_sizeof(totals.bytes, "B")
    title = escape(dataset.provenance.env_name)
    warnings = warnings_about(dataset)
    if dataset.not_reproducible:
        warnings.insert(0, f"The dataset is not reproducible. {dataset.not_reproducible}")
    if not dataset.complete:
        warnings.append("The dataset is unfinished.")
    sections = {
        "Sources": _sources(dataset),
        "Clips": _clips(dataset, imports, trust) if clips else "",
        "Actions": _actions(reader),
        "Observations": _observations(reader),
        "Provenance": _provenance(dataset),
    }
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}: a rollpack dataset</title>
<style>{Path(__file__).with_name("style.css").read_text()}</style>
<h1>{title}</h1>
{_note(f"{totals.episodes:,} episodes, {totals.steps:,} steps, {size}")}
{"".join(f'<p class="warning">{escape(text)}</p>' for text in warnings)}
{"".join(f"<h2>{name}</h2>{content}" for name, content in sections.items() if content)}
</html>
"""


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _grid(figures: Sequence[str]) -> str:
    return f'<div class="grid">{"".join(figures)}</div>'


def _mean_and_deviation(values: np.ndarray) -> str:
    return f"{number(values.mean())} ± {number(values.std())}"


def _sources(dataset: StoredDataset) -> str:
    reference = reference_scores(dataset.provenance.env_name)
    success_rates = dataset.success_rates()
    rows, return_charts, length_charts = [], [], []
    for name in dataset.header.source_names:
        episodes = dataset.episodes_of(name)
        if not len(episodes):
            continue
        returns, lengths, terminated = episodes["return"], episodes["length"], episodes["terminated"]
        cells = {
            "Source": name,
            "Episodes": f"{len(episodes):,}",
            "Return": _mean_and_deviation(returns),
            "Range": f"{number(returns.min())} to {number(returns.max())}",
        }
        if reference:
            cells[reference.name] = f"{reference.normalise(returns.mean()):,.1f}"
        if success_rates:
            cells["Success"] = f"{success_rates[name]:.1%}" if name in success_rates else "unknown"
        cells["Length"] = _mean_and_deviation(lengths)
        cells["Terminated"] = f"{terminated.sum():,}"
        cells["Truncated"] = f"{(~terminated).sum():,}"
        rows.append(cells)
        return_charts.append(charts.histogram(f"Returns of {name}", returns, dataset.episodes["return"]))
        length_charts.append(charts.histogram(f"Lengths of {name}", lengths, dataset.episodes["length"]))
    table = charts.table(list(rows[0]), [list(cells.values()) for cells in rows])
    explanation = _note(f"{reference.name}: {reference.explanation}") if reference else ""
    return table + explanation + _grid(return_charts + length_charts)


def _clips(dataset: StoredDataset, imports: Sequence[str], trust: bool) -> str:
    worst_first = np.argsort(dataset.episodes["return"], kind="stable").tolist()
    positions = {"Worst": worst_first[0], "Median": worst_first[len(worst_first) // 2], "Best": worst_first[-1]}
    try:
        film = Film(dataset, _CLIP_SIDE, imports, trust)
        return _grid(
            [_clip(film, label, position, dataset.episodes[position]) for label, position in positions.items()]
        )
    except DatasetError:
        raise
    except RollpackError as error:
        log.warning("The report has no clips. %s", error)
        return _note(f"There are none. {error}")


def _clip(film: Film, label: str, position: int, episode: np.void) -> str:
    """It plays in real time, or faster if that would take too many frames."""
    steps_per_frame = max(
        round(film.playback_rate / _CLIP_FRAMES_PER_SECOND),
        divide_rounding_up(int(episode["length"]), _MOST_CLIP_FRAMES),
    )
    first, *rest = map(_small_picture, film.frames(position, steps_per_frame))
    buffer = io.BytesIO()
    milliseconds = 1000 // _CLIP_FRAMES_PER_SECOND
    first.save(buffer, "WEBP", save_all=True, append_images=rest, duration=milliseconds, allow_mixed=True, method=1)
    speed = steps_per_frame * _CLIP_FRAMES_PER_SECOND / film.playback_rate
    caption = f"{label}: episode {position}, return {number(episode['return'])}, {speed:.1f}&times; speed"
    source = f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="{source}"></figure>'


def _small_picture(frame: np.ndarray) -> Image.Image:
    """All pictures of a clip are held at once."""
    picture = Image.fromarray(frame)
    picture.thumbnail((_LARGEST_CLIP_SIDE, _LARGEST_CLIP_SIDE))
    return picture


def _sample(reader: ColumnReader, steps: int) -> tuple[np.ndarray, str]:
    """Episodes from all over the dataset, with about so many steps, and a note if that is not all of them."""
    count = max(len(reader.source_names), round(steps / reader.lengths.mean()))
    rows = evenly_spaced(np.arange(len(reader.table)), count)
    note = _note(f"From {len(rows):,} of the episodes, evenly spaced.") if len(rows) < len(reader.table) else ""
    return rows, note


def _entry_names(path: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{path}{list(index) if index else ''}" for index in np.ndindex(shape)]


def _actions(reader: ColumnReader) -> str:
    rows, note = _sample(reader, _SAMPLED_STEPS)
    figures = []
    for path, spec in reader.layout.action_specs.items():
        actions = np.concatenate([reader.as_stored(path, row) for row in rows])
        by_entry = actions.reshape(len(actions), -1).T
        low, high = (bound.ravel() for bound in spec.bounds())
        for entry, name in enumerate(_entry_names(path, spec.shape)[:_MOST_ACTION_CHARTS]):
            if spec.continuous:
                figures.append(charts.histogram(name, by_entry[entry]))
            else:
                figures.append(charts.categories(name, by_entry[entry], int(low[entry]), int(high[entry])))
    return note + _grid(figures)


def _observations(reader: ColumnReader) -> str:
    specs = {path: spec for path, spec in reader.layout.observation_specs.items() if spec.kind != "Text"}
    has_images = any(reader.layout.columns[path].holds_images for path in specs)
    rows, note = _sample(reader, _SAMPLED_IMAGE_STEPS if has_images else _SAMPLED_STEPS)
    lines = []
    for path, spec in specs.items():
        mean, std, low, high = (np.ravel(statistic) for statistic in column_statistics(reader, path, rows))
        if len(mean) > _MOST_OBSERVATION_ROWS:
            overall_std = np.sqrt((std**2).mean() + mean.var())
            overall = low.min(), mean.mean(), overall_std, high.max()
            lines.append([f"{path}, all {len(mean):,} entries", *map(number, overall)])
        else:
            for name, *figures in zip(_entry_names(path, spec.shape), low, mean, std, high, strict=True):
                lines.append([name, *map(number, figures)])
    numbers = charts.table(["Entry", "Minimum", "Mean", "Deviation", "Maximum"], lines) if lines else ""
    texts = [_first_texts(reader, path, rows) for path in reader.layout.observation_specs if path not in specs]
    return note + numbers + "".join(texts)


def _first_texts(reader: ColumnReader, path: str, rows: np.ndarray) -> str:
    rows = evenly_spaced(rows, _MOST_TEXT_EPISODES)
    counts = Counter(reader.gather(path, rows, np.zeros_like(rows)).tolist()).most_common(_MOST_TEXTS)
    lines = [(f"{text:.{_LONGEST_TEXT}}", f"{count / len(rows):.1%}") for text, count in counts]
    return charts.table([f"The commonest {path} at the start", "Share of episodes"], lines)


def _provenance(dataset: StoredDataset) -> str:
    rows = [("Digest", dataset.digest), ("Reproducible", verdict_on(dataset).text)]
    for name, source in dataset.provenance.sources.items():
        facts = [source.policy, source.checkpoint_file, source.revision, source.checkpoint_sha256]
        rows.append((f"Source {name}", ", ".join(filter(None, facts))))
    for versions in dataset.versions:
        rows.append(("Made with", ", ".join(f"{key} {value}" for key, value in versions.items())))
    table = charts.table([], rows, "text")
    recipe = dataset.provenance.recipe
    if recipe is None:
        return table
    return table + f"<details><summary>Recipe</summary><pre>{escape(tomli_w.dumps(recipe))}</pre></details>"
