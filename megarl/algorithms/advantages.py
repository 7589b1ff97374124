"""From scores to rewards, and from rewards to advantages."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from megarl.config import AlgorithmConfig
from megarl.types import EpisodeId, EpisodeSummary
from megarl.utils.statistics import Stats


@dataclass
class Advantages:
    """Each episode's reward and advantage in one step. Every rank knows all of them."""

    rewards: dict[EpisodeId, float]
    advantages: dict[EpisodeId, float]  # the mean, where each token has its own
    stats: Stats = field(default_factory=dict)  # over tokens, for the metrics

    @classmethod
    def zeros(cls, summaries: Sequence[EpisodeSummary]) -> "Advantages":
        ids = [summary.id for summary in summaries]
        return cls(dict.fromkeys(ids, 0.0), dict.fromkeys(ids, 0.0))


def shaped_rewards(
    summaries: Sequence[EpisodeSummary], config: AlgorithmConfig, response_limit: int
) -> dict[EpisodeId, float]:
    """The score, less DAPO's soft overlong penalty (Yu et al., 2025).

    The penalty grows linearly over the last `overlong_buffer` tokens before the limit.
    """
    buffer = config.overlong_buffer or response_limit / 5
    return {
        s.id: s.score.value
        - config.overlong_penalty * max(0.0, s.sampled - (response_limit - buffer)) / buffer
        for s in summaries
    }


def dr_grpo(rewards: Sequence[float]) -> list[float]:
    """The reward less the group's mean (Liu et al., 2025)."""
    # `statistics` works in exact fractions, so a constant group gives exactly 0.
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def grpo(rewards: Sequence[float]) -> list[float]:
    """The reward, standardised within its group (Shao et al., 2024)."""
    scale = statistics.stdev(rewards) + 1e-6
    return [value / scale for value in dr_grpo(rewards)]


def rloo(rewards: Sequence[float]) -> list[float]:
    """The reward less the mean of the group's other rewards (Ahmadian et al., 2024)."""
    return [value * len(rewards) / (len(rewards) - 1) for value in dr_grpo(rewards)]


# From the rewards of one group to its advantages, by the value of algorithm.advantage.
GROUP_ESTIMATORS: dict[str, Callable[[Sequence[float]], list[float]]] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
}


def gae(rewards: torch.Tensor, values: torch.Tensor, gamma: float, lam: float) -> torch.Tensor:
    """Generalised advantage estimation (Schulman et al., 2016) for one sequence, all [trained].

    With values of 0 and `lam` 1 it is the discounted return, which REINFORCE++ uses.
    """
    sums = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    # A scan in log2(length) rounds: each entry holds the discounted sum of the next `reach` errors.
    reach = 1
    while reach < len(sums):
        sums[:-reach] += (gamma * lam) ** reach * sums[reach:]
        reach *= 2
    return sums
