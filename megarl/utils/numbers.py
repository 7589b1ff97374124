"""Converts what a user's reward, environment or agent returns into named numbers and texts."""

import math
from collections.abc import Mapping
from typing import Any


def _as_number(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def named_numbers(result: Any, main: str = "score") -> dict[str, float] | str:
    """Read a number, or a dict of numbers, that user code has returned.

    Returns:
        The dict's finite numbers, or a lone number under the name `main`. If there is no such main
        number, a text that says so.
    """
    named = result if isinstance(result, Mapping) else {main: result}
    read = {str(name): _as_number(value) for name, value in named.items()}
    numbers = {name: number for name, number in read.items() if number is not None}
    if main not in numbers:
        return f"it returned {result!r:.200}, not a finite number or a dict with one under {main!r}"
    return numbers


def named_texts(result: Any) -> dict[str, str]:
    """Return the texts in a dict that user code has returned, such as a judge's reasons."""
    named = result if isinstance(result, Mapping) else {}
    return {str(name): str(value) for name, value in named.items() if isinstance(value, str)}
