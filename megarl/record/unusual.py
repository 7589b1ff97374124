"""Marks the steps of a run whose metrics stand out against the steps before them.

The code is pure, and reads only metrics. So a running job, `megarl inspect` and the report all find
the same marks, also for a run that has no record.
"""

import math
import re
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

Line = Mapping[str, float | None]  # a step's metrics

THRESHOLD = 6.0  # of a mark's degree
FIRST_STEPS = 3  # which have too few before them, and are compared with each other
HIGHEST_DEGREE = 1000.0
_WINDOW = 30
_LASTING = 5  # marks in a row, after which their level counts as the usual one


@dataclass(frozen=True)
class Mark:
    """A mark says that one metric of a step is unusual.

    Attributes:
        signal: "gradient norm", "reward", "entropy", "mismatch", "failures" or "crash".
        usual: the median of the steps before, or for a count their largest.
        degree: the distance from that, in units of those steps' spread.
    """

    step: int
    signal: str
    metric: str
    value: float
    usual: float
    degree: float

    def __str__(self) -> str:
        if self.signal == "crash":
            return "an error ended the run"
        if math.isnan(self.value):
            return f"{self.signal}: {self.metric} is not finite"
        return f"{self.signal}: {self.metric} is {self.value:.3g}, usually {self.usual:.3g}"


@dataclass(frozen=True)
class _Rule:
    """Says when a metric is unusual.

    Attributes:
        least_spread: gets the metric's median and the range of the scores. It keeps a small change
            in a very steady metric from counting.
        direction: 1 if only high values count, -1 if only low ones, and 0 if both.
    """

    signal: str
    least_spread: Callable[[float, float], float]
    direction: int = 0


_HIGHEST = "critic/score/max"
_LOWEST = "critic/score/min"
_FAILURES = re.compile(r"(reward|tools|task/[^/]+)/failures")
_GRADIENT = _Rule("gradient norm", lambda median, _: median / 3, direction=1)
_RULES = {
    "actor/grad_norm": _GRADIENT,
    "critic/grad_norm": _GRADIENT,
    "grad_norm": _GRADIENT,  # as a custom loop logs it
    "critic/score/mean": _Rule("reward", lambda _, scores: scores / 20),
    _HIGHEST: _Rule("reward", lambda _, scores: scores / 2, direction=1),
    _LOWEST: _Rule("reward", lambda _, scores: scores / 2, direction=-1),
    "actor/entropy": _Rule("entropy", lambda median, _: max(median / 20, 0.01)),
    "training/fresh_probs_diff_mean": _Rule(
        "mismatch", lambda median, _: max(median / 4, 1e-8), direction=1
    ),
}


class Marker:
    """A marker is given each step's metrics in their order, and keeps the marks that it finds."""

    def __init__(self) -> None:
        self.marks: list[Mark] = []
        self._first_steps: list[int] = []
        self._usual: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))
        self._first: defaultdict[str, dict[int, float]] = defaultdict(dict)  # values by step
        self._streaks: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, step: int, line: Line) -> list[Mark]:
        """Judge a step, and return the new marks. The first steps' marks come with the third."""
        if len(self._first_steps) < FIRST_STEPS:
            self._first_steps.append(step)
        values = {
            metric: value
            for metric, value in line.items()
            if value is not None and math.isfinite(value)
        }
        score_range = self._score_range(values)
        found = [
            Mark(step, "gradient norm", metric, math.nan, math.nan, HIGHEST_DEGREE)
            for metric in line
            if _RULES.get(metric) is _GRADIENT and metric not in values
        ]
        for metric, value in values.items():
            if metric in _RULES:
                # A gradient of zero only says that no group had two different scores.
                if value or _RULES[metric] is not _GRADIENT:
                    found += self._judge(step, metric, value, score_range)
            elif _FAILURES.fullmatch(metric):
                found += self._judge_failures(step, metric, value)
            elif metric.endswith("/skipped_updates") and value:
                found.append(Mark(step, "gradient norm", metric, value, 0, HIGHEST_DEGREE))

        strongest = {(mark.step, mark.signal): mark for mark in sorted(found, key=_strength)}
        new = sorted(strongest.values(), key=lambda mark: (mark.step, -mark.degree))
        self.marks += new
        return new

    def steps_to_hold(self, count: int) -> list[int]:
        """Return the `count` most unusual steps, counted apart for a run's first steps.

        A large gradient at the start is common, and must not crowd out a later spike.
        """
        first = [mark for mark in self.marks if mark.step in self._first_steps]
        later = [mark for mark in self.marks if mark.step not in self._first_steps]
        return most_unusual(first, count) + most_unusual(later, count)

    def _score_range(self, values: Mapping[str, float]) -> float:
        """Return how far apart a step's highest and lowest score usually are."""
        if self._usual[_HIGHEST] and self._usual[_LOWEST]:
            high = _upper_quartile(self._usual[_HIGHEST])
            low = -_upper_quartile(-score for score in self._usual[_LOWEST])
            return max(high - low, 0.0) or max(abs(high), abs(low)) or 1.0
        # Most of the first steps may have the same bad row, so the narrowest counts.
        highs = [*self._first[_HIGHEST].values(), values.get(_HIGHEST, 0.0)]
        lows = [*self._first[_LOWEST].values(), values.get(_LOWEST, 0.0)]
        # Where all scores of a step are equal, their size stands for their range.
        ranges = [abs(high - low or high) for high, low in zip(highs, lows, strict=False)]
        return min(filter(None, ranges), default=1.0)

    def _judge(self, step: int, metric: str, value: float, score_range: float) -> list[Mark]:
        usual = self._usual[metric]
        if not usual:
            return self._judge_first(step, metric, value, score_range)
        mark = _compare(step, metric, value, list(usual), score_range)
        streak = self._streaks[metric]
        if mark is None:
            usual.append(value)
            streak.clear()
            return []
        streak.append(value)
        if len(streak) == _LASTING:
            usual.clear()
            usual.extend(streak)
            streak.clear()
        return [mark]

    def _judge_first(self, step: int, metric: str, value: float, score_range: float) -> list[Mark]:
        first = self._first[metric]
        first[step] = value
        if len(first) < FIRST_STEPS:
            return []
        marks = []
        for judged, own in first.items():
            others = [other for number, other in first.items() if number != judged]
            if metric in (_HIGHEST, _LOWEST):
                others = [min(others) if metric == _HIGHEST else max(others)]
            mark = _compare(judged, metric, own, others, score_range)
            if mark:
                marks.append(mark)
            else:
                self._usual[metric].append(own)
        return marks

    def _judge_failures(self, step: int, metric: str, count: float) -> list[Mark]:
        """Mark a count that is more than twice as high as any of the latest."""
        earlier = self._usual[metric]
        most = max(earlier, default=0.0)
        earlier.append(count)
        if count <= 2 * most:
            return []
        degree = min(THRESHOLD * count / max(2 * most, 1), HIGHEST_DEGREE)
        return [Mark(step, "failures", metric, count, most, degree)]


def find_marks(lines: Iterable[Line]) -> list[Mark]:
    """Return the marks of a run by step, given the lines of its metrics.jsonl."""
    marker = Marker()
    for line in lines:
        if line["step"]:
            marker.add(int(line["step"]), line)
    return sorted(marker.marks, key=lambda mark: (mark.step, -mark.degree))


def most_unusual(marks: Iterable[Mark], count: int) -> list[int]:
    """Return the steps with the strongest marks, in that order. Of equals the earlier wins."""
    ranked = sorted(marks, key=_strength, reverse=True)
    return list(dict.fromkeys(mark.step for mark in ranked))[:count]


def _strength(mark: Mark) -> tuple[float, int, bool]:
    return mark.degree, -mark.step, mark.metric.startswith("task/")


def _compare(
    step: int, metric: str, value: float, others: list[float], score_range: float
) -> Mark | None:
    rule = _RULES[metric]
    median = statistics.median(others)
    # For normal noise, 1.15 standard deviations are the upper quartile of the distances.
    spread = _upper_quartile(abs(other - median) for other in others) / 1.15
    spread = max(spread, rule.least_spread(median, score_range), math.ulp(0))
    spread *= 1 + 3 / len(others)  # few steps say little of their spread
    distance = rule.direction * (value - median) if rule.direction else abs(value - median)
    if distance < THRESHOLD * spread:
        return None
    return Mark(step, rule.signal, metric, value, median, min(distance / spread, HIGHEST_DEGREE))


def _upper_quartile(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) * 3 // 4]
