"""Each token's loss, before weights and aggregation."""

from collections.abc import Callable

import torch

from megarl.algorithms.importance_sampling import log_ratio
from megarl.algorithms.tokens import per_sample_sum
from megarl.config import AlgorithmConfig

Losses = tuple[torch.Tensor, torch.Tensor]  # and where a clip took hold
# Takes log-probs, old log-probs, advantages, each sample's number of tokens, and the settings.
Objective = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, AlgorithmConfig], Losses
]


def _clip(ratio: torch.Tensor, algorithm: AlgorithmConfig) -> torch.Tensor:
    return ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)


def _worse(plain: torch.Tensor, clipped: torch.Tensor) -> Losses:
    return torch.where(clipped > plain, clipped, plain), clipped > plain


def clipped(
    new: torch.Tensor,
    old: torch.Tensor,
    advantages: torch.Tensor,
    lengths: torch.Tensor,
    algorithm: AlgorithmConfig,
) -> Losses:
    ratio = log_ratio(new, old).exp()
    loss, is_clipped = _worse(-advantages * ratio, -advantages * _clip(ratio, algorithm))
    capped = loss.minimum(-advantages * algorithm.clip_dual)
    return torch.where(advantages < 0, capped, loss), is_clipped


def gspo(
    new: torch.Tensor,
    old: torch.Tensor,
    advantages: torch.Tensor,
    lengths: torch.Tensor,
    algorithm: AlgorithmConfig,
) -> Losses:
    mean = per_sample_sum(log_ratio(new.detach(), old), lengths) / lengths.repeat_interleave(
        lengths
    )
    ratio = (mean + (new - new.detach())).exp()  # the sample's value, with the token's gradient
    return _worse(-advantages * ratio, -advantages * _clip(ratio, algorithm))


def cispo(
    new: torch.Tensor,
    old: torch.Tensor,
    advantages: torch.Tensor,
    lengths: torch.Tensor,
    algorithm: AlgorithmConfig,
) -> Losses:
    ratio = log_ratio(new.detach(), old).exp()
    weight = _clip(ratio, algorithm)
    return -weight * advantages * new, weight != ratio


OBJECTIVES: dict[str, Objective] = {"clipped": clipped, "gspo": gspo, "cispo": cispo}


def value_loss(new: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, clip: float) -> Losses:
    near = new.clamp(old - clip, old + clip)
    return _worse((new - returns).square() / 2, (near - returns).square() / 2)


def kl(log_probs: torch.Tensor, reference: torch.Tensor, estimator: str) -> torch.Tensor:
    gap = log_ratio(log_probs, reference)
    return (
        gap
        if estimator == "k1"
        else gap.square() / 2
        if estimator == "k2"
        else (-gap).expm1() + gap
    )
