"""Reads a run's output folder for the HTML report, even if the run is going on or was killed."""

import json
import math
import os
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
        curves: dict[str, list[tuple[int, float]]] = {}
        for line in read_records(folder / "metrics.jsonl"):
            for name, value in line.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    curves.setdefault(name, []).append((line["step"], value))
        config = folder / "config.yaml"
        text = config.read_text("utf-8", "replace") if config.is_file() else ""
        rollouts = _last_records(folder / ROLLOUTS, RECENT_STEPS)
        examples = list(read_records(folder / EXAMPLES))
        return cls(str(folder), curves, examples, rollouts, scrubbed_yaml(text))

    def last(self, name: str) -> float | None:
        """Return the latest value of a metric, or None if the run never logged it."""
        return self.curves[name][-1][1] if name in self.curves else None

    def total(self, name: str) -> float | None:
        """Return a metric's sum over all steps, or None if the run never logged it."""
        return sum(value for _, value in self.curves[name]) if name in self.curves else None


def read_records(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a JSONL log, if it exists, without a last line that is incomplete."""
    for number, line in _whole_lines(file):
        yield _record(file, f"line {number}", line)


def _last_records(file: Path, count: int) -> list[dict[str, Any]]:
    """Return the last records of a JSONL log that may have gigabytes, and read only its end."""
    if not file.is_file():
        return []
    with file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        length = 2**16
        while True:
            start = stream.seek(max(size - length, 0))
            pieces = stream.read(length).split(b"\n")
            lines = [line for line in pieces[1 if start else 0 : -1] if line.strip()]
            if len(lines) >= count or not start:
                return [_record(file, "near its end", line) for line in lines[-count:]]
            length *= 4


def _whole_lines(file: Path) -> Iterator[tuple[int, bytes]]:
    if file.is_file():
        with file.open("rb") as stream:
            numbered = enumerate(stream, 1)
            yield from ((n, line) for n, line in numbered if line.endswith(b"\n") and line.strip())


def _record(file: Path, place: str, line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not (isinstance(record, dict) and isinstance(record.get("step"), int)):
        raise UserError(f"{file}, {place}: expected a JSON object with a step")
    return record
