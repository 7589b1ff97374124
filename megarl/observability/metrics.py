"""Turns the records of a step into named numbers. The names follow verl's."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from megarl.data.prompts import Prompts
from megarl.distributed import device
from megarl.distributed.world import World
from megarl.formulas.advantages import Advantages
from megarl.formulas.importance_sampling import mismatch_metrics
from megarl.types import EpisodeId, EpisodeSummary, Metrics, Rollout, by_group
from megarl.utils.statistics import Stats

_EXPERT_STATS = (
    "expert_load_max",
    "expert_load_min",
    "idle_experts",
    "routed_tokens",
    "routed_differently",
    "router_disagreement",
)


def _spread(name: str, values: Iterable[float]) -> Metrics:
    listed = list(values)
    mean = statistics.fmean(listed)
    return {f"{name}/mean": mean, f"{name}/max": max(listed), f"{name}/min": min(listed)}


def _scored(summaries: Sequence[EpisodeSummary]) -> Sequence[EpisodeSummary]:
    """Those that some reward applies to. If there are none, all, which score 0."""
    return [summary for summary in summaries if summary.score.applies] or summaries


def _extras(summaries: Sequence[EpisodeSummary]) -> Metrics:
    """The mean of each further number that the reward function returned."""
    values = defaultdict(list)
    for summary in summaries:
        for name, value in summary.score.extras.items():
            values[name].append(value)
    return {name: statistics.fmean(listed) for name, listed in values.items()}


def _per_token_metrics(stats: Stats) -> Metrics:
    metrics = {"actor/reward_kl_penalty": stats["reward_kl"].mean} if "reward_kl" in stats else {}
    if "returns" in stats:
        metrics["critic/returns/mean"] = stats["returns"].mean
    if "values" in stats:
        metrics["critic/values/mean"] = stats["values"].mean
        if (spread := stats["returns"].variance) > 1e-9:  # else it is all rounding
            metrics["critic/vf_explained_var"] = 1 - stats["advantage"].variance / spread
    return metrics


def reward_metrics(rollout: Rollout, advantages: Advantages) -> Metrics:
    scored = _scored(rollout.summaries)
    return {
        **_spread("critic/score", (summary.score.value for summary in scored)),
        **_spread("critic/rewards", (advantages.rewards[summary.id] for summary in scored)),
        **_spread("critic/advantages", advantages.advantages.values()),
        **_per_token_metrics(advantages.stats),
        **{f"reward/{name}": value for name, value in _extras(rollout.summaries).items()},
    }


def length_metrics(rollout: Rollout) -> Metrics:
    episodes = rollout.summaries
    return {
        **_spread("prompt_length", (e.prompt_length for e in episodes)),
        **_spread("response_length", (e.sampled for e in episodes)),
        **_spread("num_turns", (e.turns for e in episodes)),
        "perf/total_num_tokens": sum(e.length for e in episodes),
        "perf/response_tokens": sum(e.sampled for e in episodes),
    }


def rollout_metrics(rollout: Rollout) -> Metrics:
    episodes, lengths = rollout.summaries, length_metrics(rollout)
    return {
        **lengths,
        "response_length/clip_ratio": statistics.fmean(e.finish == "length" for e in episodes),
        "partial/stale_token_ratio": sum(e.stale for e in episodes)
        / max(lengths["perf/response_tokens"], 1),
        "partial/fresh_token_ratio": sum(e.sampled - e.stale for e in episodes if e.fresh_cache)
        / max(lengths["perf/response_tokens"], 1),
        "partial/max_age": max(e.age for e in episodes),
        **rollout.metrics,
    }


def update_metrics(role: str, stats: Stats, updates: int, lr: float) -> Metrics:
    """Of the "actor" or the "critic", over a step's optimizer updates."""
    means = ("pg_clipfrac", "vf_clipfrac", "ppo_kl", "entropy", "grad_norm")
    losses = ("pg_loss", "vf_loss", "kl_loss", "sft_loss")  # recorded with their tokens' weights
    return {
        **{f"{role}/{name}": stats[name].mean for name in means if name in stats},
        **{f"{role}/{name}": stats[name].total / updates for name in losses if name in stats},
        f"{role}/skipped_updates": stats["skipped"].count if "skipped" in stats else 0,
        f"{role}/lr": lr,
    }


def actor_metrics(stats: Stats, updates: int, lr: float, has_adapters: bool = False) -> Metrics:
    passes = 2 if has_adapters else 3  # a backward pass costs two, or one with frozen weights
    return {
        **update_metrics("actor", stats, updates, lr),
        "perf/computed_tokens": stats["computed_tokens"].total,
        "perf/update_tflop": passes * stats["forward_flops"].total / 1e12,
        **{f"moe/{name}": stats[name].mean for name in _EXPERT_STATS if name in stats},
        **mismatch_metrics(stats),
    }


def matmul_rate(world: World, dtype: torch.dtype, seconds: float) -> float:
    """The FLOP/s of all ranks at once, since they may share cores or power."""
    world.barrier()
    return sum(world.all_gather(device.matmul_rate(dtype, seconds)))


class Throughput:
    """A step's speed and memory. MFU refers to the matrix-product rate that is measured here."""

    def __init__(self, world: World, dtype: torch.dtype) -> None:
        self._ranks, self._peak_rate = world.size, matmul_rate(world, dtype, seconds=0.2)

    def metrics(self, results: Metrics, timings: Metrics) -> Metrics:
        if "timing_s/step" not in timings:
            return {}
        tokens_per_s = results["perf/total_num_tokens"] / timings["timing_s/step"]
        metrics = {
            "perf/throughput": tokens_per_s / self._ranks,
            "perf/peak_memory_gb": device.peak_memory_gib(),
        }
        if seconds := timings.get("timing_s/update_actor"):
            rate = results["perf/update_tflop"] * 1e12 / seconds
            metrics["perf/mfu/actor"] = rate / self._peak_rate
        return metrics


def token_means(
    name: str, sums: dict[EpisodeId, float], summaries: Sequence[EpisodeSummary], prompts: Prompts
) -> Metrics:
    """A validation metric for each data source, from each episode's sum over its trained tokens."""
    sources = defaultdict(list)
    for summary in summaries:
        sources[prompts.row(summary.group).data_source].append(summary)
    return {
        f"val-core/{source}/{name}": sum(sums[e.id] for e in own)
        / max(sum(e.sampled for e in own), 1)
        for source, own in sources.items()
    }


def validation_metrics(summaries: Sequence[EpisodeSummary], prompts: Prompts) -> Metrics:
    sources = defaultdict(list)
    for group in by_group(summaries):
        sources[prompts.row(group[0].group).data_source].append(group)
    metrics = {}
    for source, groups in sources.items():
        n, rows = len(groups[0]), [row for group in groups for row in group]
        metrics[f"val-core/{source}/reward/mean@{n}"] = statistics.fmean(
            row.score.value for row in _scored(rows)
        )
        metrics[f"val-core/{source}/reward/pass@{n}"] = statistics.fmean(
            any(row.score.extras.get("acc", row.score.value) > 0 for row in group)
            for group in groups
        )
        metrics |= {f"val-aux/{source}/{k}/mean@{n}": v for k, v in _extras(rows).items()}
    return metrics
