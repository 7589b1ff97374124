"""Holds statistics that add up exactly over micro-batches, ranks and steps."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Moments:
    """Holds a metric's count, sum, sum of squares and maximum, which merge exactly across ranks."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    max: float = -math.inf

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            max(self.max, other.max),
        )

    @property
    def mean(self) -> float:
        """Return the mean of a metric's recorded values."""
        return self.total / self.count

    @property
    def variance(self) -> float:
        """Return the sample variance of a metric's recorded values, with the denominator n - 1."""
        return max(0.0, self.squares - self.total * self.mean) / max(self.count - 1, 1)


Stats = dict[str, Moments]


class MetricAccumulator:
    """This accumulator keeps metrics on their device, so that the host waits only once for them."""

    def __init__(self) -> None:
        self._values: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._masks: dict[str, list[torch.Tensor]] = defaultdict(list)

    def add(self, where: torch.Tensor | None = None, /, **values: torch.Tensor) -> None:
        """Add each tensor's elements to the metric of its name, masked by `where` if given."""
        for name, value in values.items():
            self._values[name].append(value.detach().flatten())
            if where is not None:
                self._masks[name].append(where.flatten())

    def read(self) -> Stats:
        """Return the count, sum, sum of squares and maximum of each recorded metric."""
        rows = [self._moments(name) for name in self._values]
        table = torch.stack(rows).tolist() if rows else []
        return {
            name: Moments(round(count), *rest)
            for name, (count, *rest) in zip(self._values, table, strict=True)
        }

    def _moments(self, name: str) -> torch.Tensor:
        values = torch.cat(self._values[name]).double()
        masks = self._masks.get(name)
        kept = torch.cat(masks) if masks else torch.ones_like(values, dtype=torch.bool)
        candidates = torch.nn.functional.pad(values.where(kept, -math.inf), (0, 1), value=-math.inf)
        values = values.where(kept, 0.0)
        return torch.stack([kept.sum(), values.sum(), values.square().sum(), candidates.max()])


def stats_of(**values: torch.Tensor | float) -> Stats:
    """Summarize each named number or tensor as `Moments`. All must be on one device."""
    accumulator = MetricAccumulator()
    accumulator.add(**{k: torch.as_tensor(v, dtype=torch.float64) for k, v in values.items()})
    return accumulator.read()


def merge(parts: Iterable[Stats]) -> Stats:
    """Combine the statistics of several micro-batches, ranks or steps, name by name."""
    merged: Stats = {}
    for part in parts:
        for name, moments in part.items():
            merged[name] = merged.get(name, Moments()) + moments
    return merged
