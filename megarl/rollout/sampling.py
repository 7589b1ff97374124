"""The limits on a sample, and the request that continues it."""

import hashlib
import itertools
from dataclasses import dataclass

from megarl.rollout.replica import Request
from megarl.types import Key, Sample

_request_numbers = itertools.count()


@dataclass(frozen=True)
class Sampling:
    n: int
    temperature: float
    response_limit: int
    total_limit: int
    stop_ids: tuple[int, ...]
    seed: int
    max_turns: int = 1
    observation_limit: int = 0
    step_budget: int | None = None  # new tokens of a capped sample in one step
    keep_kv: bool = False
    filter_groups: bool = False

    def remaining(self, key: Key, sample: Sample) -> int:
        return min(self.response_limit - sample.sampled, self.total_limit - len(sample.tokens))

    def has_ended_turn(self, key: Key, sample: Sample) -> bool:
        return bool(sample.last_turn) and sample.tokens[-1] in self.stop_ids

    def limit_met(self, sample: Sample, observation: int) -> str | None:
        """Which limit, if any, forbids another turn after an observation of this length."""
        if sample.turns >= self.max_turns:
            return "turns"
        if observation > self.observation_limit:
            return "observation"
        is_full = len(sample.tokens) + observation >= self.total_limit
        return "length" if is_full or sample.sampled >= self.response_limit else None

    def request(self, key: Key, sample: Sample, max_tokens: int) -> Request:
        return Request(
            f"{next(_request_numbers):012d}",  # fixed width, so that all ranks sort them alike
            list(sample.tokens),
            max_tokens,
            self.temperature,
            self.stop_ids,
            self.request_seed(key, sample),
            sample.cache_version,
        )

    def request_seed(self, key: Key, sample: Sample) -> int:
        identity = repr((self.seed, *key, len(sample.tokens))).encode()
        return int.from_bytes(hashlib.blake2b(identity, digest_size=7).digest())
