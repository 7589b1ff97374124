"""Reports the statistics of advantages and updates as metrics, under verl's names."""

import statistics

from megarl.formulas.advantages import Advantages
from megarl.formulas.importance_sampling import mismatch_metrics
from megarl.types import Metrics
from megarl.utils.statistics import Stats

_MEANS = ("pg_clipfrac", "vf_clipfrac", "ppo_kl", "entropy", "grad_norm")
# These are recorded with their tokens' weights, so their total is their value in the loss.
_LOSS_TERMS = ("pg_loss", "vf_loss", "kl_loss")
_EXPERT_STATS = (
    "expert_load_max",
    "expert_load_min",
    "idle_experts",
    "routed_tokens",
    "routed_differently",
    "router_disagreement",
)


def advantage_metrics(result: Advantages) -> Metrics:
    """Summarize a step's rewards and advantages, and a critic's values if there are any."""
    metrics = {}
    for name, by_episode in (("rewards", result.rewards), ("advantages", result.advantages)):
        if by_episode:
            metrics[f"critic/{name}/mean"] = statistics.fmean(by_episode.values())
            metrics[f"critic/{name}/max"] = max(by_episode.values())
            metrics[f"critic/{name}/min"] = min(by_episode.values())
    stats = result.stats
    if "reward_kl" in stats:
        metrics["actor/reward_kl_penalty"] = stats["reward_kl"].mean
    if "returns" in stats:
        metrics["critic/returns/mean"] = stats["returns"].mean
    if "values" in stats:
        metrics["critic/values/mean"] = stats["values"].mean
        variance = stats["returns"].variance
        if variance > 1e-9:  # below that, the ratio would be all rounding
            metrics["critic/vf_explained_var"] = 1 - stats["advantage"].variance / variance
    return metrics


def update_metrics(role: str, stats: Stats, updates: int, lr: float) -> Metrics:
    """Average what was recorded over a step's optimizer updates of the "actor" or the "critic"."""
    return {
        **{f"{role}/{name}": stats[name].mean for name in _MEANS if name in stats},
        **{f"{role}/{name}": stats[name].total / updates for name in _LOSS_TERMS if name in stats},
        f"{role}/skipped_updates": stats["skipped"].count if "skipped" in stats else 0,
        f"{role}/lr": lr,
    }


def actor_metrics(stats: Stats, updates: int, lr: float, has_adapters: bool = False) -> Metrics:
    """Report the policy's updates, with their cost, the experts' load and the engine's mismatch."""
    passes = 2 if has_adapters else 3  # a backward pass costs two, or one with frozen weights
    return {
        **update_metrics("actor", stats, updates, lr),
        "perf/computed_tokens": stats["computed_tokens"].total,
        "perf/update_tflop": passes * stats["forward_flops"].total / 1e12,
        **{f"moe/{name}": stats[name].mean for name in _EXPERT_STATS if name in stats},
        **mismatch_metrics(stats),
    }
