"""Defines one step's batch of episodes, and the data cursor that checkpoints store."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from megarl.types.episodes import Episode, EpisodeOutline, EpisodeSummary, Group, episodes_by_id
from megarl.types.sequences import EpisodeId

Metrics = dict[str, float]


@dataclass
class Rollout:
    """One step's batch as a rank sees it: summaries of all episodes, and its own whole groups."""

    version: int
    summaries: list[EpisodeSummary]
    groups: list[Group]
    has_logprobs: bool = True  # false if the engine computed none
    metrics: Metrics = field(default_factory=dict)
    engine_cost: tuple[float, ...] = ()  # the fitted time of an engine step; the replicas' mean
    engine_cache: tuple[Any, ...] = ()  # the `CacheSize` of the replica with the least KV cache
    # Of each group that the filter dropped, the length of its prompt and then of its answers.
    dropped: dict[int, list[int]] = field(default_factory=dict)
    skipped: int = 0  # prompts that were passed over
    dropped_outlines: list[EpisodeOutline] = field(default_factory=list)  # this rank's

    @cached_property
    def episodes(self) -> dict[EpisodeId, Episode]:
        """The episodes whose tokens this rank holds, by their ids."""
        return episodes_by_id(self.groups)

    def outlines(self) -> list[EpisodeOutline]:
        """Outline the episodes that this rank holds, with what the algorithm has made of them."""
        rows = {group.id: group.row for group in self.groups}
        outlines = []
        for summary in self.summaries:
            episode = self.episodes.get(summary.id)
            if episode:
                texts = episode.score.texts if episode.score else {}
                outline = EpisodeOutline(
                    summary, rows[summary.group], texts, episode.reward, episode.advantage, True
                )
                outlines.append(outline)
        return outlines


@dataclass
class CarriedGroup:
    """A checkpoint's record of a group that partial rollout has begun and no step has trained."""

    id: int
    born: int  # the policy version at which it was begun
    accepted: bool  # it is finished, and waits only for a place in a batch
    part: int  # the engine replica that holds it


@dataclass
class TaskProgress:
    """A checkpoint's record of how far a run has come in one task's prompts."""

    name: str
    cursor: int  # the position of the task's next prompt
    trained: int  # groups
    dropped: int = 0
    streaks: str | None = None  # what `skip_constant_prompts` has seen
    lengths: list[int] = field(default_factory=list)  # sampled tokens of its latest episodes


@dataclass
class StreamState:
    """Holds a run's data cursor and partial rollout's carried-over groups, for a checkpoint.

    The field names are part of the checkpoint format.
    """

    tasks: list[TaskProgress]
    parts: int = 0  # engine replicas
    groups: list[CarriedGroup] = field(default_factory=list)
    tuner: dict[str, Any] | None = None  # what `oversample=auto` has seen

    @property
    def trained(self) -> int:
        """The number of groups that the run has trained so far, over all tasks."""
        return sum(task.trained for task in self.tasks)


class Stream(Protocol):
    """A source of training batches implements this protocol, so that checkpoints can save it.

    All ranks call both methods.
    """

    def snapshot(self) -> tuple[StreamState, dict[int, list[Group]]]:
        """Return what a checkpoint stores: the data cursor and partial rollout's groups.

        The cursor is valid on rank 0. The groups are those that this rank must write.
        """

    def restore(self, state: StreamState, read_part: Callable[[int], list[Group]]) -> None:
        """Restore the data cursor and the groups of partial rollout from a checkpoint.

        `read_part` reads the groups that one engine replica saved.
        """
