"""Turns the records of a step into named numbers. The names follow verl's."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch

from megarl.data.prompts import Prompts
from megarl.distributed import device
from megarl.distributed.world import World
from megarl.formulas.advantages import Advantages
from megarl.formulas.importance_sampling import mismatch_metrics
from megarl.observability import scores
from megarl.types import EpisodeId, EpisodeSummary, Metrics, Rollout
from megarl.utils.statistics import Stats

SourceOf = Callable[[EpisodeSummary], str]  # gives the data source of an episode's row

_FINISHES = ("stop", "length", "turns", "observation", "failure")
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
    losses = ("pg_loss", "vf_loss", "kl_loss", "sft_loss", "dpo_loss")  # with their tokens' weights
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


def _by_source(
    summaries: Iterable[EpisodeSummary], source_of: SourceOf | Prompts
) -> dict[str, list[EpisodeSummary]]:
    sources = defaultdict(list)
    for summary in summaries:
        if callable(source_of):
            sources[source_of(summary)].append(summary)
        else:
            sources[source_of.row(summary.group).data_source].append(summary)
    return sources


def token_means(
    name: str,
    sums: dict[EpisodeId, float],
    summaries: Sequence[EpisodeSummary],
    source_of: SourceOf | Prompts,
) -> Metrics:
    """Return a validation metric's mean over the trained tokens of each data source.

    Args:
        name: the last part of the metric's name.
        sums: each episode's sum over its trained tokens.
    """
    sources = _by_source(summaries, source_of)
    return {
        f"val-core/{source}/{name}": sum(sums[e.id] for e in own)
        / max(sum(e.sampled for e in own), 1)
        for source, own in sources.items()
    }


def validation_metrics(
    summaries: Sequence[EpisodeSummary], source_of: SourceOf | Prompts
) -> Metrics:
    """Return mean@n, pass@n and the further numbers of each data source's validation episodes."""
    metrics: Metrics = {}
    for source, own in _by_source(summaries, source_of).items():
        metrics |= scores.of_validation(source, own)
    return metrics


def step_metrics(rollout: Rollout, task_names: Sequence[str] = ()) -> Metrics:
    """Return what a step's episodes tell by themselves: their lengths, ends, scores and ages.

    Args:
        rollout: the step's batch. Its own metrics, such as the filter's counts, are included.
        task_names: the tasks that get metrics of their own. It is empty in a run without `tasks`.
    """
    episodes = rollout.summaries
    metrics = length_metrics(rollout) | scores.of_training(episodes)
    # Demonstrations and preferences are read and never judged, and have neither ends nor ages.
    if any(episode.score is not None for episode in episodes):
        metrics |= _finish_metrics(episodes) | _staleness_metrics(episodes)
    for name in task_names:
        own = [episode for episode in episodes if episode.task == name]
        metrics |= {f"task/{name}/{key}": value for key, value in _task_metrics(own).items()}
    return metrics | rollout.metrics


def _finish_metrics(episodes: Sequence[EpisodeSummary]) -> Metrics:
    counts = Counter(episode.finish for episode in episodes)
    metrics = {f"finish/{name}": counts[name] / len(episodes) for name in (*_FINISHES, *counts)}
    return metrics | {"response_length/clip_ratio": metrics["finish/length"]}


def _staleness_metrics(episodes: Sequence[EpisodeSummary]) -> Metrics:
    tokens = max(sum(episode.sampled for episode in episodes), 1)
    fresh = sum(episode.sampled - episode.stale for episode in episodes if episode.fresh_cache)
    return {
        "partial/stale_token_ratio": sum(episode.stale for episode in episodes) / tokens,
        "partial/fresh_token_ratio": fresh / tokens,
        "partial/max_age": max(episode.age for episode in episodes),
    }


def _task_metrics(episodes: Sequence[EpisodeSummary]) -> Metrics:
    metrics: Metrics = {
        "groups": len({episode.group for episode in episodes}),
        "failures": scores.count_failures(episodes),
    }
    if not episodes:
        return metrics
    metrics["response_length"] = statistics.fmean(episode.sampled for episode in episodes)
    metrics["num_turns"] = statistics.fmean(episode.turns for episode in episodes)
    metrics["truncated"] = statistics.fmean(episode.finish == "length" for episode in episodes)
    mean_score = scores.of_training(episodes).get("critic/score/mean")
    if mean_score is not None:
        metrics["score"] = mean_score
    return metrics
