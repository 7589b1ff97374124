"""Weights or rejects off-policy tokens (verl's rollout correction), and measures the mismatch.

mu is the engine's policy that sampled a token, and pi_old the trainer's policy before the step.
They differ by rounding, and under partial rollout because older weights sampled some tokens.
All tensors are [trained_tokens] unless noted.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from megarl.formulas.tokens import sequence_sums
from megarl.utils.statistics import MetricAccumulator, Stats

MAX_LOG_RATIO = 20.0


def log_ratio(numerator: torch.Tensor, denominator: torch.Tensor) -> torch.Tensor:
    """Subtract two log-probs, and clamp the result so that its exponential stays finite."""
    return (numerator - denominator).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def importance_weights(
    old_logprobs: torch.Tensor,
    rollout_logprobs: torch.Tensor,
    lengths: torch.Tensor,
    kind: str,
    floor: float,
    cap: float,
) -> torch.Tensor:
    """Return each token's importance weight, from the ratio w of trainer to engine probability.

    Args:
        old_logprobs: [trained_tokens], from the trainer before this step's updates.
        rollout_logprobs: [trained_tokens], from the engine that sampled them.
        lengths: each sequence's number of trained tokens, [sequences].
        kind: "token" is truncated importance sampling, min(w, cap) (Ionides, 2008). "sequence"
            first takes the product of w over the sequence. "token_mask" and "sequence_mask" give
            0 outside the bounds, and w inside.
        floor: the smallest weight that a mask lets through.
        cap: the largest weight.
    """
    log_weights = log_ratio(old_logprobs, rollout_logprobs)
    if kind.startswith("sequence"):
        log_weights = sequence_sums(log_weights, lengths).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    weights = log_weights.exp()
    if kind.endswith("_mask"):
        return weights * ((floor <= weights) & (weights <= cap))
    return weights.clamp(max=cap)


def rejected(
    logprobs: torch.Tensor,
    rollout_logprobs: torch.Tensor,
    lengths: torch.Tensor,
    rules: Mapping[str, Any],
) -> torch.Tensor:
    """Mark the tokens that rejection sampling drops, since trainer and engine disagree too much.

    Args:
        logprobs: [trained_tokens], from the trainer.
        rollout_logprobs: [trained_tokens], from the engine that sampled them.
        lengths: each sequence's number of trained tokens, [sequences].
        rules: `algorithm.rejection`, such as {"seq_mean_k1": [0.99, 1.01]}.
    """
    gap = log_ratio(logprobs, rollout_logprobs)
    estimates = {"k1": -gap, "k2": gap.square() / 2, "k3": gap.expm1() - gap}
    is_rejected = torch.zeros_like(gap, dtype=torch.bool)
    for rule, bounds in rules.items():
        level, _, estimator = rule.rpartition("_")
        values = estimates[estimator]
        if level in ("seq_sum", "seq_mean"):
            values = sequence_sums(values, lengths)
        if level == "seq_mean":
            values = values / lengths.repeat_interleave(lengths, output_size=len(values))
        if estimator == "k1":  # its bounds are on the ratio mu / pi
            low, high = bounds
            values = values.exp()
        else:
            low = -math.inf
            high = bounds
        is_low = values < low
        is_high = values > high
        if level == "seq_max":
            is_low = sequence_sums((~is_low).float(), lengths) == 0
            is_high = sequence_sums(is_high.float(), lengths) > 0
        is_rejected |= is_low | is_high
    return is_rejected


def record_mismatch(
    metrics: MetricAccumulator,
    old_logprobs: torch.Tensor,
    rollout_logprobs: torch.Tensor,
    is_fresh: torch.Tensor,
) -> None:
    """Record how far the trainer's probabilities of the sampled tokens are from the engine's.

    Where `is_fresh` is true, the present weights sampled the token, so any difference is numerical.
    """
    gap = log_ratio(old_logprobs, rollout_logprobs).double()
    old_prob = old_logprobs.double().exp()
    rollout_prob = rollout_logprobs.double().exp()
    diff = (old_prob - rollout_prob).abs()
    metrics.add(is_fresh, fresh_probs_diff=diff)
    metrics.add(
        probs_diff=diff,
        old_prob=old_prob,
        rollout_prob=rollout_prob,
        prob_product=old_prob * rollout_prob,
        rollout_kl=-gap,
        rollout_k3_kl=gap.expm1() - gap,
    )


def mismatch_metrics(stats: Stats) -> dict[str, float]:
    """Report the gap between trainer and engine, and the importance weights, by verl's names."""
    if "probs_diff" not in stats:
        return {}
    diff = stats["probs_diff"]
    old = stats["old_prob"]
    mu = stats["rollout_prob"]
    metrics = {
        "training/rollout_probs_diff_max": diff.max,
        "training/rollout_probs_diff_mean": diff.mean,
        "training/rollout_probs_diff_std": math.sqrt(diff.variance),
        "rollout_corr/kl": stats["rollout_kl"].mean,
        "rollout_corr/k3_kl": stats["rollout_k3_kl"].mean,
    }
    spread = math.sqrt(old.variance * mu.variance)
    if spread:
        covariance = (stats["prob_product"].total - old.total * mu.mean) / max(old.count - 1, 1)
        metrics["training/rollout_actor_probs_pearson_corr"] = covariance / spread
    fresh = stats["fresh_probs_diff"]
    if fresh.count:
        metrics["training/fresh_probs_diff_max"] = fresh.max
        metrics["training/fresh_probs_diff_mean"] = fresh.mean
    if "rejected" in stats:
        metrics["rollout_corr/rollout_rs_masked_fraction"] = stats["rejected"].mean
    if "importance_weight" in stats:
        weight = stats["importance_weight"]
        metrics["rollout_corr/rollout_is_mean"] = weight.mean
        metrics["rollout_corr/rollout_is_max"] = weight.max
        metrics["rollout_corr/rollout_is_eff_sample_size"] = (
            weight.mean * weight.total / (weight.squares or 1)
        )
    return metrics
