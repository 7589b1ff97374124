"""Statistics that add up exactly over micro-batches, ranks and optimizer steps."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Moments:
    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    max: float = -math.inf

    @classmethod
    def of(cls, values: torch.Tensor | float) -> "Moments":
        values = torch.as_tensor(values, dtype=torch.float64).detach()
        if values.numel() == 0:
            return cls()
        sums = torch.stack([values.sum(), values.square().sum(), values.max()])
        return cls(values.numel(), *sums.tolist())

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.count + other.count,
            self.total + other.total,
            self.squares + other.squares,
            max(self.max, other.max),
        )

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def variance(self) -> float:
        """The sample variance."""
        return max(0.0, self.squares - self.total * self.mean) / max(self.count - 1, 1)


Tally = dict[str, Moments]


def tally(**values: torch.Tensor | float) -> Tally:
    return {name: Moments.of(value) for name, value in values.items()}


def merge(tallies: Iterable[Tally]) -> Tally:
    merged: Tally = {}
    for part in tallies:
        for name, moments in part.items():
            merged[name] = merged.get(name, Moments()) + moments
    return merged
