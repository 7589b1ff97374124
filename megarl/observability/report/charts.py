"""Draws the HTML report's charts with Matplotlib, as inline SVG."""

import io
import math
import re
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

Points = Sequence[tuple[float, float]]  # steps and values

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three more.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#8c564b", "#7f7f7f", "#9467bd", "#bcbd22"),
)
_MOST_POINTS = 250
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
    "lines.linewidth": 1.3,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def plot(curves: dict[int, Points], logarithmic: bool = False, last_step: float = 1) -> Figure:
    """Draw one metric against the step. A linear y axis includes zero.

    A long curve is drawn as the means of neighbouring steps, in a band from their lowest to their
    highest value. So the page stays small, and no spike is lost.

    Args:
        curves: the points of each run, by the run's number, which chooses its colour.
        logarithmic: whether the y axis is logarithmic.
        last_step: the x axis reaches at least so far.
    """
    figure = Figure(figsize=(3.8, 2.2))
    axes = figure.add_axes((0.14, 0.11, 0.82, 0.81), frameon=False)
    for run, curve in curves.items():
        steps, values = np.array(curve, float).T
        if logarithmic:
            values = np.maximum(values, _LOG_FLOOR)
        colour = COLOURS[run % len(COLOURS)]
        if len(steps) > _MOST_POINTS:
            starts = np.arange(0, len(steps), math.ceil(len(steps) / _MOST_POINTS))
            sizes = np.diff(starts, append=len(steps))
            lowest = np.minimum.reduceat(values, starts)
            highest = np.maximum.reduceat(values, starts)
            steps = np.add.reduceat(steps, starts) / sizes
            values = np.add.reduceat(values, starts) / sizes
            axes.fill_between(steps, lowest, highest, color=colour, alpha=0.3, linewidth=0.8)
        marker = "o" if len(steps) <= _MOST_POINTS_WITH_MARKERS else None
        axes.plot(steps, values, color=colour, marker=marker, clip_on=False)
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
    axes.set_xlim(0, max(1, last_step, *(curve[-1][0] for curve in curves.values())))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    return figure


def svg(
    curves: dict[int, Points], logarithmic: bool, points: Sequence[tuple[int, float | None]]
) -> tuple[str, list[tuple[float, float]]]:
    """Return a chart as an <svg> element, which holds only numbers, and where some points lie.

    Each place is in per cent from the left and from the top. A point without a value lies at the
    top of the plot.
    """
    output = io.StringIO()
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = plot(curves, logarithmic, max((step for step, _ in points), default=1))
        figure.savefig(output, format="svg", transparent=True, metadata=_NO_METADATA)
    (axes,) = figure.axes
    bottom, top = axes.get_ylim()
    places = []
    for step, value in points:
        point = (step, top if value is None else max(value, bottom))
        x, y = (axes.transData - figure.transFigure).transform(point)
        places.append((round(100 * float(x), 2), round(100 * float(1 - y), 2)))
    text = output.getvalue()
    return re.sub(r' d="[^"]*"', _compact_path, text[text.index("<svg") :]), places


def _compact_path(path: re.Match[str]) -> str:
    """Cut a path's coordinates to a tenth of a point, which halves its size."""
    return re.sub(r"(\.\d)\d+", r"\1", path[0]).replace(" \n", "")
