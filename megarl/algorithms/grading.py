"""Turns a group's scores into the rewards that training uses, and applies DAPO's filter.

It is the one place that decides what an episode without a final score is trained with.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megarl.utils.errors import UserError

if TYPE_CHECKING:
    from megarl.config import AlgorithmConfig
    from megarl.types import Episode, Score

# The keys that apply to every algorithm that trains on rewards, and to no other.
GRADER_KEYS = (
    "reward.unscored",
    "algorithm.overlong_penalty",
    "algorithm.overlong_buffer",
    "algorithm.filter_groups",
    "algorithm.filter_metric",
    "algorithm.max_dropped_batches",
    "algorithm.skip_constant_prompts",
    "algorithm.retry_probability",
)


@dataclass
class Grader:
    """A grader sets the rewards of one task's finished groups, and says which groups to train on.

    Attributes:
        settings: the `algorithm` section, for the overlong penalty and the filter.
        unscored: the task's `reward.unscored`, which is "lowest", "mask", "sum" or a number.
        response_limit: the task's limit on an episode's sampled tokens.
    """

    settings: AlgorithmConfig
    unscored: str | float
    response_limit: int
    _has_seen_filter_metric: bool = False

    def __post_init__(self) -> None:
        if (self.settings.overlong_buffer or 0) > self.response_limit:
            raise UserError(
                f"algorithm.overlong_buffer is more than the response limit, {self.response_limit}"
            )

    def __call__(self, episodes: list[Episode]) -> bool:
        """Set each episode's `reward`, and return False if the filter drops the group."""
        rewards = _group_values(episodes, self._penalized_score, self.unscored, self._penalty)
        for episode, reward in zip(episodes, rewards, strict=True):
            episode.reward = reward
        if not self.settings.filter_groups:
            return True
        if self.settings.mask_truncated and all(e.finish == "length" for e in episodes):
            return False
        return len(set(self._filter_values(episodes)) - {None}) > 1

    def _penalty(self, episode: Episode) -> float:
        """Return DAPO's overlong penalty, which grows linearly near the response length limit."""
        buffer = self.settings.overlong_buffer or self.response_limit / 5
        excess = max(0.0, episode.sampled - (self.response_limit - buffer))
        return self.settings.overlong_penalty * excess / buffer

    def _penalized_score(self, episode: Episode) -> float:
        return _earned(episode) - self._penalty(episode)

    def _filter_values(self, episodes: list[Episode]) -> list[float | None]:
        """Return each episode's value of `algorithm.filter_metric`, or None where it has none."""
        name = self.settings.filter_metric
        if name == "reward":
            return [episode.reward for episode in episodes]
        is_reported = any(name in _score(episode).extras for episode in episodes)
        # As in verl, a reward that returns a lone number has that number as its `acc`.
        if name == "score" or (name == "acc" and not is_reported):
            return _group_values(episodes, _earned, self.unscored, lambda episode: 0.0)

        self._has_seen_filter_metric |= is_reported
        if not self._has_seen_filter_metric:
            self._refuse_unknown_metric(episodes)
        # An episode that ended at a limit may not have reported the number, and counts as 0.
        return _group_values(
            episodes,
            lambda episode: _score(episode).extras.get(name, 0.0),
            "mask" if self.unscored == "mask" else "lowest",
            lambda episode: 0.0,
        )

    def _refuse_unknown_metric(self, episodes: list[Episode]) -> None:
        """Raise if an episode ended normally and yet did not report `algorithm.filter_metric`."""
        for episode in episodes:
            score = _score(episode)
            if episode.finish == "stop" and score.value is not None:
                known = ", ".join(["score", "reward", *score.extras])
                raise UserError(
                    f"algorithm.filter_metric={self.settings.filter_metric}, but a sample has "
                    f"only: {known}"
                )


def _score(episode: Episode) -> Score:
    assert episode.score is not None
    return episode.score


def _earned(episode: Episode) -> float:
    """Return an episode's final score, or without one the sum of its rewards so far."""
    score = _score(episode)
    return score.so_far if score.value is None else score.value


def _group_values(
    episodes: list[Episode],
    value_of: Callable[[Episode], float],
    unscored: str | float,
    penalty: Callable[[Episode], float],
) -> list[float | None]:
    """Give each episode of a group a value to compare, or None to mask it.

    Args:
        episodes: the whole group.
        value_of: what an episode has earned, whether or not that is final.
        unscored: the rule for episodes without a final score; see `reward.unscored`.
        penalty: what to subtract where `unscored` is a number.
    """

    def takes_part(episode: Episode) -> bool:
        return episode.sampled > 0 and _score(episode).applies

    members = list(filter(takes_part, episodes))
    # A failure says nothing about the policy, so its own rewards and length never set the lowest.
    known = [
        value_of(episode)
        for episode in members
        if _score(episode).value is not None or not _score(episode).failure
    ]
    lowest = min(known) if known and len(members) > 1 else None

    def value(episode: Episode) -> float | None:
        if not takes_part(episode):
            return None
        if _score(episode).value is not None or unscored == "sum":
            return value_of(episode)
        if unscored == "lowest":
            return lowest
        if unscored == "mask":
            return None
        return float(unscored) - penalty(episode)

    return [value(episode) for episode in episodes]
