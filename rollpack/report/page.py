"""The page about one dataset."""

import math
from collections import Counter
from collections.abc import Sequence
from html import escape

import numpy as np
import tomli_w

from rollpack.collectors.registry import reference_scores_of
from rollpack.common.counting import evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.statistics import column_statistics
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import require
from rollpack.report import charts
from rollpack.report.charts import number
from rollpack.report.clips import Clips
from rollpack.report.document import document, grid, note
from rollpack.report.health import warnings_about
from rollpack.report.reproducibility import verdict_on
from rollpack.report.variation import variation_section

_SAMPLED_STEPS = 200_000
_SAMPLED_IMAGE_STEPS = 5000
_SAMPLED_NUMBERS = _SAMPLED_IMAGE_STEPS * 4 * 84 * 84  # Larger images than Atari's get fewer steps.
_MOST_ACTION_CHARTS = 24
_MOST_OBSERVATION_ROWS = 400
_MOST_TEXT_EPISODES = 1000
_MOST_TEXTS = 10
_LONGEST_TEXT = 300


def render_page(dataset: StoredDataset, imports: Sequence[str], trust: bool, clips: bool = True) -> str:
    require(len(dataset.episodes), "The dataset has no episodes yet")
    reader = ColumnReader.of(dataset)
    sections = {
        "Sources": _sources(dataset),
        "Episodes": _episodes(dataset),
        "Variation": variation_section(reader),
        "Clips": _clips(dataset, imports, trust) if clips else "",
        "Actions": _actions(reader),
        "Observations": _observations(reader),
        "Provenance": _provenance(dataset),
    }
    return document(dataset.provenance.env_name, "dataset", [dataset], all_warnings_about(dataset), sections)


def all_warnings_about(dataset: StoredDataset) -> list[str]:
    warnings = warnings_about(dataset)
    if dataset.not_reproducible:
        warnings.insert(0, f"The dataset is not reproducible. {dataset.not_reproducible}")
    if not dataset.complete:
        warnings.append("The dataset is unfinished.")
    return warnings


def _mean_and_deviation(values: np.ndarray) -> str:
    return f"{number(values.mean())} ± {number(values.std())}"


def source_rows(dataset: StoredDataset) -> dict[str, dict[str, str]]:
    """The cells of a table by their headings, for each source that has episodes."""
    reference = reference_scores_of(dataset.provenance)
    success_rates = dataset.success_rates()
    rows = {}
    for name, source in dataset.provenance.sources.items():
        episodes = dataset.episodes_of(name)
        if not len(episodes):
            continue
        returns, lengths, terminated = episodes["return"], episodes["length"], episodes["terminated"]
        cells = {
            "Source": name,
            "Episodes": f"{len(episodes):,}",
        }
        if dataset.layout.has_rewards:
            cells["Return"] = _mean_and_deviation(returns)
            cells["Range"] = f"{number(returns.min())} to {number(returns.max())}"
            if reference:
                cells[reference.name] = f"{reference.normalise(returns.mean()):,.1f}"
        if success_rates:
            cells["Success"] = f"{success_rates[name]:.1%}" if name in success_rates else "unknown"
        if attempts := dataset.attempts_of(name):
            cells["Attempts"] = f"{attempts.tried:,}"
            cells["Return of attempts"] = number(attempts.return_mean)
            if attempts.success_rate is not None:
                cells["Success of attempts"] = f"{attempts.success_rate:.1%}"
        cells["Length"] = _mean_and_deviation(lengths)
        cells["Terminated"] = f"{terminated.sum():,}"
        cells["Truncated"] = f"{(~terminated).sum():,}"
        if source.exploration_text:
            cells["Exploration"] = source.exploration_text
        rows[name] = cells
    return rows


def _measures(dataset: StoredDataset) -> list[str]:
    """The fields of the episode table that get charts."""
    return ["return", "length"] if dataset.layout.has_rewards else ["length"]


def histogram_of(name: str, field: str, episodes: np.ndarray, among: np.ndarray) -> str:
    """A histogram of these episodes' return or length, which covers the range of `among`."""
    label = field.capitalize()
    return charts.histogram(f"{label}s of {name}", episodes[field], (label, "Episodes"), among)


def charts_by_episode(dataset: StoredDataset, field: str, title: str, is_large: bool) -> list[str]:
    """The chart of the return or the length by episode. There are several if the sources outnumber the colours."""
    sources = [(name, rows) for name in dataset.provenance.sources if len(rows := dataset.rows_of(name))]
    groups = [dict(sources[start : start + charts.COLOURS]) for start in range(0, len(sources), charts.COLOURS)]
    return [charts.by_episode(title, dataset.episodes[field], field.capitalize(), group, is_large) for group in groups]


def _sources(dataset: StoredDataset) -> str:
    rows, reference = source_rows(dataset), reference_scores_of(dataset.provenance)
    figures = [
        histogram_of(name, field, dataset.episodes_of(name), dataset.episodes[field])
        for field in _measures(dataset)
        for name in rows
    ]
    if dataset.layout.has_rewards:
        explanation = note(f"{reference.name}: {reference.explanation}") if reference else ""
    else:
        explanation = note("The dataset has no rewards, so its episodes have no returns.")
    return charts.table_of(list(rows.values())) + explanation + grid(figures)


def _episodes(dataset: StoredDataset) -> str:
    figures = []
    for field in _measures(dataset):
        figures += charts_by_episode(dataset, field, f"{field.capitalize()} by episode", is_large=True)
    return grid(figures, "grid large")


def _clips(dataset: StoredDataset, imports: Sequence[str], trust: bool) -> str:
    clips = Clips(dataset, imports, trust)
    least, most = ("Worst", "Best") if dataset.layout.has_rewards else ("Shortest", "Longest")
    extremes = {least: int(clips.order[0]), most: int(clips.order[-1])}
    outcomes = clips.success_and_failure()
    if outcomes:
        positions = outcomes | {label: each for label, each in extremes.items() if each not in outcomes.values()}
    else:
        positions = {least: extremes[least], "Median": clips.median(), most: extremes[most]}
    figures, reason = clips.figures(positions)
    if not figures:
        return note(f"There are none. {reason}")
    remarks = []
    if len(clips.order) < len(dataset.episodes):
        remarks.append("Imported episodes cannot be filmed without stored pictures, and do not count.")
    if len(outcomes) == 1:
        remarks.append(f"No episode is known to have {'failed' if 'Success' in outcomes else 'succeeded'}.")
    return "".join(map(note, remarks)) + grid(figures, "clips")


def _sample(reader: ColumnReader, steps: int) -> tuple[np.ndarray, str]:
    """Episodes from all over the dataset, with about so many steps, and a note if that is not all of them."""
    count = max(len(reader.source_names), round(steps / reader.lengths.mean()))
    rows = evenly_spaced(np.arange(len(reader.table)), count)
    remark = note(f"From {len(rows):,} of the episodes, evenly spaced.") if len(rows) < len(reader.table) else ""
    return rows, remark


def _entry_names(path: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{path}{list(index) if index else ''}" for index in np.ndindex(shape)]


def _actions(reader: ColumnReader) -> str:
    rows, remark = _sample(reader, _SAMPLED_STEPS)
    figures, labels = [], ("Value", "Steps")
    for path, spec in reader.layout.action_specs.items():
        actions = np.concatenate([reader.as_stored(path, row) for row in rows])
        by_entry = actions.reshape(len(actions), -1).T
        low, high = (bound.ravel() for bound in spec.bounds())
        for entry, name in enumerate(_entry_names(path, spec.shape)[:_MOST_ACTION_CHARTS]):
            if spec.continuous:
                figures.append(charts.histogram(name, by_entry[entry], labels))
            else:
                figures.append(charts.categories(name, by_entry[entry], labels, int(low[entry]), int(high[entry])))
    return remark + grid(figures)


def _observations(reader: ColumnReader) -> str:
    specs = {path: spec for path, spec in reader.layout.observation_specs.items() if spec.kind != "Text"}
    has_images = any(reader.layout.columns[path].holds_images for path in specs)
    steps = _SAMPLED_STEPS
    if has_images:
        steps = min(_SAMPLED_IMAGE_STEPS, _SAMPLED_NUMBERS // sum(math.prod(spec.shape) for spec in specs.values()))
    rows, remark = _sample(reader, steps)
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
    return remark + numbers + "".join(texts)


def _first_texts(reader: ColumnReader, path: str, rows: np.ndarray) -> str:
    rows = evenly_spaced(rows, _MOST_TEXT_EPISODES)
    counts = Counter(reader.gather(path, rows, np.zeros_like(rows)).tolist()).most_common(_MOST_TEXTS)
    lines = [(f"{text:.{_LONGEST_TEXT}}", f"{count / len(rows):.1%}") for text, count in counts]
    return charts.table([f"The commonest {path} at the start", "Share of episodes"], lines)


def _provenance(dataset: StoredDataset) -> str:
    rows = [("Digest", dataset.digest), ("Reproducible", verdict_on(dataset).text)]
    for name, source in dataset.provenance.sources.items():
        facts = [source.policy, source.checkpoint_file, source.revision, source.checkpoint_sha256]
        rows.append((f"Source {name}", ", ".join(filter(None, facts)) or "an unknown policy"))
        rows += [(f"{label.capitalize()} of {name}", text) for label, text in source.facts()]
    rows += [(label.capitalize(), text) for origin in dataset.provenance.origins for label, text in origin.facts()]
    for versions in dataset.versions:
        rows.append(("Made with", ", ".join(f"{key} {value}" for key, value in versions.items())))
    recipes = [tomli_w.dumps(root.shareable_recipe) for root in dataset.provenance.roots if root.recipe]
    details = [f"<details><summary>Recipe</summary><pre>{escape(recipe)}</pre></details>" for recipe in recipes]
    return charts.table([], rows, "text") + "".join(details)
