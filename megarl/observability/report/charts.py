"""Scales metric curves to SVG coordinates, which page.html draws.

No plotting library is used: the page runs no scripts and takes its colours from the reader's light
or dark theme, and matplotlib would be a large dependency for two axes.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

Points = Sequence[tuple[float, float]]
LEFT, RIGHT, TOP, BOTTOM = 48, 348, 10, 180  # the plot's edges in SVG coordinates; y grows downward
_MOST_POINTS = 400
_FLOOR = 1e-12  # of a logarithmic axis


@dataclass
class Chart:
    """One metric against the step, in SVG coordinates. A tick is a coordinate and its label."""

    title: str
    metric: str
    lines: dict[int, Points]  # by the run's number
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """About five round numbers (steps of 1, 2 or 5 times a power of ten) that span the range."""
    if high - low <= 1e-9 * abs(high):
        high = low + (abs(low) or 1)
    rough = max((high - low) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [step * i for i in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


def _downsampled(points: Points) -> Points:
    """Average neighbouring points, so that a long run does not make a large page."""
    size = math.ceil(len(points) / _MOST_POINTS)
    parts = (points[i : i + size] for i in range(0, len(points), size))
    return [(part[-1][0], statistics.fmean(y for _, y in part)) for part in parts]


def chart(title: str, metric: str, curves: dict[int, Points], logarithmic: bool = False) -> Chart:
    """Put each run's (step, value) points on shared axes. A linear y axis includes zero."""
    curves = {
        run: [(x, math.log10(max(y, _FLOOR)) if logarithmic else y) for x, y in _downsampled(curve)]
        for run, curve in curves.items()
    }
    steps, values = zip(*(point for points in curves.values() for point in points), strict=True)
    xs = _ticks(0, max(steps), least_step=1)
    ys = _ticks(min(values) if logarithmic else min(0, *values), max(values), logarithmic)

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (x - xs[0]) / (xs[-1] - xs[0]), 1)

    def down(y: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (y - ys[0]) / (ys[-1] - ys[0]), 1)

    return Chart(
        title,
        metric,
        {run: [(across(x), down(y)) for x, y in points] for run, points in curves.items()},
        [(across(x), f"{x:g}") for x in xs],
        [(down(y), f"1e{y:.0f}" if logarithmic else f"{y:g}") for y in ys],
    )
