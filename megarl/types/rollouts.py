"""The episodes of one step, and how far a run has come in its prompts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from megarl.types.episodes import Episode, EpisodeSummary, Group, episodes_by_id
from megarl.types.sequences import EpisodeId

Metrics = dict[str, float]


@dataclass
class Rollout:
    """One step's episodes: the summaries of all, and the groups that this rank owns."""

    version: int
    summaries: list[EpisodeSummary]
    groups: list[Group]
    has_logprobs: bool = True  # false if the engine computed none
    metrics: Metrics = field(default_factory=dict)
    engine_cost: tuple[float, ...] = ()  # the fitted time of an engine step; the replicas' mean
    # Of each group that the filter dropped, the length of its prompt and then of its answers.
    dropped: dict[int, list[int]] = field(default_factory=dict)
    skipped: int = 0  # prompts that were passed over

    @cached_property
    def episodes(self) -> dict[EpisodeId, Episode]:
        """Those that this rank owns."""
        return episodes_by_id(self.groups)


@dataclass
class CarriedGroup:
    """A group that partial rollout has begun and that no step has trained yet."""

    id: int
    born: int  # the policy version at which it was begun
    accepted: bool  # it is finished, and waits only for a place in a batch
    part: int  # the engine replica that holds it


@dataclass
class StreamState:
    """How far a run has come in its prompt stream. Checkpoints store these very names."""

    cursor: int  # the position of the next prompt
    trained: int
    dropped: int
    parts: int  # engine replicas
    groups: list[CarriedGroup]
    tuner: dict[str, Any] | None = None  # what `oversample=auto` has seen
    streaks: str | None = None  # what `skip_constant_prompts` has seen


class Stream(Protocol):
    """The source of a run's batches, as a checkpoint sees it. All ranks call both methods."""

    def snapshot(self) -> tuple[StreamState, dict[int, list[Group]]]:
        """The state, valid on rank 0, and the carried groups that this rank has to write."""

    def restore(self, state: StreamState, read_part: Callable[[int], list[Group]]) -> None: ...
