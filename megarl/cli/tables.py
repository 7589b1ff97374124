"""Prints the results of `inspect` and `replay`, as aligned text or as JSON."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megarl.utils.errors import printable


def as_json(value: Any) -> str:
    """Return one line of strict JSON, in which a number that is not finite is null."""
    return json.dumps(_finite(value), allow_nan=False)


def as_table(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> str:
    """Align some columns of the rows under their names. No cell can break its line."""
    lines = [list(columns), *([_cell(row[name]) for name in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    aligned = ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in lines)
    return "\n".join(aligned)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value + 0.0:.4g}" if isinstance(value, float) else one_line(str(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
