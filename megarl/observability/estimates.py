"""Estimates a model's mean score and pass@k on a validation set, and the difference of two models.

Prompts are the independent units: each gives one number, and a standard error is that of their
mean. scores.py says how failed and cut episodes count.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megarl.observability import scores
from megarl.types import EpisodeSummary

Record = dict[str, Any]


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Return the unbiased estimate of the chance that any of k samples of a prompt passes.

    It is 1 - C(n - c, k) / C(n, k), for c passes among n samples (Chen et al., 2021,
    arXiv:2107.03374). If the reward applied to fewer than k samples, any pass among them counts.
    """
    k = min(k, samples)
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


@dataclass
class SetResult:
    """Holds what one model has scored on one validation set.

    Attributes:
        by_row: for "mean" and each "pass@K", the value of each prompt by its row's number.
        counts: of all samples, and of those that failed, have no score or met a length limit.
    """

    by_row: dict[str, dict[int, float]]
    counts: dict[str, int]

    @classmethod
    def of(
        cls, episodes: Sequence[EpisodeSummary], rows: dict[int, int], ks: Sequence[int]
    ) -> "SetResult":
        """Score a set's episodes. `rows` gives the row's number for each group's id."""
        means = scores.mean_of_each_prompt(episodes)
        by_row = {"mean": {rows[group]: mean for group, mean in means.items()}}
        passes = scores.passes_of_each_prompt(episodes)
        for k in ks:
            by_row[f"pass@{k}"] = {
                rows[group]: pass_at_k(len(own), sum(own), k) for group, own in passes.items()
            }
        counts = {
            "samples": len(episodes),
            "failures": scores.count_failures(episodes),
            "unscored": sum(e.score is None or e.score.value is None for e in episodes),
            "truncated": sum(episode.finish == "length" for episode in episodes),
        }
        return cls(by_row, counts)

    def record(self) -> Record:
        """Return the set's counts, and each metric with its standard error."""
        metrics = {name: _estimate(list(own.values())) for name, own in self.by_row.items()}
        prompts = max(map(len, self.by_row.values()))
        return {"prompts": prompts, **self.counts, "metrics": metrics}


def difference(first: SetResult, second: SetResult) -> Record:
    """Return each metric of the second model less that of the first, over the prompts of both."""
    metrics = {}
    prompts = 0
    for name, before in first.by_row.items():
        after = second.by_row[name]
        changes = [after[row] - before[row] for row in before if row in after]
        prompts = max(prompts, len(changes))
        metrics[name] = _estimate(changes) | {
            "gained": sum(change > 0 for change in changes),
            "lost": sum(change < 0 for change in changes),
        }
    return {"prompts": prompts, "metrics": metrics}


def _estimate(values: list[float]) -> Record:
    """Return the mean of some prompts' values and its standard error, or None for too few."""
    stderr = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return {"value": statistics.fmean(values) if values else None, "stderr": stderr}
