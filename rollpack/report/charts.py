"""Small charts as inline SVG, and tables. All text that goes into them is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import pairwise

import numpy as np

_WIDTH, _HEIGHT = 300, 130
_TOP_MARGIN, _BOTTOM_MARGIN = 6, 22
_BINS = 24
_SCATTER_HEIGHT, _LEFT_MARGIN, _AXIS_MARGIN = 180, 56, 36
_LONGEST_TICK = 36
_ANCHORS_AT_THE_EDGES = {0.0: "start", 1.0: "end"}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def bars(title: str, counts: np.ndarray, labels: Sequence[str], ticks: dict[float, str]) -> str:
    """A bar chart. `ticks` labels the axis, at fractions of its width. A bar's label shows when it is pointed at."""
    floor, step = _HEIGHT - _BOTTOM_MARGIN, _WIDTH / len(counts)
    shapes = []
    for index, (count, label) in enumerate(zip(counts.tolist(), labels, strict=True)):
        height = (floor - _TOP_MARGIN) * count / max(counts.max(), 1)
        place = f'x="{index * step + 0.5:.1f}" y="{floor - height:.1f}" width="{max(step - 1, 0.5):.1f}"'
        hint = f"{escape(label)}: {count / max(counts.sum(), 1):.1%}"
        shapes.append(f'<rect {place} height="{height:.1f}"><title>{hint}</title></rect>')
    shapes.append(f'<line x1="0" x2="{_WIDTH}" y1="{floor}" y2="{floor}"/>')
    for fraction, text in ticks.items():
        anchor = _ANCHORS_AT_THE_EDGES.get(fraction, "middle")
        shapes.append(_text(text, fraction * _WIDTH, _HEIGHT - 6, anchor))
    return _figure(title, shapes, _HEIGHT)


def histogram(title: str, values: np.ndarray, among: np.ndarray | None = None) -> str:
    """A histogram. If `among` is given, the axis covers its range, so that several can be compared."""
    scale = values if among is None else among
    low, high = float(scale.min()), float(scale.max())
    if high - low <= 1e-9 * max(abs(low), 1):  # All values are equal, and bins need some width.
        low, high = low - 1, high + 1
    counts, edges = np.histogram(values.astype(np.float64), _BINS, (low, high))
    labels = [f"{number(left)} to {number(right)}" for left, right in pairwise(edges)]
    return bars(title, counts, labels, {0: number(low), 0.5: number((low + high) / 2), 1: number(high)})


def categories(title: str, values: np.ndarray, low: int, high: int) -> str:
    if high - low >= _BINS:
        return histogram(title, values)
    labels = [str(value) for value in range(low, high + 1)]
    ticks = {(index + 0.5) / len(labels): label for index, label in enumerate(labels)}
    return bars(title, np.bincount(values.astype(np.int64) - low, minlength=len(labels)), labels, ticks)


def scatter(title: str, across: np.ndarray, up: np.ndarray, labels: tuple[str, str], ticks: dict[float, str]) -> str:
    """A chart of points. `across` has fractions of the width, at which `ticks` label it. `labels` name the two axes."""
    floor, width = _SCATTER_HEIGHT - _AXIS_MARGIN, _WIDTH - _LEFT_MARGIN - _TOP_MARGIN
    low, high = float(up.min()), float(up.max())
    heights = fractions(up) * (floor - 2 * _TOP_MARGIN) + _TOP_MARGIN
    shapes = [
        f'<circle cx="{_LEFT_MARGIN + x * width:.1f}" cy="{floor - y:.1f}" r="2"/>'
        for x, y in zip(across.tolist(), heights.tolist(), strict=True)
    ]
    left = _LEFT_MARGIN - 4
    shapes.append(f'<line x1="{left}" x2="{_WIDTH}" y1="{floor}" y2="{floor}"/>')
    shapes.append(f'<line x1="{left}" x2="{left}" y1="0" y2="{floor}"/>')
    for value, height in {low: heights.min(), high: heights.max()}.items():
        shapes.append(_text(number(value), left - 3, floor - height + 4, "end"))
    for fraction, text in ticks.items():
        short = text if len(text) * len(ticks) <= _LONGEST_TICK else f"{text[: _LONGEST_TICK // len(ticks) - 1]}…"
        anchor = _ANCHORS_AT_THE_EDGES.get(fraction, "middle")
        shapes.append(_text(short, _LEFT_MARGIN + fraction * width, floor + 14, anchor))
    shapes.append(_text(labels[0], _LEFT_MARGIN + width / 2, _SCATTER_HEIGHT - 4, "middle"))
    shapes.append(f'<g transform="rotate(-90)">{_text(labels[1], -floor / 2, 11, "middle")}</g>')
    return _figure(title, shapes, _SCATTER_HEIGHT)


def fractions(values: np.ndarray) -> np.ndarray:
    """Where each value lies, from 0 for the lowest to 1 for the highest. If all are equal, they lie in the middle."""
    span = values.max() - values.min()
    return (values - values.min()) / span if span else np.full(len(values), 0.5)


def _text(text: str, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>'


def _figure(title: str, shapes: list[str], height: int) -> str:
    chart = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{chart}</figure>"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], style: str = "numbers") -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="scroll"><table class="{style}">{row(header, "th") if header else ""}{body}</table></div>'


def table_of(rows: Sequence[dict[str, str]]) -> str:
    """A table of rows that have their cells by heading, and may lack some. A heading stays after the one before it."""
    headings: list[str] = []
    for row in rows:
        for position, heading in enumerate(row):
            if heading not in headings:
                headings.insert(headings.index(list(row)[position - 1]) + 1 if position else 0, heading)
    return table(headings, [[row.get(heading, "-") for heading in headings] for row in rows])
