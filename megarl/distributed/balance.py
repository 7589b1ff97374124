"""Cuts a batch into optimizer steps, DP shares and micro-batches of even size.

Samples of one group that stay together form a bundle, whose prompt is computed once.
"""

import heapq
import math
from collections.abc import Sequence

from megarl.types import EpisodeSummary, Key, Rollout, Update, by_group

Bundle = list[EpisodeSummary]
BUNDLES_PER_RANK = 4  # more balance better, fewer repeat fewer prompts


def cost(bundle: Bundle) -> int:
    """The tokens that pass through the model. A sample's last token is only ever a target."""
    return bundle[0].prompt_length - 1 + sum(row.length - row.prompt_length for row in bundle)


def bundles(rows: Sequence[EpisodeSummary], limit: float) -> list[Bundle]:
    """Whole groups, cut where they cost more than `limit`. A sample is never cut."""
    result: list[Bundle] = []
    for first, *others in by_group(rows):
        result.append([first])
        for row in others:
            if cost([*result[-1], row]) <= limit:
                result[-1].append(row)
            else:
                result.append([row])
    return result


def spread(items: Sequence[Bundle], count: int) -> list[list[Bundle]]:
    """Deal the bundles into `count` parts, largest first, each to the lightest part."""
    parts: list[list[Bundle]] = [[] for _ in range(count)]
    loads = [(0, part) for part in range(count)]
    for item in sorted(items, key=cost, reverse=True):
        load, part = loads[0]
        parts[part].append(item)
        heapq.heapreplace(loads, (load + cost(item), part))
    return parts


def cut_updates(
    experience: Rollout,
    advantages: dict[Key, float],
    groups_per_update: int,
    dp_size: int,
    skip_zero_advantage: bool = False,
) -> list[Update]:
    """Cut first and shard second, so that the layout cannot change the result."""
    groups = by_group(experience.summaries)
    updates = []
    for start in range(0, len(groups), groups_per_update):
        rows = counted = [
            row for group in groups[start : start + groups_per_update] for row in group
        ]
        if skip_zero_advantage:
            # One sample always stays, so that every step compares the engine with the trainer.
            rows = [row for row in counted if advantages[row.key] != 0] or counted[:1]
        limit = sum(map(cost, by_group(rows))) / (dp_size * BUNDLES_PER_RANK)
        parts = spread(bundles(rows, limit), dp_size)
        shares = [[row for bundle in part for row in bundle] for part in parts]
        updates.append(Update(experience, shares, advantages, counted))
    return updates


def micro_batches(rows: Sequence[EpisodeSummary], budget: int, wanted: int) -> list[list[Bundle]]:
    """Parts within the token budget, `wanted` or more if it can. A longer sample goes alone."""
    items = bundles(rows, budget)
    alone = [[item] for item in items if cost(item) > budget]
    items = [item for item in items if cost(item) <= budget]
    count = max(math.ceil(sum(map(cost, items)) / budget), wanted - len(alone), 1)
    while any(sum(map(cost, part)) > budget for part in spread(items, count)):
        count += 1 + count // 16
    # A rank without samples still has to take part in the step's collectives.
    return alone + [part for part in spread(items, count) if part] or [[]]
