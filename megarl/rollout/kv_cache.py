"""Describes an engine's KV cache: how much it holds, what a sequence takes, and how it was used."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from megarl.types import Metrics


class CacheSize(NamedTuple):
    """Holds a KV cache's capacity and layout. The unit is one token in every attention layer.

    Checkpoints and `rollouts.jsonl` store the fields in this order. The default has no bound.
    """

    tokens: float = math.inf
    block: int = 1  # the tokens that are allocated together
    window: int = 0  # the most tokens that a sliding-window layer keeps of a sequence
    windowed: float = 0.0  # the share of the attention layers that have this window
    state: float = 0.0  # what a sequence's recurrent states take
    shares_prefixes: bool = True  # sequences that begin alike share those whole blocks

    def footprint(self, lengths: ArrayLike) -> np.ndarray:
        """Return the room that sequences of these lengths take, if they share nothing."""
        padded = np.ceil(np.divide(lengths, self.block)) * self.block
        outside_window = np.maximum(padded - self.window, 0)
        return np.asarray(padded - self.windowed * outside_window + self.state)

    def shared_tokens(self, prompt_length: int) -> int:
        """Count the tokens of a prompt that its samples share. Each computes the last one anew."""
        if not self.shares_prefixes:
            return 0
        return max(prompt_length - 1, 0) // self.block * self.block


@dataclass
class CacheUse:
    """Counts what one engine has computed, and how full its KV cache was meanwhile."""

    steps: int = 0
    computed_tokens: int = 0  # in prefill and in decoding
    recomputed_tokens: int = 0  # those of them whose keys and values the cache had held before
    preemptions: int = 0
    usage_total: float = 0.0  # over the steps, of the share of the blocks that requests held
    usage_max: float = 0.0

    def record(self, computed: int, recomputed: int, preemptions: int, usage: float) -> None:
        """Add one engine step to the counts."""
        self.steps += 1
        self.computed_tokens += computed
        self.recomputed_tokens += recomputed
        self.preemptions += preemptions
        self.usage_total += usage
        self.usage_max = max(self.usage_max, usage)

    def take(self) -> "CacheUse":
        """Return the counts so far, and begin again from zero."""
        taken = replace(self)
        for field in fields(self):
            setattr(self, field.name, field.default)
        return taken


def cache_metrics(size: CacheSize, uses: Sequence[CacheUse]) -> Metrics:
    """Return one rollout's metrics of the KV cache, from each replica's counts."""
    if math.isinf(size.tokens):
        return {}
    steps = sum(use.steps for use in uses)
    return {
        "engine/steps": max(use.steps for use in uses),
        "engine/computed_tokens": sum(use.computed_tokens for use in uses),
        "engine/recomputed_tokens": sum(use.recomputed_tokens for use in uses),
        "engine/preemptions": sum(use.preemptions for use in uses),
        "engine/kv_cache_tokens": round(size.tokens),
        "engine/kv_cache_usage/mean": sum(use.usage_total for use in uses) / max(steps, 1),
        "engine/kv_cache_usage/max": max(use.usage_max for use in uses),
    }
