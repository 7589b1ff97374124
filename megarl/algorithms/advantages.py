"""From scores to rewards, and from rewards to advantages."""

import statistics
from collections.abc import Callable, Sequence

import torch

from megarl.config import AlgorithmConfig
from megarl.types import EpisodeSummary, Key


def shaped_rewards(
    summaries: Sequence[EpisodeSummary], algorithm: AlgorithmConfig, response_limit: int
) -> dict[Key, float]:
    """The score, less DAPO's penalty, which grows over the last tokens before the limit."""
    buffer = algorithm.overlong_buffer or response_limit / 5
    return {
        s.key: s.score.value
        - algorithm.overlong_penalty * max(0.0, s.sampled - (response_limit - buffer)) / buffer
        for s in summaries
    }


def _centred(rewards: Sequence[float]) -> list[float]:
    # `statistics` works in exact fractions, so a constant group gives exactly 0.
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def _standardised(rewards: Sequence[float]) -> list[float]:
    scale = statistics.stdev(rewards) + 1e-6
    return [value / scale for value in _centred(rewards)]


def _leave_one_out(rewards: Sequence[float]) -> list[float]:
    return [value * len(rewards) / (len(rewards) - 1) for value in _centred(rewards)]


# From the rewards of one group to its advantages.
BY_GROUP: dict[str, Callable[[Sequence[float]], list[float]]] = {
    "grpo": _standardised,
    "dr_grpo": _centred,
    "rloo": _leave_one_out,
}


def gae(rewards: torch.Tensor, values: torch.Tensor, gamma: float, lam: float) -> torch.Tensor:
    """For one sample's trained tokens. With values of 0 and `lam` 1 it is the return to go."""
    sums = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    reach = 1  # each entry holds the discounted sum of this many, which doubles in each round
    while reach < len(sums):
        sums[:-reach] += (gamma * lam) ** reach * sums[reach:]
        reach *= 2
    return sums
