"""Defines the interface of all rewards: a function of a data row and its episodes' transcripts.

These types cross between a rank and its worker processes, so they import nothing heavy.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from megarl.rewards.transcript import Problem, Transcript

JUDGE_URL = "judge_url"  # the keyword by which a function asks for `reward.judge`


@dataclass
class Outcome:
    """An outcome is a reward function's result for one episode: a score, a failure or neither.

    With neither a score nor a failure, the reward does not apply to the transcript.
    """

    score: float | None = None
    extras: dict[str, float] = field(default_factory=dict)  # further numbers, for the metrics
    failure: str | None = None
    passed: bool | None = None  # whether the answer is right, if the reward can tell
    texts: dict[str, str] = field(default_factory=dict)  # for the run's record


@dataclass(frozen=True)
class Requirements:
    """Says what a reward function needs from the data, and how it must be called.

    Attributes:
        takes_groups: it scores a whole group in one call, so it waits for the group's last episode.
        needs_label: every row must have a label.
        why_unfit: says why no answer can match a label, or returns None for a good label.
        check_source: raises a UserError for a `data_source` that the reward cannot score.
        passes_columns: it is handed every column of the row.
        named_columns: the columns that it names, as parameters or in its code.
        required_columns: the parameters that have no default, each with its function's name.
        names_judge: it takes `judge_url`, and `reward.kwargs` does not give that.
        needs_judge: the name of a function that cannot be called without `judge_url`.
    """

    takes_groups: bool = False
    needs_label: bool = False
    why_unfit: Callable[[Any], str | None] | None = None
    check_source: Callable[[str], None] | None = None
    passes_columns: bool = False
    named_columns: frozenset[str] = frozenset()
    required_columns: tuple[tuple[str, str], ...] = ()
    names_judge: bool = False
    needs_judge: str | None = None


Outcomes = list[Outcome] | Awaitable[list[Outcome]]


class RewardFunction(Protocol):
    """A reward function returns one outcome for each transcript, at once or through a coroutine."""

    description: Requirements  # the worker process sends this attribute to its rank

    def __call__(self, problem: Problem, transcripts: list[Transcript]) -> Outcomes: ...
