"""Computes the metrics of a step's or a validation's episodes, under verl's names."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch

from megarl.distributed import device
from megarl.distributed.world import World
from megarl.observability import scores
from megarl.types import EpisodeId, EpisodeSummary, Metrics, Rollout

SourceOf = Callable[[EpisodeSummary], str]  # gives the data source of an episode's row

_FINISHES = ("stop", "length", "turns", "observation", "failure")


def step_metrics(rollout: Rollout, task_names: Sequence[str] = ()) -> Metrics:
    """Return the metrics of a step's episodes: lengths, finish reasons, scores and staleness.

    Args:
        rollout: the step's batch. Its own metrics, such as the filter's counts, are included.
        task_names: the tasks that get metrics of their own. It is empty in a run without `tasks`.
    """
    episodes = rollout.summaries
    metrics = _length_metrics(episodes) | scores.of_training(episodes)
    # Demonstrations and preferences are read and never judged, and have neither ends nor ages.
    if any(episode.score is not None for episode in episodes):
        metrics |= _finish_metrics(episodes) | _staleness_metrics(episodes)
    for name in task_names:
        own = [episode for episode in episodes if episode.task == name]
        metrics |= {f"task/{name}/{key}": value for key, value in _task_metrics(own).items()}
    return metrics | rollout.metrics


def validation_metrics(summaries: Sequence[EpisodeSummary], source_of: SourceOf) -> Metrics:
    """Return mean@n, pass@n and the reward's extra metrics for each validation data source."""
    metrics: Metrics = {}
    for source, own in _by_source(summaries, source_of).items():
        metrics |= scores.of_validation(source, own)
    return metrics


def token_means(
    name: str,
    sums: dict[EpisodeId, float],
    summaries: Sequence[EpisodeSummary],
    source_of: SourceOf,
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


def matmul_rate(world: World, dtype: torch.dtype, seconds: float) -> float:
    """Measure the FLOP/s of matrix products on all ranks at once, as they may share cores."""
    world.barrier()
    return sum(world.all_gather(device.matmul_rate(dtype, seconds)))


class Throughput:
    """Reports a step's throughput and memory. MFU refers to a peak rate measured at the start."""

    def __init__(self, world: World, dtype: torch.dtype) -> None:
        self._ranks = world.size
        self._peak_rate = matmul_rate(world, dtype, seconds=0.2)

    def metrics(self, results: Metrics, timings: Metrics) -> Metrics:
        """Return a step's `perf/*` rates, from its counts of tokens and its `timing_s/*`."""
        if "timing_s/step" not in timings:
            return {}
        tokens_per_s = results["perf/total_num_tokens"] / timings["timing_s/step"]
        metrics = {
            "perf/throughput": tokens_per_s / self._ranks,
            "perf/peak_memory_gb": device.peak_memory_gib(),
        }
        seconds = timings.get("timing_s/update_actor")
        if seconds and "perf/update_tflop" in results:
            rate = results["perf/update_tflop"] * 1e12 / seconds
            metrics["perf/mfu/actor"] = rate / self._peak_rate
        return metrics


def _by_source(
    summaries: Iterable[EpisodeSummary], source_of: SourceOf
) -> dict[str, list[EpisodeSummary]]:
    sources = defaultdict(list)
    for summary in summaries:
        sources[source_of(summary)].append(summary)
    return sources


def _spread(name: str, values: Iterable[float]) -> Metrics:
    listed = list(values)
    mean = statistics.fmean(listed)
    return {f"{name}/mean": mean, f"{name}/max": max(listed), f"{name}/min": min(listed)}


def _length_metrics(episodes: Sequence[EpisodeSummary]) -> Metrics:
    return {
        **_spread("prompt_length", (e.prompt_length for e in episodes)),
        **_spread("response_length", (e.sampled for e in episodes)),
        **_spread("num_turns", (e.turns for e in episodes)),
        "perf/total_num_tokens": sum(e.length for e in episodes),
        "perf/response_tokens": sum(e.sampled for e in episodes),
    }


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
