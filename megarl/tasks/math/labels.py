"""Finds the labels that the math reward could never match. Public data sets have many."""

import json
import re
from typing import Any

from megarl.tasks.math.final_answer import marked

_PLACEHOLDERS = ("proof", "notfound")  # NuminaMath's
_MOST_WORDS = 20
_NOT_PROSE = re.compile(r"\$[^$]*\$|\\\(.*?\\\)|\\\[.*?\\\]|\\[A-Za-z]+(?:\{[^{}]*\})?", re.DOTALL)
_CODE = re.compile(
    r"^\s*(?:assert\s|def \w+\(|import \w|from \w+ import |#include\s*<)", re.MULTILINE
)


def why_unfit(label: Any) -> str | None:
    """What the label is, if it is no answer. Of a list, one answer is enough."""
    if isinstance(label, list | tuple):
        reasons = list(map(why_unfit, label))
        return reasons[0] if reasons and all(reasons) else None
    if isinstance(label, dict):
        return "code or its tests"
    if not isinstance(label, str) or marked(label):
        return None
    if label.strip().casefold() in _PLACEHOLDERS:
        return "a placeholder such as 'proof'"
    if _CODE.search(label) or _is_json_record(label):
        return "code or its tests"
    words = re.findall(r"(?<!\S)[^\W\d_]{2,}(?=[\s.,;:]|$)", _NOT_PROSE.sub(" ", label))
    # Chinese and Japanese put no spaces between words.
    count = len(words) + len(re.findall(r"[\u3040-\u9fff]", label)) // 2
    return "a proof or a solution without a marked answer" if count > _MOST_WORDS else None


def _is_json_record(text: str) -> bool:
    if not re.match(r'\s*(\[\s*)?\{\s*"', text):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
