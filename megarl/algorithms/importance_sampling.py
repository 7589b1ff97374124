"""How far the sampling policy (mu) lies from the trainer's (old), and the weights that mend it."""

import math

import torch

from megarl.algorithms.tokens import per_sample_sum
from megarl.config import AlgorithmConfig
from megarl.utils.statistics import Tally, tally

MAX_LOG_RATIO = 20.0


def log_ratio(numerator: torch.Tensor, denominator: torch.Tensor) -> torch.Tensor:
    return (numerator - denominator).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def weights(
    old: torch.Tensor,
    mu: torch.Tensor,
    lengths: torch.Tensor,
    kind: str,
    algorithm: AlgorithmConfig,
) -> torch.Tensor:
    gap, floor, cap = log_ratio(old, mu), algorithm.correction_floor, algorithm.correction_cap
    if kind.startswith("sequence"):
        gap = per_sample_sum(gap, lengths).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    ratio = gap.exp()
    if kind.endswith("_mask"):
        return ratio * ((floor <= ratio) & (ratio <= cap))
    return ratio.clamp(max=cap)


def compare(old: torch.Tensor, mu: torch.Tensor, fresh: torch.Tensor) -> Tally:
    gap = log_ratio(old, mu).double()
    old_prob, mu_prob = old.double().exp(), mu.double().exp()
    diff = (old_prob - mu_prob).abs()
    return tally(
        probs_diff=diff,
        fresh_probs_diff=diff[fresh],
        old_prob=old_prob,
        mu_prob=mu_prob,
        prob_product=old_prob * mu_prob,
        rollout_kl=-gap,
        rollout_k3_kl=gap.expm1() - gap,
    )


def mismatch_metrics(stats: Tally) -> dict[str, float]:
    if "probs_diff" not in stats:
        return {}
    diff, old, mu = stats["probs_diff"], stats["old_prob"], stats["mu_prob"]
    metrics = {
        "training/rollout_probs_diff_max": diff.max,
        "training/rollout_probs_diff_mean": diff.mean,
        "training/rollout_probs_diff_std": math.sqrt(diff.variance),
        "rollout_corr/kl": stats["rollout_kl"].mean,
        "rollout_corr/k3_kl": stats["rollout_k3_kl"].mean,
    }
    if spread := math.sqrt(old.variance * mu.variance):
        covariance = (stats["prob_product"].total - old.total * mu.mean) / max(old.count - 1, 1)
        metrics["training/rollout_actor_probs_pearson_corr"] = covariance / spread
    if (fresh := stats["fresh_probs_diff"]).count:
        metrics["training/fresh_probs_diff_max"] = fresh.max
        metrics["training/fresh_probs_diff_mean"] = fresh.mean
    if weight := stats.get("importance_weight"):
        metrics["rollout_corr/rollout_is_mean"] = weight.mean
        metrics["rollout_corr/rollout_is_max"] = weight.max
        metrics["rollout_corr/rollout_is_eff_sample_size"] = (
            weight.mean * weight.total / (weight.squares or 1)
        )
    return metrics
