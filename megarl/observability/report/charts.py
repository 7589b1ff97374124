"""Draws the HTML report's charts with Matplotlib, as inline SVG."""

import io
import math
import statistics
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

Points = Sequence[tuple[float, float]]  # steps and values

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#8c564b", "#7f7f7f", "#9467bd", "#bcbd22"),
)
_MOST_POINTS = 400
_MOST_POINTS_WITH_MARKERS = 11
_LOG_FLOOR = 1e-12
_GREY = "#888888"  # can be read on a light and on a dark page
_STYLE = {
    "svg.fonttype": "none",  # labels stay text, which keeps the page small
    "font.family": "sans-serif",
    "font.size": 9,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "grid.color": _GREY,
    "grid.alpha": 0.25,
    "lines.markersize": 3.5,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def plot(curves: dict[int, Points], logarithmic: bool = False) -> Figure:
    """Draw one metric against the step. A linear y axis includes zero.

    Args:
        curves: the points of each run, by the run's number, which chooses its colour.
        logarithmic: whether the y axis is logarithmic.
    """
    figure = Figure(figsize=(3.8, 2.2))
    axes = figure.add_axes((0.14, 0.11, 0.82, 0.81), frameon=False)
    for run, curve in curves.items():
        steps, values = zip(*_averaged(curve), strict=True)
        if logarithmic:
            values = tuple(max(value, _LOG_FLOOR) for value in values)
        marker = "o" if len(steps) <= _MOST_POINTS_WITH_MARKERS else None
        axes.plot(steps, values, color=COLOURS[run % len(COLOURS)], marker=marker, clip_on=False)
    if logarithmic:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.set_ylim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
        axes.yaxis.set_major_formatter("{x:.0e}")
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.update_datalim([(0, 0)])
        axes.autoscale_view()
        if axes.dataLim.height == 0:  # all values are zero
            axes.set_ylim(0, 1)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_xlim(0, max(1, *(curve[-1][0] for curve in curves.values())))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    return figure


def svg(curves: dict[int, Points], logarithmic: bool = False) -> str:
    """Return a chart as an <svg> element. It holds only numbers, and no text of a user's."""
    output = io.StringIO()
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = plot(curves, logarithmic)
        figure.savefig(output, format="svg", transparent=True, metadata=_NO_METADATA)
    text = output.getvalue()
    return text[text.index("<svg") :]


def _averaged(points: Points) -> Points:
    """Average neighbouring points, so that a long run does not make a large page."""
    size = math.ceil(len(points) / _MOST_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(part[-1][0], statistics.fmean(value for _, value in part)) for part in parts]
