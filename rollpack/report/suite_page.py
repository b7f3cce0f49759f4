"""The page that compares the datasets of a suite."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rollpack.collectors.registry import reference_scores_of
from rollpack.dataset.storage.opening import open_dataset, suite_members
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import RollpackError, require
from rollpack.report import charts
from rollpack.report.clips import Clips
from rollpack.report.document import document, grid, note
from rollpack.report.page import all_warnings_about, charts_by_episode, histogram_of, source_rows
from rollpack.report.reproducibility import verdict_on


def render_suite_page(folder: Path, imports: Sequence[str], trust: bool, clips: bool) -> str:
    """A task that cannot be opened, or has no episodes, gets a warning and nothing else."""
    datasets: dict[str, StoredDataset] = {}
    warnings = []
    for member in suite_members(folder):
        try:
            dataset = open_dataset(member)
            require(len(dataset.episodes), "It has no episodes yet")
            warnings += [f"{member.name}: {text}" for text in all_warnings_about(dataset)]
            datasets[member.name] = dataset
        except RollpackError as error:
            warnings.append(f"{member.name} is left out. {error}")
    require(datasets, f"No task of {folder} has episodes yet")
    rewarded = {task: dataset for task, dataset in datasets.items() if dataset.layout.has_rewards}
    sections = {
        "Tasks": _tasks(datasets),
        "Returns": _histograms(rewarded, "return"),
        "Return by episode": _returns_by_episode(rewarded),
        "Lengths": _histograms(datasets, "length"),
        "Clips": _clips(datasets, imports, trust) if clips else "",
        "Provenance": _provenance(datasets),
    }
    return document(folder.name, "suite", list(datasets.values()), warnings, sections)


def _tasks(datasets: dict[str, StoredDataset]) -> str:
    rows = []
    normalised: dict[str, list[float]] = {}  # It has the score of each task, by the sentence that explains the scale.
    for task, dataset in datasets.items():
        expected = dataset.provenance.expected_return
        for source, cells in source_rows(dataset).items():
            row = {"Task": task, **cells, "Steps": f"{dataset.episodes_of(source)['length'].sum():,}"}
            rows.append(row if expected is None else row | {"Expected return": charts.number(expected)})
        reference = reference_scores_of(dataset.provenance)
        if reference and dataset.layout.has_rewards:
            scale = f"{reference.name}: {reference.explanation}"
            normalised.setdefault(scale, []).append(reference.normalise(dataset.episodes["return"].mean()))
    if len({row["Source"] for row in rows}) == 1:
        rows = [{heading: cell for heading, cell in row.items() if heading != "Source"} for row in rows]
    remarks = [f"{scale} {_averages(scores)}".strip() for scale, scores in normalised.items()]
    if unrewarded := [task for task, dataset in datasets.items() if not dataset.layout.has_rewards]:
        remarks.append(f"There are no rewards, and so no returns, in {', '.join(unrewarded)}.")
    return charts.table_of(rows) + "".join(map(note, remarks))


def _averages(scores: list[float]) -> str:
    if len(scores) == 1:
        return ""
    return f"Over its {len(scores)} tasks, the median is {np.median(scores):,.1f} and the mean {np.mean(scores):,.1f}."


def _histograms(datasets: dict[str, StoredDataset], field: str) -> str:
    """Datasets of one environment share an axis, so that they can be compared."""
    by_env: dict[str, list[np.ndarray]] = {}
    for task, dataset in datasets.items():
        by_env.setdefault(dataset.provenance.env_id or task, []).append(dataset.episodes[field])
    axes = {env: np.concatenate(values) for env, values in by_env.items()}
    figures = [
        histogram_of(task, field, dataset.episodes, axes[dataset.provenance.env_id or task])
        for task, dataset in datasets.items()
    ]
    return grid(figures)


def _returns_by_episode(datasets: dict[str, StoredDataset]) -> str:
    figures = []
    for task, dataset in datasets.items():
        figures += charts_by_episode(dataset, "return", f"Return by episode in {task}", is_large=False)
    return grid(figures)


def _clips(datasets: dict[str, StoredDataset], imports: Sequence[str], trust: bool) -> str:
    figures, reasons = [], []
    for task, dataset in datasets.items():
        clips = Clips(dataset, imports, trust)
        outcomes = {f"{task}, {label.lower()}": position for label, position in clips.success_and_failure().items()}
        own, reason = clips.figures(outcomes or {task: clips.median()})
        figures += own
        reasons += [f"There is none of {task}. {reason}"] if reason else []
    explanation = note("Each shows the median episode of its task, or of the task's successes or failures.")
    return explanation + grid(figures, "clips") + "".join(map(note, reasons))


def _provenance(datasets: dict[str, StoredDataset]) -> str:
    rows = []
    for task, dataset in datasets.items():
        provenance = dataset.provenance
        policies = dict.fromkeys(filter(None, (source.policy for source in provenance.sources.values())))
        made_by = [*policies, *(origin.description for origin in provenance.origins if origin.description)]
        rows.append((task, provenance.env_name, ", ".join(made_by), verdict_on(dataset).text, dataset.digest))
    return charts.table(["Task", "Environment", "Made by", "Reproducible", "Digest"], rows, "text")
