"""A rollout produces episodes with their scores, in groups, and a summary of each episode."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.types.sequences import NOT_SAMPLED, EpisodeId, PlacedImage, Sequence

DEFAULT_TASK = "default"  # the one task of a run without `tasks`


@dataclass
class Score:
    """A score holds what the rewards and the environment said of an episode, before any penalty.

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
    texts: dict[str, str] = field(default_factory=dict)  # such as a judge's reasons, for the record

    @property
    def why_none(self) -> str | None:
        """Say why there is no final score: a failure, a cut-off, or no applicable reward."""
        if self.value is not None:
            return None
        if self.failure is not None:
            return "failure"
        if self.is_cut:
            return "cut off"
        return None if self.applies else "does not apply"


@dataclass
class Episode:
    """An episode is one attempt at a prompt: the model's turns, any replies, and its score."""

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
    # How it has ended, beyond `finish`.
    failure: str | None = None  # why its environment or agent failed
    is_cut: bool = False  # a limit ended it before its environment or agent was done
    # What an environment class or an agent adds.
    opening: list[dict[str, Any]] = field(default_factory=list)  # in place of the row's messages
    tools: list[dict[str, Any]] | None = None  # in place of the row's
    rewards: list[float] = field(default_factory=list)  # one for each turn that was answered
    final_reward: float | None = None  # for the episode as a whole, as an agent returns it
    # The model's last turn as an agent received it. If unset, it is decoded from the tokens.
    last_message: dict[str, Any] | None = None
    extras: dict[str, float] = field(default_factory=dict)  # further numbers, for the metrics
    texts: dict[str, str] = field(default_factory=dict)  # what an agent said beside its reward
    environment: bytes | None = None  # the instance's pickle at the latest save
    fingerprint: str | None = field(default=None, compare=False)  # of the code that rewards it

    @classmethod
    def from_prompt(cls, prompt: list[int], images: Iterable[PlacedImage] = ()) -> "Episode":
        return cls([Sequence(list(prompt), [0] * len(prompt), images=list(images))])

    @property
    def sequence(self) -> Sequence:
        """Return the sequence that the next sampled token extends."""
        return self.sequences[-1]

    @property
    def turn_rewards(self) -> list[float | None]:
        """Return the environment's reward for each model turn, or None where it gave none."""
        rewards: list[float | None] = list(self.rewards)
        rewards += [None] * (self.turns - len(rewards))
        if rewards and self.final_reward is not None:
            rewards[-1] = (rewards[-1] or 0.0) + self.final_reward
        return rewards

    @property
    def sampled(self) -> int:
        """Count the tokens that the model sampled, which is the response length."""
        return sum(sequence.loss_mask.count(1) for sequence in self.sequences)

    @property
    def turns(self) -> int:
        """Count the model's turns over all of the episode's sequences."""
        return sum(a < b for s in self.sequences for a, b in itertools.pairwise(s.loss_mask))


@dataclass
class Group:
    """A group is one prompt with its episodes, which GRPO compares with each other."""

    id: int  # its position in the prompt stream, so unique in a run
    episodes: list[Episode]
    row: int = field(default=-1, compare=False)  # which prompt or data row it answers
    task: str = field(default=DEFAULT_TASK, compare=False)
    data: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the row itself
    is_kept: bool | None = field(default=None, compare=False)  # by the filter; None until graded


@dataclass(frozen=True)
class EpisodeSummary:
    """A summary holds the few numbers about a finished episode that every rank knows."""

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
    score: Score | None  # None for the given answers of SFT and DPO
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
        """Summarize a finished episode. Its staleness is counted against the policy `version`."""
        assert episode.finish is not None
        sampled = episode.sampled
        starts = [s.versions[s.prompt_length] for s in episode.sequences if 1 in s.loss_mask]
        return cls(
            *id,
            owner_rank=owner_rank,
            prompt_length=episode.sequences[0].prompt_length,
            length=sum(len(sequence.tokens) for sequence in episode.sequences),
            sampled=sampled,
            stale=sampled - sum(sequence.versions.count(version) for sequence in episode.sequences),
            age=version - min(starts, default=version),
            fresh_cache=episode.cache_version == version,
            finish=episode.finish,
            score=episode.score and replace(episode.score, texts={}),  # they may be long
            turns=episode.turns,
            reward=episode.reward,
            task=task,
        )

    @property
    def id(self) -> EpisodeId:
        return self.group, self.index


@dataclass(frozen=True)
class EpisodeOutline:
    """An outline is what a run's record keeps of an episode. Only the episode's owner has it."""

    summary: EpisodeSummary
    row: int
    texts: dict[str, str]
    reward: float | None = None  # with any KL penalty, which the summary's lacks
    advantage: float | None = None
    in_batch: bool = False


def outlines_outside_batch(group: Group, owner_rank: int, version: int) -> list[EpisodeOutline]:
    """Outline the scored episodes of a group that no step will train on."""
    outlines = []
    for index, episode in enumerate(group.episodes):
        if episode.score:
            summary = EpisodeSummary.of((group.id, index), episode, owner_rank, version, group.task)
            outlines.append(EpisodeOutline(summary, group.row, episode.score.texts))
    return outlines


def by_group(summaries: Iterable[EpisodeSummary]) -> list[list[EpisodeSummary]]:
    """Sort episodes' summaries into one list for each group, the oldest group first."""
    ordered = sorted(summaries, key=lambda summary: summary.id)
    return [list(group) for _, group in itertools.groupby(ordered, lambda summary: summary.group)]


def episodes_by_id(groups: Iterable[Group]) -> dict[EpisodeId, Episode]:
    return {(g.id, i): episode for g in groups for i, episode in enumerate(g.episodes)}
