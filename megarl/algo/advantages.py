"""From scores to rewards, and from rewards to advantages."""

import statistics
from collections.abc import Sequence

from megarl.config import AlgorithmConfig
from megarl.records import Key, Summary, by_group


def shaped_rewards(
    summaries: Sequence[Summary], algorithm: AlgorithmConfig, response_limit: int
) -> dict[Key, float]:
    """The score, less DAPO's penalty, which grows over the last tokens before the limit."""
    buffer = algorithm.overlong_buffer or response_limit / 5
    return {
        s.key: s.score.value
        - algorithm.overlong_penalty * max(0.0, s.sampled - (response_limit - buffer)) / buffer
        for s in summaries
    }


def group_advantages(summaries: Sequence[Summary], rewards: dict[Key, float]) -> dict[Key, float]:
    """GRPO: each reward, standardised within its group."""
    advantages = {}
    for group in by_group(summaries):
        values = [rewards[s.key] for s in group]
        # `statistics` works in exact fractions, so a constant group gives exactly 0.
        mean, scale = statistics.mean(values), statistics.stdev(values) + 1e-6
        advantages.update({s.key: (rewards[s.key] - mean) / scale for s in group})
    return advantages
