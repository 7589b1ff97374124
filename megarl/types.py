"""The records that pass from rollout to training, one type for each stage."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

NOT_SAMPLED = -1
Key = tuple[int, int]  # group id, index in the group


@dataclass
class Score:
    value: float
    extras: dict[str, float] = field(default_factory=dict)
    failure: str | None = None  # why the reward function gave no number


@dataclass
class Sample:
    """One answer with its prompt. The three lists only grow, and have equal length."""

    tokens: list[int]
    logprobs: list[float]
    versions: list[int]
    finish: str | None = None
    score: Score | None = None
    # The oldest policy version in the KV cache that its latest tokens attended to.
    cache_version: int = NOT_SAMPLED
    # With an environment: the turns that it has answered, and its replies.
    messages: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_prompt(cls, prompt: list[int]) -> "Sample":
        return cls(list(prompt), [0.0] * len(prompt), [NOT_SAMPLED] * len(prompt))

    def extend(self, tokens: list[int], logprobs: list[float], version: int) -> None:
        self.tokens += tokens
        self.logprobs += logprobs
        self.versions += [version] * len(tokens)

    @property
    def sampled(self) -> int:
        return len(self.versions) - self.versions.count(NOT_SAMPLED)

    @property
    def prompt_length(self) -> int:
        sampled_at = (i for i, version in enumerate(self.versions) if version != NOT_SAMPLED)
        return next(sampled_at, len(self.tokens))

    @property
    def last_turn(self) -> list[int]:
        """The tokens sampled since the prompt, or since the latest observation."""
        return self.tokens[len(self.tokens) - self.versions[::-1].index(NOT_SAMPLED) :]

    @property
    def turns(self) -> int:
        return sum(a == NOT_SAMPLED != b for a, b in itertools.pairwise(self.versions))

    def tensor(self, name: str) -> torch.Tensor:
        return torch.tensor(getattr(self, name), dtype=FIELD_DTYPES[name])


FIELD_DTYPES = {"tokens": torch.int32, "versions": torch.int32, "logprobs": torch.float32}


@dataclass
class Group:
    """One drawn prompt and its samples. The id is its position in the prompt stream."""

    id: int
    samples: list[Sample]


@dataclass(frozen=True)
class EpisodeSummary:
    """The small facts about a finished sample, which every rank may know."""

    group: int
    index: int
    owner_rank: int  # the rank that has its tokens
    prompt_length: int
    length: int
    sampled: int
    stale: int  # tokens sampled by an older policy version
    age: int  # how many versions its first token lies behind
    fresh_cache: bool
    finish: str
    score: Score
    turns: int = 1

    @classmethod
    def of(cls, key: Key, sample: Sample, owner_rank: int, version: int) -> "EpisodeSummary":
        assert sample.finish is not None and sample.score is not None
        start, sampled = sample.prompt_length, sample.sampled
        return cls(
            *key,
            owner_rank=owner_rank,
            prompt_length=start,
            length=len(sample.tokens),
            sampled=sampled,
            stale=sampled - sample.versions.count(version),
            age=version - sample.versions[start],
            fresh_cache=sample.cache_version == version,
            finish=sample.finish,
            score=sample.score,
            turns=sample.turns,
        )

    @property
    def key(self) -> Key:
        return self.group, self.index


def by_group(summaries: Iterable[EpisodeSummary]) -> list[list[EpisodeSummary]]:
    """The summaries of each group, oldest group first."""
    groups: dict[int, list[EpisodeSummary]] = {}
    for summary in sorted(summaries, key=lambda s: s.key):
        groups.setdefault(summary.group, []).append(summary)
    return list(groups.values())


@dataclass
class Rollout:
    """The outcome of one rollout: facts about all samples, and the tokens that lie on this rank."""

    version: int
    summaries: list[EpisodeSummary]
    held: dict[Key, Sample]
    fields: tuple[str, ...] = tuple(FIELD_DTYPES)  # those that hold real values
    metrics: dict[str, float] = field(default_factory=dict)
    engine_cost: tuple[float, ...] = ()  # as this rank has measured it so far


@dataclass
class Batch:
    """One DP rank's share of one optimizer step."""

    rows: list[EpisodeSummary]
    fields: dict[str, list[torch.Tensor]]  # for each row, one value for each of its tokens
    advantages: dict[Key, float]
    version: int
    total_tokens: int  # trained tokens of the optimizer step, over all ranks
    total_sequences: int


@dataclass
class Update:
    """One optimizer step as all ranks know it: which DP rank trains on which samples."""

    experience: Rollout
    shares: list[list[EpisodeSummary]]
    advantages: dict[Key, float]
    counted: list[EpisodeSummary]  # in the denominators, whether or not a share has them
    fields: dict[str, list[torch.Tensor]] = field(default_factory=dict)  # of this rank's share
    delivered: set[tuple[int, str]] = field(default_factory=set)  # rank, field

    def batch(self, dp_rank: int) -> Batch:
        return Batch(
            self.shares[dp_rank],
            self.fields,
            self.advantages,
            self.experience.version,
            total_tokens=sum(row.sampled for row in self.counted),
            total_sequences=len(self.counted),
        )
