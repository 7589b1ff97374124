"""Counts how each task's episodes ended over a whole run, and why they failed."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from megarl.observability.report.text import shortened
from megarl.record.causes import reason_of
from megarl.record.episodes import read_episodes

_REASONS_SHOWN = 5
_REASONS_COUNTED = 10_000  # since every failure may have a text of its own
_LONGEST_REASON = 300
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(?:\.\d+)?")


@dataclass
class Reason:
    """A reason stands for the failures whose last lines differ at most in their numbers."""

    example: str
    first_step: int
    last_step: int
    count: int = 0


@dataclass
class TaskSummary:
    """A summary counts all recorded episodes of one task, also those that were in no batch."""

    finishes: Counter[str] = field(default_factory=Counter)
    failed: int = 0
    reasons: dict[str, Reason] = field(default_factory=dict)

    @property
    def episodes(self) -> int:
        return self.finishes.total()

    @property
    def commonest_reasons(self) -> list[Reason]:
        return sorted(self.reasons.values(), key=lambda reason: -reason.count)[:_REASONS_SHOWN]

    def add_failures(self, text: str, count: int, first_step: int, last_step: int) -> None:
        self.failed += count
        kind = _NUMBER.sub("0", text)
        if kind not in self.reasons:
            if len(self.reasons) == _REASONS_COUNTED:
                self.reasons = dict(self._commoner_half())
            self.reasons[kind] = Reason(shortened(text, _LONGEST_REASON), first_step, last_step)
        reason = self.reasons[kind]
        reason.count += count
        reason.first_step = min(reason.first_step, first_step)
        reason.last_step = max(reason.last_step, last_step)

    def _commoner_half(self) -> list[tuple[str, Reason]]:
        ranked = sorted(self.reasons.items(), key=lambda item: -item[1].count)
        return ranked[: len(ranked) // 2]


def summarize_tasks(run: Path) -> dict[str, TaskSummary]:
    """Return the summary of each task in a run's record, by the task's name."""
    tasks: dict[str, TaskSummary] = {}
    count: tuple[list[str], str] = ([], "count_all")
    for table in read_episodes(run, columns=["step", "task", "finish", "failure"]):
        for row in _grouped(table, "finish").aggregate([count]).to_pylist():
            summary = tasks.setdefault(row["task"], TaskSummary())
            summary.finishes[row["finish"]] += row["count_all"]
        failed = _grouped(table.filter(table["failure"].is_valid()), "failure")
        for row in failed.aggregate([count, ("step", "min"), ("step", "max")]).to_pylist():
            steps = (row["step_min"], row["step_max"])
            tasks[row["task"]].add_failures(reason_of(row), row["count_all"], *steps)
    return dict(sorted(tasks.items()))


def _grouped(table: pa.Table, column: str) -> pa.TableGroupBy:
    return table.group_by(["task", column], use_threads=False)
