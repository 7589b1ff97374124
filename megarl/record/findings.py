"""Joins a run's marks with their causes, for `megarl inspect` and the report."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from megarl.record import causes, episodes, files
from megarl.record.causes import Cause
from megarl.record.unusual import HIGHEST_DEGREE, Line, Mark, find_marks, most_unusual


@dataclass(frozen=True)
class Finding:
    """A finding is a mark, with its cause if the step's episodes show one."""

    mark: Mark
    cause: Cause | None


def read_findings(
    run: Path, metrics: Iterable[Line], most_steps: int | None = None
) -> tuple[list[Finding], int]:
    """Return the findings at a run's most unusual steps by step, and how many steps are marked.

    A step in which an error ended the run has no metrics, and gets the signal "crash".

    Args:
        metrics: the lines of the run's metrics.jsonl.
    """
    marks = find_marks(metrics)
    crash = files.read_json(run / files.CRASH)
    if crash:
        marks.append(Mark(crash["step"], "crash", "", math.nan, math.nan, HIGHEST_DEGREE))
    ranked = most_unusual(marks, len(marks))
    steps = set(ranked[:most_steps])
    by_step = defaultdict(list)
    for mark in marks:
        if mark.step in steps:
            by_step[mark.step].append(mark)

    found: dict[Mark, Cause | None] = {}
    for step, rows in episodes.episodes_by_step(run, steps):
        found |= {mark: causes.cause_of(mark, rows) for mark in by_step[step]}
    findings = []
    for mark in (mark for of_step in by_step.values() for mark in of_step):
        cause = found.get(mark) or causes.cause_of(mark, [])
        if crash and mark.signal == "crash":
            failures = cause or Cause("")
            cause = Cause(
                " | ".join(filter(None, [crash["summary"], failures.text])), failures.episode
            )
        findings.append(Finding(mark, cause))
    return findings, len(ranked)
