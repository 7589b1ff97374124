"""Chooses the steps, episodes and tokens of a run's record that the report shows.

A step may have thousands of episodes and gigabytes of tokens, so only the telling ones fit.
"""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from megarl.observability.report.runs import read_records
from megarl.observability.report.tokens import Passage, passages
from megarl.record import episodes, updates
from megarl.record.causes import reason_of
from megarl.record.episodes import Row
from megarl.record.findings import Finding, read_findings
from megarl.record.tokens import read_traces
from megarl.record.unusual import most_unusual

_MOST_EPISODES = 40  # of a step
_MOST_SEQUENCES = 4  # of an episode
_MOST_UNUSUAL_SHARE = 4  # times another step's tokens
_EPISODES_WITH_TOKENS = 4  # at least, however long they are
_CONTEXT_COST = 50  # the trained tokens that take as much of the page as a prompt


@dataclass
class ShownEpisode:
    """Holds an episode's row, and the passages of its sequences if the page has room for them."""

    row: Row
    is_named: bool  # by the cause of a mark
    sequences: list[list[Passage]] = field(default_factory=list)
    sequences_left_out: int = 0

    @property
    def key(self) -> tuple[int, int]:
        return self.row["group"], self.row["sample"]

    @property
    def parts(self) -> str:
        return ", ".join(f"{name}={value:.3g}" for name, value in self.row["parts"].items())

    @property
    def texts(self) -> str:
        return "\n".join(f"{name}: {text}" for name, text in self.row["texts"].items())


@dataclass
class ShownStep:
    """Holds an unusual step or the latest one.

    Attributes:
        counts: the number of all its episodes, by task, finish and whether they failed.
        has_tokens: whether the record still has its tokens.
        is_cut_short: whether some ranks' episodes are missing.
    """

    step: int
    findings: list[Finding] = field(default_factory=list)
    episodes: list[ShownEpisode] = field(default_factory=list)
    counts: Counter[tuple[str, str, bool]] = field(default_factory=Counter)
    is_most_unusual: bool = False
    has_tokens: bool = False
    is_cut_short: bool = False


def shown_steps(run: Path, most_steps: int, most_tokens: int) -> tuple[list[ShownStep], int]:
    """Return a run's most unusual steps and its latest, and how many unusual ones are left out."""
    lines = (
        {name: value for name, value in line.items() if isinstance(value, int | float)}
        for line in read_records(run / "metrics.jsonl")
    )
    findings, marked = read_findings(run, lines, most_steps)
    steps: dict[int, ShownStep] = {}
    for finding in findings:
        number = finding.mark.step
        steps.setdefault(number, ShownStep(number)).findings.append(finding)
    left_out = marked - len(steps)
    for number in most_unusual((finding.mark for finding in findings), 1):
        steps[number].is_most_unusual = True
    for file in episodes.episode_files(run)[-1:]:
        steps.setdefault(file.steps[-1], ShownStep(file.steps[-1]))

    for number, rows in episodes.episodes_by_step(run, steps):
        step = steps[number]
        step.counts.update(map(_kind, rows))
        step.episodes = _telling_episodes(rows, step.findings)
        step.has_tokens = updates.read_step(run, number) is not None
        step.is_cut_short = episodes.lacks_parts(run, number)

    shares = {
        number: _MOST_UNUSUAL_SHARE if step.is_most_unusual else 1
        for number, step in steps.items()
        if step.has_tokens
    }
    for number, share in shares.items():
        _add_tokens(run, steps[number], most_tokens * share // sum(shares.values()))
    for step in steps.values():
        step.episodes.sort(key=lambda shown: (not shown.is_named, -_size(shown.row), shown.key))
    return [steps[number] for number in sorted(steps)], left_out


def _kind(row: Row) -> tuple[str, str, bool]:
    return row["task"], row["finish"], row["failure"] is not None


def _size(row: Row) -> float:
    advantage = row["advantage"] or 0.0
    return math.inf if math.isnan(advantage) else abs(advantage)


def _telling_episodes(rows: list[Row], findings: list[Finding]) -> list[ShownEpisode]:
    """Choose some of a step's episodes, the most telling first.

    Those that a cause names come first. Then these take turns: the largest advantages of each
    sign, one of each task and finish, one of each failure, and the rest of the named groups.
    """
    named = [f.cause.episode for f in findings if f.cause and f.cause.episode]
    named_keys = {(row["group"], row["sample"]) for row in named}
    named_groups = {row["group"] for row in named}
    by_size = sorted(rows, key=_size, reverse=True)
    by_sign = defaultdict(list)
    kinds: dict[tuple[str, str, bool], Row] = {}
    reasons: dict[str, Row] = {}
    for row in by_size:
        by_sign[(row["advantage"] or 0) < 0].append(row)
        kinds.setdefault(_kind(row), row)
        if row["failure"] is not None:
            reasons.setdefault(reason_of(row), row)
    siblings = [row for row in by_size if row["group"] in named_groups]
    turns = itertools.zip_longest(*by_sign.values(), kinds.values(), reasons.values(), siblings)

    chosen: dict[tuple[int, int], ShownEpisode] = {}
    for row in itertools.chain(named, filter(None, itertools.chain.from_iterable(turns))):
        key = (row["group"], row["sample"])
        chosen.setdefault(key, ShownEpisode(row, key in named_keys))
        if len(chosen) == _MOST_EPISODES:
            break
    # A filter must not find nothing where the step has such episodes.
    present = {_kind(shown.row) for shown in chosen.values()}
    missing = [ShownEpisode(row, False) for kind, row in kinds.items() if kind not in present]
    return [*chosen.values(), *missing[:_MOST_EPISODES]]


def _add_tokens(run: Path, step: ShownStep, room: int) -> None:
    """Give a step's first episodes their passages, with about `room` trained tokens in all."""
    limit = max(room // _EPISODES_WITH_TOKENS - _CONTEXT_COST, _CONTEXT_COST)
    wanted = {}
    for shown in step.episodes:
        if shown.row["in_batch"] and room > 0:
            wanted[shown.key] = shown
            room -= min(shown.row["length"], limit) + _CONTEXT_COST
    for key, traces in (read_traces(run, step.step, wanted) or {}).items():
        first = traces[:_MOST_SEQUENCES]
        wanted[key].sequences = [passages(run, trace, limit // len(first)) for trace in first]
        wanted[key].sequences_left_out = len(traces) - len(first)
