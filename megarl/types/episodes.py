"""Episodes with their scores, the groups that they form, and the summaries of them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from megarl.types.sequences import NOT_SAMPLED, EpisodeId, PlacedImage, Sequence

LAST_TURN = "is_last_turn"  # a key that marks a message
DEFAULT_TASK = "default"  # the one task of a run without `tasks`


@dataclass
class Score:
    """What the rewards and the environment said of an episode, before any penalty.

    `value` is None unless a reward gave a final score. There is none if a reward, an environment or
    an agent failed, if a limit cut the episode off, or if no reward applies to it.
    """

    value: float | None
    extras: dict[str, float] = field(default_factory=dict)  # further numbers, for the metrics
    failure: str | None = None  # why a reward, an environment or an agent failed
    applies: bool = True  # false if every reward function said that it does not apply
    is_cut: bool = False  # a limit ended the episode before its environment or agent was done
    so_far: float = 0.0  # without a final score, the sum of the rewards that it did get
    passed: bool | None = None  # the reward's own verdict, from its `acc` or its math part


@dataclass
class Episode:
    """One attempt at a prompt: the model's turns, any observations between them, and its score."""

    sequences: list[Sequence]
    finish: str | None = None  # "stop", "length" or another limit; None while it is unfinished
    score: Score | None = None  # None until the episode has been judged
    # What training goes by: the score after `reward.unscored` and any penalty. None masks it out.
    reward: float | None = None
    advantage: float | None = None  # the mean over its tokens, once an algorithm has set it
    # The oldest policy version in the KV cache that its latest tokens attended to.
    cache_version: int = NOT_SAMPLED
    # With an environment: the turns that it has answered, and its replies.
    messages: list[dict[str, Any]] = field(default_factory=list)
    text: str = field(default="", compare=False)  # all after the prompt, without special tokens
    # What an environment class or an agent adds.
    opening: list[dict[str, Any]] = field(default_factory=list)  # in place of the row's messages
    tools: list[dict[str, Any]] | None = None  # in place of the row's
    rewards: list[float] = field(default_factory=list)  # of each step, or the agent's one
    extras: dict[str, float] = field(default_factory=dict)  # further numbers, for the metrics
    environment: bytes | None = None  # the instance's pickle at the latest save

    @classmethod
    def from_prompt(cls, prompt: list[int], images: Iterable[PlacedImage] = ()) -> "Episode":
        return cls([Sequence(list(prompt), [0] * len(prompt), images=list(images))])

    @property
    def sequence(self) -> Sequence:
        """The sequence that the next token extends."""
        return self.sequences[-1]

    @property
    def is_agents(self) -> bool:
        """Whether it is an agent's, whose `messages` end with the model's last turn."""
        return bool(self.messages) and bool(self.messages[-1].get(LAST_TURN))

    @property
    def sampled(self) -> int:
        """The number of sampled tokens: the response length."""
        return sum(sequence.loss_mask.count(1) for sequence in self.sequences)

    @property
    def turns(self) -> int:
        """The number of the model's turns."""
        return sum(a < b for s in self.sequences for a, b in itertools.pairwise(s.loss_mask))


@dataclass
class Group:
    """One prompt and its episodes, which GRPO compares with each other."""

    id: int  # its position in the prompt stream, so unique in a run
    episodes: list[Episode]
    row: int = field(default=-1, compare=False)  # which prompt or data row it answers
    task: str = field(default=DEFAULT_TASK, compare=False)
    data: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the row itself


@dataclass(frozen=True)
class EpisodeSummary:
    """The few numbers about a finished episode that every rank knows."""

    group: int
    index: int
    owner_rank: int  # has its tokens
    prompt_length: int
    length: int
    sampled: int
    stale: int  # off-policy tokens: those that an older policy version sampled
    age: int  # how many versions its first token lies behind
    fresh_cache: bool  # its latest tokens attended to no KV cache from older weights
    finish: str
    score: Score
    turns: int = 1
    reward: float | None = None  # as `Episode.reward`
    task: str = DEFAULT_TASK

    @classmethod
    def of(
        cls,
        id: EpisodeId,
        episode: Episode,
        owner_rank: int,
        version: int,
        task: str = DEFAULT_TASK,
    ) -> "EpisodeSummary":
        assert episode.finish is not None and episode.score is not None
        first, sampled = episode.sequences[0], episode.sampled
        starts = [s.versions[s.prompt_length] for s in episode.sequences if 1 in s.loss_mask]
        return cls(
            *id,
            owner_rank=owner_rank,
            prompt_length=first.prompt_length,
            length=sum(len(sequence.tokens) for sequence in episode.sequences),
            sampled=sampled,
            stale=sampled - sum(sequence.versions.count(version) for sequence in episode.sequences),
            age=version - min(starts, default=version),
            fresh_cache=episode.cache_version == version,
            finish=episode.finish,
            score=episode.score,
            turns=episode.turns,
            reward=episode.reward,
            task=task,
        )

    @property
    def id(self) -> EpisodeId:
        return self.group, self.index


def by_group(summaries: Iterable[EpisodeSummary]) -> list[list[EpisodeSummary]]:
    """The summaries of each group, oldest group first."""
    ordered = sorted(summaries, key=lambda summary: summary.id)
    return [list(group) for _, group in itertools.groupby(ordered, lambda summary: summary.group)]


def episodes_by_id(groups: Iterable[Group]) -> dict[EpisodeId, Episode]:
    return {(g.id, i): episode for g in groups for i, episode in enumerate(g.episodes)}
