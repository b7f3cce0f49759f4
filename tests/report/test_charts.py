from xml.etree import ElementTree

import numpy as np
import pytest

from rollpack.report import charts


def read(figure):
    """A chart, the label of its y axis, and a function that gives the value at a height, as its ticks tell it."""
    svg = ElementTree.fromstring(figure[figure.index("<svg") : figure.index("</svg>")] + "</svg>")
    axis = svg.find("g[@class='y-axis']")
    heights = [float(line.get("y1")) for line in axis.findall("line")]
    texts = [text.text.replace(",", "").replace("k", "e3").replace("M", "e6") for text in axis.findall("text")]
    assert 2 <= len(set(texts)) == len(texts) <= 6
    return svg, axis.findtext("g/text"), lambda y: np.interp(float(y), heights[::-1], list(map(float, texts))[::-1])


@pytest.mark.parametrize(
    "returns", [[-3, 0.5, 41], [1000.1, 1000.13, 1000.2], [0, 2e4, 3e6], [-1e-4, 0, 3e-4], [7] * 3]
)
def test_returns_can_be_read_off_the_y_axis(returns):
    figure = charts.by_episode("Title", np.array(returns, float), "Return", {"a": np.arange(3)}, is_large=True)
    svg, label, value_at = read(figure)
    found = [value_at(dot.get("cy")) for dot in svg.iter("circle")]
    assert label == "Return" and found == pytest.approx(returns, abs=np.ptp(returns) / 500 + 1e-9)


def test_counts_can_be_read_off_the_y_axis():
    svg, label, value_at = read(charts.categories("Title", np.repeat([0, 2], [30, 70]), ("Value", "Steps"), 0, 2))
    assert label == "Steps" and [round(value_at(bar.get("y"))) for bar in svg.iter("rect")] == [30, 0, 70]


def test_a_million_episodes_make_a_small_chart_that_tells_sources_apart_and_keeps_outliers():
    positions = np.arange(1_000_000)
    returns = np.where(positions % 2, 10.0, 50.0)
    returns[654_321] = -20
    sources = {"<expert>": positions[::2], "novice": positions[1::2]}
    figure = charts.by_episode("Title", returns, "Return", sources, is_large=True)
    assert len(figure) < 12_000 and '<b class="colour0">&#9679;</b>&nbsp;&lt;expert&gt;' in figure
    svg, _, value_at = read(figure)

    def values(colour, shape):
        points = svg.find(f"g[@class='colour{colour}']/{shape}").get("points").split()
        return {round(value_at(point.split(",")[1])) for point in points}

    assert (values(0, "polyline"), values(1, "polyline")) == ({50}, {10})
    assert (values(0, "polygon"), values(1, "polygon")) == ({50}, {10, -20})
