"""Small charts as inline SVG, and tables. All text that goes into them is escaped."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from itertools import pairwise
from typing import Any

import numpy as np

COLOURS = 8  # The style sheet has this many.

_WIDTH, _LARGE_WIDTH = 300, 460
_HEIGHT, _LARGE_HEIGHT = 160, 200
_MARGIN, _LEFT_MARGIN, _BOTTOM_MARGIN = 8, 58, 36
_BINS = 24
_LONGEST_TICK = 36
_ANCHORS_AT_THE_EDGES = {0.0: "start", 1.0: "end"}
_MOST_DOTS = 300
_GROUPS_IN_A_BAND = 50


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


class _Chart:
    """Two labelled axes, and the shapes between them. The y axis covers the values in `up`, and ends on round ones."""

    def __init__(self, labels: tuple[str, str], up: np.ndarray, is_large: bool = False) -> None:
        self.shapes: list[str] = []
        self._labels = labels
        self._width, self._height = (_LARGE_WIDTH, _LARGE_HEIGHT) if is_large else (_WIDTH, _HEIGHT)
        self._floor = self._height - _BOTTOM_MARGIN
        self._y_ticks = _round_ticks(*_range_of(up), whole=up.dtype.kind in "iu")

    def x(self, fraction: Any) -> Any:
        return _LEFT_MARGIN + fraction * (self._width - _LEFT_MARGIN - _MARGIN)

    def y(self, value: Any) -> Any:
        low, high = min(self._y_ticks), max(self._y_ticks)
        return self._floor - (value - low) / (high - low) * (self._floor - _MARGIN)

    def dots(self, across: np.ndarray, up: np.ndarray) -> str:
        places = zip(self.x(across).tolist(), self.y(up).tolist(), strict=True)
        return "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"/>' for x, y in places)

    def points(self, across: np.ndarray, up: np.ndarray) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(self.x(across).tolist(), self.y(up).tolist(), strict=True))

    def figure(self, title: str, ticks: dict[float, str], below: str = "") -> str:
        """`ticks` label the x axis, at fractions of its width. `below` is HTML."""
        drawing = self._y_axis() + "".join(self.shapes) + self._x_axis(ticks)
        svg = f'<svg viewBox="0 0 {self._width} {self._height}" role="img" aria-label="{escape(title)}">{drawing}</svg>'
        return f"<figure><figcaption>{escape(title)}</figcaption>{svg}{below}</figure>"

    def _y_axis(self) -> str:
        parts = []
        for value, text in self._y_ticks.items():
            parts.append(_line(self.x(0) - 4, self.y(value), self.x(1), self.y(value)))
            parts.append(_text(text, self.x(0) - 6, self.y(value) + 4, "end"))
        label = _text(self._labels[1], -(self._floor + _MARGIN) / 2, 11, "middle")
        return f'<g class="y-axis">{"".join(parts)}<g transform="rotate(-90)">{label}</g></g>'

    def _x_axis(self, ticks: dict[float, str]) -> str:
        parts = [_line(self.x(0), self._floor, self.x(1), self._floor)]
        for fraction, text in ticks.items():
            anchor = _ANCHORS_AT_THE_EDGES.get(round(fraction, 2), "middle")
            parts.append(_text(text, self.x(fraction), self._floor + 15, anchor))
        return "".join(parts) + _text(self._labels[0], self.x(0.5), self._height - 4, "middle")


def _range_of(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-9 * max(abs(low), 1):  # All values are equal, and an axis needs some length.
        return low - 1, high + 1
    return low, high


def _round_ticks(low: float, high: float, whole: bool) -> dict[float, str]:
    """A few evenly spaced round numbers that span the range, with their texts."""
    least_step = max((high - low) / 4, 1 if whole else 0)
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
    values = [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
    unit, suffix = (1e6, "M") if step >= 5e5 else (1e3, "k") if step >= 5e3 else (1, "")
    return {value: f"{value / unit:,.12g}{suffix}" if value else "0" for value in values}


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(text: str, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bars(
    title: str, counts: np.ndarray, names: Sequence[str], labels: tuple[str, str], ticks: dict[float, str]
) -> str:
    """A bar chart. A bar's name shows when it is pointed at."""
    chart = _Chart(labels, np.array([0, max(counts.max(), 1)]))
    width = chart.x(1 / len(counts)) - chart.x(0) - 1
    for index, (count, name) in enumerate(zip(counts.tolist(), names, strict=True)):
        place = f'x="{chart.x(index / len(counts)) + 0.5:.1f}" y="{chart.y(count):.1f}"'
        size = f'width="{width:.1f}" height="{chart.y(0) - chart.y(count):.1f}"'
        hint = f"{escape(name)}: {count / max(counts.sum(), 1):.1%}"
        chart.shapes.append(f"<rect {place} {size}><title>{hint}</title></rect>")
    return chart.figure(title, ticks)


def histogram(title: str, values: np.ndarray, labels: tuple[str, str], among: np.ndarray | None = None) -> str:
    """A histogram. `labels` name the two axes. With `among`, it covers that range, so that several can be compared."""
    low, high = _range_of(values if among is None else among)
    counts, edges = np.histogram(values.astype(np.float64), _BINS, (low, high))
    names = [f"{number(left)} to {number(right)}" for left, right in pairwise(edges)]
    return _bars(title, counts, names, labels, {0: number(low), 0.5: number((low + high) / 2), 1: number(high)})


def categories(title: str, values: np.ndarray, labels: tuple[str, str], low: int, high: int) -> str:
    if high - low >= _BINS:
        return histogram(title, values, labels)
    names = [str(value) for value in range(low, high + 1)]
    ticks = {(index + 0.5) / len(names): name for index, name in enumerate(names)}
    if len(names) > _BINS // 2:  # There is room for only every other number.
        ticks = dict(list(ticks.items())[::2])
    return _bars(title, np.bincount(values.astype(np.int64) - low, minlength=len(names)), names, labels, ticks)


def scatter(title: str, across: np.ndarray, up: np.ndarray, labels: tuple[str, str], ticks: dict[float, str]) -> str:
    """A chart of points. `across` has fractions of the width, at which `ticks` label it. `labels` name the two axes."""
    chart = _Chart(labels, up)
    chart.shapes.append(chart.dots(across, up))
    room = _LONGEST_TICK // len(ticks)
    return chart.figure(
        title, {at: text if len(text) <= room else f"{text[: room - 1]}…" for at, text in ticks.items()}
    )


def by_episode(title: str, values: np.ndarray, label: str, sources: dict[str, np.ndarray], is_large: bool) -> str:
    """A chart of one value of each episode. `sources` has the positions of each one's episodes, and each gets a colour.

    A source with few episodes has a dot for each. A larger one has a line in a band, so the chart's size is bounded.
    """
    chart = _Chart(("Episode", label), values, is_large)
    first, last = min(rows[0] for rows in sources.values()), max(rows[-1] for rows in sources.values())

    def across(positions: Any) -> Any:
        return (positions - first + 0.5) / (last - first + 1)

    keys = []
    for colour, (name, rows) in enumerate(sources.items()):
        if len(rows) <= _MOST_DOTS:
            shapes = chart.dots(across(rows), values[rows])
        else:
            shapes = _band(chart, across(rows), values[rows])
        chart.shapes.append(f'<g class="colour{colour}"><title>{escape(name)}</title>{shapes}</g>')
        keys.append(f'<span><b class="colour{colour}">&#9679;</b>&nbsp;{escape(name)}</span>')
    if any(len(rows) == len(values) for rows in sources.values()):  # The only source needs no key.
        keys = []
    if any(len(rows) > _MOST_DOTS for rows in sources.values()):
        keys.append("<span>A line is the mean of nearby episodes, and its band is their range.</span>")
    ticks = {across(position): f"{position:,}" for position in (first, (first + last) // 2, last)}
    return chart.figure(title, ticks, f'<p class="note legend">{" ".join(keys)}</p>' if keys else "")


def _band(chart: _Chart, across: np.ndarray, up: np.ndarray) -> str:
    """Puts neighbours in groups, and draws a line through their means, in a band from their lows to their highs."""
    middles = np.array([group.mean() for group in np.array_split(across, _GROUPS_IN_A_BAND)])
    groups = np.array_split(up, _GROUPS_IN_A_BAND)
    lows, means, highs = np.array([(group.min(), group.mean(), group.max()) for group in groups]).T
    outline = f"{chart.points(middles, highs)} {chart.points(middles[::-1], lows[::-1])}"
    return f'<polygon points="{outline}"/><polyline points="{chart.points(middles, means)}"/>'


def fractions(values: np.ndarray) -> np.ndarray:
    """Where each value lies, from 0 for the lowest to 1 for the highest. If all are equal, they lie in the middle."""
    span = values.max() - values.min()
    return (values - values.min()) / span if span else np.full(len(values), 0.5)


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
