"""Reads a run's output folder for the HTML report, even if the run is going on or was killed."""

import json
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.config import scrubbed_yaml
from megarl.utils.errors import UserError

EXAMPLES = "examples.jsonl"
ROLLOUTS = "rollouts.jsonl"
RECENT_STEPS = 24


@dataclass
class Run:
    """A run holds what the report shows of one `trainer.output_dir` (see docs/output.md)."""

    name: str
    curves: dict[str, list[tuple[int, float]]]  # steps and values, by metric
    examples: list[dict[str, Any]]  # sampled responses, with their scores
    rollouts: list[dict[str, Any]]  # the latest steps' response lengths and engine speed
    config: str  # the text of config.yaml

    @classmethod
    def read(cls, folder: Path) -> "Run":
        """Read a run's folder. Secrets that an earlier release stored in its config are hidden."""
        file = folder / "metrics.jsonl"
        if not file.is_file():
            raise UserError(f"{folder} has no metrics.jsonl. Give a run's trainer.output_dir.")
        curves: dict[str, list[tuple[int, float]]] = {}
        for line in read_records(file):
            for name, value in line.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    curves.setdefault(name, []).append((line["step"], value))
        config = folder / "config.yaml"
        text = config.read_text("utf-8", "replace") if config.is_file() else ""
        latest = deque(_whole_lines(folder / ROLLOUTS), RECENT_STEPS)  # all may be gigabytes
        rollouts = [_record(folder / ROLLOUTS, *numbered) for numbered in latest]
        examples = list(read_records(folder / EXAMPLES))
        return cls(str(folder), curves, examples, rollouts, scrubbed_yaml(text))

    def last(self, name: str) -> float | None:
        """Return the latest value of a metric, or None if the run never logged it."""
        return self.curves[name][-1][1] if name in self.curves else None


def read_records(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a JSONL log, if it exists, without a last line that is incomplete."""
    for number, line in _whole_lines(file):
        yield _record(file, number, line)


def _whole_lines(file: Path) -> Iterator[tuple[int, bytes]]:
    if file.is_file():
        with file.open("rb") as stream:
            numbered = enumerate(stream, 1)
            yield from ((n, line) for n, line in numbered if line.endswith(b"\n") and line.strip())


def _record(file: Path, number: int, line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not (isinstance(record, dict) and isinstance(record.get("step"), int)):
        raise UserError(f"{file}, line {number}: expected a JSON object with a step")
    return record
