"""The report's charts of the return against each value that `env.vary` drew."""

from urllib.parse import unquote

import numpy as np

from rollpack.common.counting import evenly_spaced
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.draws import draws_of
from rollpack.dataset.schema.variation import is_variation
from rollpack.report import charts
from rollpack.report.document import grid, note

_MOST_POINTS = 1000
_MOST_TICKS = 6
_MOST_TABLE_ROWS = 24
# Positive values that span this ratio or more get a logarithmic axis, if most of them would crowd its low end.
_WIDE_RATIO = 20
_CROWDED_MEDIAN = 0.3


def variation_section(reader: ColumnReader) -> str:
    """It is empty if nothing was varied. Without rewards, the length stands in for the return."""
    paths = sorted(filter(is_variation, reader.layout.columns))
    if not paths:
        return ""
    rows = evenly_spaced(np.arange(len(reader.table)), _MOST_POINTS)
    measure = "Return" if reader.layout.has_rewards else "Length"
    results = reader.table[measure.lower()][rows]
    figures, tables = [], []
    for path in paths:
        name, draws = unquote(path.partition("/")[2]), draws_of(reader, path, rows)
        if draws.ndim == 1 and draws.dtype.kind in "if":
            figures.append(_against_numbers(name, draws.astype(np.float64), results, measure))
        else:
            values, groups = np.unique(draws, axis=0, return_inverse=True)
            labels = [str(value) for value in values.tolist()]
            figures.append(_against_choices(name, labels, groups.ravel(), results, measure))
            tables.append(_table_of_choices(name, labels, groups.ravel(), results, measure))
    remark = note(f"From {len(rows):,} of the episodes, evenly spaced.") if len(rows) < len(reader.table) else ""
    return remark + grid(figures) + "".join(tables)


def _against_numbers(name: str, draws: np.ndarray, results: np.ndarray, measure: str) -> str:
    low, high = draws.min(), draws.max()
    across, middle = charts.fractions(draws), (low + high) / 2
    label = f"Factor on {name.removeprefix('model.')}" if name.startswith("model.") else name
    if low > 0 and high >= _WIDE_RATIO * low and np.median(across) < _CROWDED_MEDIAN:
        across, middle, label = charts.fractions(np.log(draws)), np.sqrt(low * high), f"{label} (log scale)"
    ticks = {0.0: low, 0.5: middle, 1.0: high} if low < high else {0.5: middle}
    texts = {place: charts.number(value) for place, value in ticks.items()}
    return charts.scatter(f"{measure} against {name}", across, results, (label, measure), texts)


def _against_choices(name: str, labels: list[str], groups: np.ndarray, results: np.ndarray, measure: str) -> str:
    places = (np.arange(len(labels)) + 0.5) / len(labels)
    ticks = {float(places[group]): labels[group] for group in evenly_spaced(np.arange(len(labels)), _MOST_TICKS)}
    return charts.scatter(f"{measure} against {name}", places[groups], results, (name, measure), ticks)


def _table_of_choices(name: str, labels: list[str], groups: np.ndarray, results: np.ndarray, measure: str) -> str:
    """Gives the labels in full, which a chart has little room for."""
    if len(labels) > _MOST_TABLE_ROWS:
        return ""
    own = [results[groups == group] for group in range(len(labels))]
    lines = [(label, f"{len(each):,}", charts.number(each.mean())) for label, each in zip(labels, own, strict=True)]
    return charts.table([name, "Episodes", f"Mean {measure.lower()}"], lines)
