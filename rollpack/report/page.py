"""One self-contained HTML page about a dataset. It has no scripts, and fetches nothing."""

import base64
import io
import logging
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np
import tomli_w
from PIL import Image

from rollpack.dataset import spaces
from rollpack.dataset.manifest import Catalog
from rollpack.dataset.statistics import column_statistics
from rollpack.dataset.store import Store
from rollpack.errors import DatasetError, RollpackError, require
from rollpack.report import charts
from rollpack.report.charts import number
from rollpack.report.film import Film
from rollpack.report.health import spread, warnings_about
from rollpack.report.references import reference_for

log = logging.getLogger(__name__)

_SAMPLED_STEPS, _SAMPLED_IMAGE_STEPS = 200_000, 5000
_MOST_ACTION_CHARTS, _MOST_OBSERVATION_ROWS = 24, 400
_CLIP_FRAMES, _CLIP_FRAMES_PER_SECOND, _CLIP_SIZE = 150, 15, 240
_CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render_page(catalog: Catalog, imports: Sequence[str], trust: bool, clips: bool = True) -> str:
    require(len(catalog.episodes), "The dataset has no episodes yet")
    store, totals, title = Store.of(catalog), catalog.totals(), escape(catalog.header.recipe["env"]["id"])
    warnings = warnings_about(catalog) + ["The dataset is unfinished."] * (not catalog.complete)
    sections = {
        "Sources": _sources(catalog),
        "Clips": _clips(catalog, imports, trust) if clips else "",
        "Actions": _actions(store),
        "Observations": _observations(store),
        "Provenance": _provenance(catalog),
    }
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}: a rollpack dataset</title>
<style>{Path(__file__).with_name("style.css").read_text()}</style>
<h1>{title}</h1>
{_note(f"{totals['episodes']:,} episodes, {totals['steps']:,} steps, {totals['bytes'] / 1e6:,.1f} MB")}
{"".join(f'<p class="warning">{escape(text)}</p>' for text in warnings)}
{"".join(f"<h2>{name}</h2>{content}" for name, content in sections.items() if content)}
</html>
"""


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _grid(figures: Sequence[str]) -> str:
    return f'<div class="grid">{"".join(figures)}</div>'


def _sources(catalog: Catalog) -> str:
    episodes, reference = catalog.episodes, reference_for(catalog.header.recipe["env"]["id"])
    rows, figures = [], []
    for index, name in enumerate(catalog.header.sources):
        if not len(own := episodes[episodes["source"] == index]):
            continue
        returns, lengths = own["return"], own["length"]
        scores = [
            f"{number(returns.mean())} ± {number(returns.std())}",
            f"{number(returns.min())} to {number(returns.max())}",
        ]
        scores += [f"{reference.normalise(returns.mean()):,.1f}"] if reference else []
        endings = f"{own['terminated'].sum():,}", f"{(~own['terminated']).sum():,}"
        rows.append([name, f"{len(own):,}", *scores, f"{number(lengths.mean())} ± {number(lengths.std())}", *endings])
        figures.append(charts.histogram(f"Returns of {name}", returns, episodes["return"]))
        figures.append(charts.histogram(f"Lengths of {name}", lengths, episodes["length"]))
    header = ["Source", "Episodes", "Return", "Range", *([reference.name] if reference else []), "Length"]
    caveat = _note(f"{reference.name}: {reference.caveat}") if reference else ""
    return charts.table([*header, "Terminated", "Truncated"], rows) + caveat + _grid(figures[::2] + figures[1::2])


def _clips(catalog: Catalog, imports: Sequence[str], trust: bool) -> str:
    order, figures = np.argsort(catalog.episodes["return"], kind="stable"), []
    try:
        film = Film(catalog, _CLIP_SIZE, imports, trust)
        for label, position in ("Worst", order[0]), ("Median", order[len(order) // 2]), ("Best", order[-1]):
            episode = catalog.episodes[position]
            real_time = max(round(film.steps_per_second / _CLIP_FRAMES_PER_SECOND), 1)
            every = max(real_time, -(-int(episode["length"]) // _CLIP_FRAMES))
            first, *rest = map(Image.fromarray, film.frames(int(position), every))
            buffer, duration = io.BytesIO(), 1000 // _CLIP_FRAMES_PER_SECOND
            first.save(buffer, "WEBP", save_all=True, append_images=rest, duration=duration, allow_mixed=True, method=1)
            speed = every * _CLIP_FRAMES_PER_SECOND / film.steps_per_second
            caption = f"{label}: episode {position}, return {number(episode['return'])}, {speed:.1f}&times; speed"
            source = f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
            figures.append(f'<figure><figcaption>{caption}</figcaption><img alt="{caption}" src="{source}"></figure>')
    except DatasetError:
        raise
    except RollpackError as error:
        log.warning("The report has no clips. %s", error)
        return _note(f"There are none. {error}")
    return _grid(figures)


def _sample(store: Store, steps: int) -> tuple[np.ndarray, str]:
    """Episodes from all over the dataset, with about so many steps, and a note where that is not all of them."""
    rows = spread(np.arange(len(store.table)), max(len(store.sources), round(steps / store.lengths.mean())))
    return rows, _note(f"From {len(rows):,} of the episodes, evenly spaced.") if len(rows) < len(store.table) else ""


def _entry_names(path: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{path}{list(index) if index else ''}" for index in np.ndindex(shape)]


def _actions(store: Store) -> str:
    (rows, note), figures = _sample(store, _SAMPLED_STEPS), []
    for path, spec in spaces.leaves(store.layout.action_space, "actions").items():
        values = np.concatenate([store.frames(path, row) for row in rows])
        entries = values.reshape(len(values), -1).T, *(bound.ravel() for bound in spec.bounds())
        for name, own, low, high in list(zip(_entry_names(path, spec.shape), *entries, strict=True))[
            :_MOST_ACTION_CHARTS
        ]:
            figures.append(
                charts.histogram(name, own) if spec.continuous else charts.categories(name, own, int(low), int(high))
            )
    return note + _grid(figures)


def _observations(store: Store) -> str:
    images = any(column.image_chunk for path, column in store.layout.columns.items() if path != "pixels")
    (rows, note), lines = _sample(store, _SAMPLED_IMAGE_STEPS if images else _SAMPLED_STEPS), []
    for path, spec in spaces.leaves(store.layout.observation_space, "observations").items():
        mean, std, low, high = (np.ravel(each) for each in column_statistics(store, path, rows))
        if len(mean) > _MOST_OBSERVATION_ROWS:
            overall = low.min(), mean.mean(), np.sqrt((std**2).mean() + mean.var()), high.max()
            lines.append([f"{path}, all {len(mean):,} entries", *map(number, overall)])
        else:
            by_entry = zip(_entry_names(path, spec.shape), low, mean, std, high, strict=True)
            lines += [[name, *map(number, figures)] for name, *figures in by_entry]
    return note + charts.table(["Entry", "Minimum", "Mean", "Deviation", "Maximum"], lines)


def _provenance(catalog: Catalog) -> str:
    recipe = catalog.header.recipe
    rows = [("Digest", catalog.digest)]
    for name, source in recipe["sources"].items():
        keys = ("policy", "checkpoint_file", "revision", "checkpoint_sha256")
        rows.append((f"Source {name}", ", ".join(str(source[key]) for key in keys if key in source)))
    rows += [("Made with", ", ".join(f"{key} {value}" for key, value in each.items())) for each in catalog.versions]
    details = f"<details><summary>Recipe</summary><pre>{escape(tomli_w.dumps(recipe))}</pre></details>"
    return charts.table([], rows, "text") + details
