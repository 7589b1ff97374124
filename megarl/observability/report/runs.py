"""Reads a run's output folder for the report. The run may still be going, or have been killed."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.utils.errors import UserError

EXAMPLES, ROLLOUTS = "examples.jsonl", "rollouts.jsonl"


@dataclass
class Run:
    """The contents of one `trainer.output_dir`. docs/output.md describes its files."""

    name: str
    curves: dict[str, list[tuple[int, float]]]  # steps and values, by metric
    examples: list[dict[str, Any]]  # sampled responses, with their scores
    rollouts: list[dict[str, Any]]  # each step's response lengths and engine speed
    config: str  # the text of config.yaml

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not (file := folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} has no metrics.jsonl. Give a run's trainer.output_dir.")
        curves: dict[str, list[tuple[int, float]]] = {}
        for line in read_records(file):
            for name, value in line.items():
                if isinstance(value, int | float) and math.isfinite(value):
                    curves.setdefault(name, []).append((line["step"], value))
        config = folder / "config.yaml"
        text = config.read_text("utf-8", "replace") if config.is_file() else ""
        examples, rollouts = (read_records(folder / name) for name in (EXAMPLES, ROLLOUTS))
        return cls(str(folder), curves, examples, rollouts, text)

    def last(self, name: str) -> float | None:
        """The latest value of a metric, or None if the run never logged it."""
        return self.curves[name][-1][1] if name in self.curves else None


def read_records(file: Path) -> list[dict[str, Any]]:
    """The records of a JSONL log, if it exists. A last line that is not complete is left out."""
    whole_lines = file.read_bytes().split(b"\n")[:-1] if file.is_file() else []
    records = []
    for number, line in enumerate(whole_lines, 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
        elif line.strip():
            raise UserError(f"{file}, line {number}: expected a JSON object with a step")
    return records
