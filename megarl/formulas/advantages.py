"""Turns rewards into advantages, within a group or along a sequence's tokens."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from megarl.types import EpisodeId, EpisodeSummary
from megarl.utils.statistics import Stats


@dataclass
class Advantages:
    """This record holds one step's rewards and advantages by episode, the same on every rank.

    Attributes:
        rewards: of every episode that has one, with all penalties.
        advantages: of every trained episode. Where each token has its own, this is their mean.
        stats: statistics over the tokens, for the metrics.
    """

    rewards: dict[EpisodeId, float]
    advantages: dict[EpisodeId, float]
    stats: Stats = field(default_factory=dict)


def whitened(
    advantages: dict[EpisodeId, float], summaries: Sequence[EpisodeSummary]
) -> dict[EpisodeId, float]:
    """Standardize episodes' advantages over all their tokens, so that long ones weigh more."""
    count = sum(s.sampled for s in summaries)
    mean = math.fsum(advantages[s.id] * s.sampled for s in summaries) / max(count, 1)
    squares = math.fsum((advantages[s.id] - mean) ** 2 * s.sampled for s in summaries)
    scale = math.sqrt(squares / max(count - 1, 1) + 1e-8)
    return {s.id: (advantages[s.id] - mean) / scale for s in summaries}


def dr_grpo(rewards: Sequence[float]) -> list[float]:
    """Return Dr. GRPO's advantages: each reward less the group's mean (Liu et al., 2025)."""
    # `statistics` works in exact fractions, so a constant group gives exactly 0.
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def grpo(rewards: Sequence[float]) -> list[float]:
    """Return GRPO's advantages: the rewards standardized within the group (Shao et al., 2024)."""
    scale = statistics.stdev(rewards) + 1e-6
    return [value / scale for value in dr_grpo(rewards)]


def rloo(rewards: Sequence[float]) -> list[float]:
    """Return RLOO's advantages: each reward less the others' mean (Ahmadian et al., 2024)."""
    return [value * len(rewards) / (len(rewards) - 1) for value in dr_grpo(rewards)]


# From the rewards of one group to its advantages, by the value of algorithm.advantage.
GROUP_ESTIMATORS: dict[str, Callable[[Sequence[float]], list[float]]] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "reinforce_pp_baseline": dr_grpo,  # and then `whitened` (Hu et al., 2025)
}


def gae(rewards: torch.Tensor, values: torch.Tensor, gamma: float, lam: float) -> torch.Tensor:
    """Compute generalized advantage estimates for one episode's tokens (Schulman et al., 2016).

    With values of 0 and a `lam` of 1 the result is the discounted return, which REINFORCE++ uses.

    Args:
        rewards: each token's reward, [trained_tokens].
        values: the critic's estimate before each token, [trained_tokens].
        gamma: the discount for each token.
        lam: GAE's lambda.
    """
    sums = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    # A scan in log2(length) rounds: each entry holds the discounted sum of the next `reach` errors.
    reach = 1
    while reach < len(sums):
        sums[:-reach] += (gamma * lam) ** reach * sums[reach:]
        reach *= 2
    return sums
