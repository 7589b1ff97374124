"""Defines the policy objectives, value loss and KL estimators, each with one loss a token.

All tensors are [trained_tokens], except `lengths`, which is [sequences]. r is pi / pi_old, and A
the advantage.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megarl.config import AlgorithmConfig
from megarl.formulas.importance_sampling import log_ratio
from megarl.formulas.tokens import sequence_sums

Losses = tuple[Tensor, Tensor]  # each token's loss, and whether a clip took hold there
# Takes logprobs, old_logprobs, advantages, lengths and the settings.
Objective = Callable[[Tensor, Tensor, Tensor, Tensor, AlgorithmConfig], Losses]


def _clip(ratio: Tensor, config: AlgorithmConfig) -> Tensor:
    return ratio.clamp(1 - config.clip_low, 1 + config.clip_high)


def _pessimistic(plain: Tensor, clipped: Tensor) -> Losses:
    return torch.where(clipped > plain, clipped, plain), clipped > plain


def clipped(
    logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, config: AlgorithmConfig
) -> Losses:
    """Return PPO's clipped loss for each token, and where it was clipped (Schulman et al., 2017).

    For the probability ratio r and the advantage A, the loss is max(-A r, -A clip(r)). Where A is
    negative it is at most -A * clip_dual (Ye et al., 2020).
    """
    ratio = log_ratio(logprobs, old).exp()
    loss, is_clipped = _pessimistic(-advantages * ratio, -advantages * _clip(ratio, config))
    capped = loss.minimum(-advantages * config.clip_dual)
    return torch.where(advantages < 0, capped, loss), is_clipped


def gspo(
    logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, config: AlgorithmConfig
) -> Losses:
    """Return GSPO's loss, which clips a sequence's geometric mean ratio (Zheng et al., 2025)."""
    sums = sequence_sums(log_ratio(logprobs.detach(), old), lengths)
    mean = sums / lengths.repeat_interleave(lengths, output_size=len(sums))
    # The value is the sequence's ratio, and the gradient flows through this token alone.
    ratio = (mean + (logprobs - logprobs.detach())).exp()
    return _pessimistic(-advantages * ratio, -advantages * _clip(ratio, config))


def cispo(
    logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, config: AlgorithmConfig
) -> Losses:
    """Return CISPO's loss: REINFORCE times a clipped ratio without gradient (MiniMax, 2025)."""
    ratio = log_ratio(logprobs.detach(), old).exp()
    weight = _clip(ratio, config)
    return -weight * advantages * logprobs, weight != ratio


def reinforce(
    logprobs: Tensor, old: Tensor, advantages: Tensor, lengths: Tensor, config: AlgorithmConfig
) -> Losses:
    """Return REINFORCE's loss: minus the advantage times the log-prob (Williams, 1992)."""
    return -advantages * logprobs, torch.zeros_like(logprobs, dtype=torch.bool)


# By the value of algorithm.loss.
OBJECTIVES: dict[str, Objective] = {
    "clipped": clipped,
    "gspo": gspo,
    "cispo": cispo,
    "reinforce": reinforce,
}


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Losses:
    """Return the critic's squared error with PPO's value clipping, and where it was clipped."""
    near = values.clamp(old_values - clip, old_values + clip)
    return _pessimistic((values - returns).square() / 2, (near - returns).square() / 2)


def kl(
    logprobs: Tensor, ref_logprobs: Tensor, estimator: str, kl_cap: float | None = None
) -> Tensor:
    """Estimate the KL from the policy to the reference at each sampled token (Schulman, 2020).

    Args:
        logprobs: [trained_tokens], from the policy.
        ref_logprobs: [trained_tokens], from the reference.
        estimator: "k1", "k2", "k3" or "abs". With a "+" after it, the gradient is that of k2.
        kl_cap: the largest value of k3.
    """
    if estimator.endswith("+"):
        k2 = kl(logprobs, ref_logprobs, "k2")
        return kl(logprobs, ref_logprobs, estimator[:-1], kl_cap).detach() + (k2 - k2.detach())
    gap = log_ratio(logprobs, ref_logprobs)
    if estimator == "k3":
        k3 = (-gap).expm1() + gap
        return k3.clamp(max=kl_cap) if kl_cap else k3
    return {"k1": gap, "abs": gap.abs(), "k2": gap.square() / 2}[estimator]
