"""Turns the records of a step into named numbers. The names follow verl's."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from megarl.algorithms.importance_sampling import mismatch_metrics
from megarl.data.prompts import Prompts
from megarl.distributed import device
from megarl.distributed.world import World
from megarl.learners.credit import Advantages
from megarl.types import EpisodeSummary, Rollout, by_group
from megarl.utils.statistics import Tally

Metrics = dict[str, float]
_EXPERT_STATS = ("expert_load_max", "expert_load_min", "idle_experts")


class PhaseTimer:
    """Times the phases, and tells the world which one this rank is in."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        world, start = self._world, time.perf_counter()
        outer, world.phase = world.phase if world.last_progress else "bookkeeping", phase
        world.note_progress()
        yield
        device.synchronize()
        self._seconds[phase] += time.perf_counter() - start
        world.phase = outer
        world.note_progress()

    def take(self) -> Metrics:
        seconds, self._seconds = self._seconds, defaultdict(float)
        if "step" in seconds:
            seconds["dispatch"], self._world.dispatch_s = self._world.dispatch_s, 0.0
        return {f"timing_s/{phase}": value for phase, value in seconds.items()}


def _spread(name: str, values: Iterable[float]) -> Metrics:
    listed = list(values)
    mean = statistics.fmean(listed)
    return {f"{name}/mean": mean, f"{name}/max": max(listed), f"{name}/min": min(listed)}


def _extras(summaries: Sequence[EpisodeSummary]) -> Metrics:
    """The mean of each further number that the reward function returned."""
    values = defaultdict(list)
    for summary in summaries:
        for name, value in summary.score.extras.items():
            values[name].append(value)
    return {name: statistics.fmean(listed) for name, listed in values.items()}


def _token_credit(stats: Tally) -> Metrics:
    metrics = {"actor/reward_kl_penalty": stats["reward_kl"].mean} if "reward_kl" in stats else {}
    if "returns" in stats:
        metrics["critic/returns/mean"] = stats["returns"].mean
    if "values" in stats:
        metrics["critic/values/mean"] = stats["values"].mean
        if (spread := stats["returns"].variance) > 1e-9:  # else it is all rounding
            metrics["critic/vf_explained_var"] = 1 - stats["advantage"].variance / spread
    return metrics


def batch_metrics(experience: Rollout, credit: Advantages) -> Metrics:
    rows = experience.summaries
    return {
        **_spread("critic/score", (row.score.value for row in rows)),
        **_spread("critic/rewards", credit.rewards.values()),
        **_spread("critic/advantages", credit.advantages.values()),
        **_spread("prompt_length", (row.prompt_length for row in rows)),
        **_spread("response_length", (row.sampled for row in rows)),
        **_spread("num_turns", (row.turns for row in rows)),
        **_token_credit(credit.stats),
        "response_length/clip_ratio": statistics.fmean(row.finish == "length" for row in rows),
        "partial/stale_token_ratio": sum(r.stale for r in rows) / sum(r.sampled for r in rows),
        "partial/max_age": max(row.age for row in rows),
        "perf/total_num_tokens": sum(row.length for row in rows),
        "perf/response_tokens": sum(row.sampled for row in rows),
        **{f"reward/{name}": value for name, value in _extras(rows).items()},
        **experience.metrics,
    }


def _update_metrics(role: str, stats: Tally, updates: int, lr: float) -> Metrics:
    means = ("pg_clipfrac", "vf_clipfrac", "ppo_kl", "entropy", "grad_norm")
    losses = ("pg_loss", "vf_loss", "kl_loss")  # micro-batches hold parts of these, which add up
    return {
        **{f"{role}/{name}": stats[name].mean for name in means if name in stats},
        **{f"{role}/{name}": stats[name].total / updates for name in losses if name in stats},
        f"{role}/skipped_updates": stats["skipped"].count if "skipped" in stats else 0,
        f"{role}/lr": lr,
    }


def critic_metrics(stats: Tally, updates: int, lr: float) -> Metrics:
    return _update_metrics("critic", stats, updates, lr)


def actor_metrics(stats: Tally, updates: int, lr: float) -> Metrics:
    return {
        **_update_metrics("actor", stats, updates, lr),
        "perf/computed_tokens": stats["computed_tokens"].total,
        "perf/update_tflop": 3 * stats["forward_flops"].total / 1e12,
        **{f"moe/{name}": stats[name].mean for name in _EXPERT_STATS if name in stats},
        **mismatch_metrics(stats),
    }


def matmul_rate(world: World, dtype: torch.dtype, seconds: float) -> float:
    """Of all ranks at once, since they may share cores or power."""
    world.barrier()
    return sum(world.all_gather(device.matmul_rate(dtype, seconds)))


def performance_metrics(
    results: Metrics, timings: Metrics, world: World, matmul_rate: float
) -> Metrics:
    if "timing_s/step" not in timings:
        return {}
    metrics = {
        "perf/throughput": results["perf/total_num_tokens"] / timings["timing_s/step"] / world.size,
        "perf/peak_memory_gb": device.peak_memory_gib(),
    }
    if seconds := timings.get("timing_s/update_actor"):
        metrics["perf/mfu/actor"] = results["perf/update_tflop"] * 1e12 / seconds / matmul_rate
    return metrics


def validation_metrics(summaries: Sequence[EpisodeSummary], prompts: Prompts) -> Metrics:
    sources = defaultdict(list)
    for group in by_group(summaries):
        sources[prompts.row(group[0].group).data_source].append(group)
    metrics = {}
    for source, groups in sources.items():
        n, rows = len(groups[0]), [row for group in groups for row in group]
        metrics[f"val-core/{source}/reward/mean@{n}"] = statistics.fmean(
            row.score.value for row in rows
        )
        metrics[f"val-core/{source}/reward/pass@{n}"] = statistics.fmean(
            any(row.score.value > 0 for row in group) for group in groups
        )
        metrics |= {f"val-aux/{source}/{k}/mean@{n}": v for k, v in _extras(rows).items()}
    return metrics
