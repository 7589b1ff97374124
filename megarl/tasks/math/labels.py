"""Reads a math label as the answers that it accepts. In public data, many labels have none."""

import ast
import json
import math
import re
import warnings
from typing import Any

from megarl.tasks.math.final_answer import after_thinking, marked
from megarl.tasks.math.text import MAX_CHARS, value

_ANSWER_KEYS = ("target", "targets", "answer", "answers", "aliases")  # Search-R1's has `target`
# NuminaMath has the first two.
_PLACEHOLDER = re.compile(r"proof|not ?found|n/a|n\.a\.|nan|null|tbd|todo|[-?.\u2013\u2014]+")
# Accountants put negative amounts in brackets. Without a currency, (7) may also name a statement.
_DEBT = re.compile(r"(?:[$€£] ?\(|\([$€£] ?)(\d[\d,]*(?:\.\d+)?)\)")
_IN_BRACKETS = re.compile(r"\((?:\d+(?:\.\d+)?|\d{1,3}(?:,\d{3})+\.\d\d)%?\)")
_MOST_WORDS = 20
_FEWEST_WORDS_IN_PROSE = 5
_MOST_LITERAL_CHARS = 100_000
_NOT_PROSE = re.compile(r"\$[^$]*\$|\\\(.*?\\\)|\\\[.*?\\\]|\\[A-Za-z]+(?:\{[^{}]*\})?", re.DOTALL)
_CODE = re.compile(
    r"^\s*(?:assert\s|def \w+\(|import \w|from \w+ import |#include\s*<)", re.MULTILINE
)
_RECORD = re.compile(r"""\s*(?:\[\s*)*\{\s*(["'])[^"'\n]*\1\s*:""")
_CONSTRAINT = re.compile(r"[a-z][:_][a-z]|\w+ \w+ \w+")  # a checker's name, or a sentence


def accepted_answers(label: Any) -> list[Any]:
    """Return the answers that a label accepts: itself, its entries, or those under its `target`."""
    if isinstance(label, str) and _RECORD.match(label):
        record = _literal(label)
        if _lists_answers(record):
            label = record
    if _lists_answers(label):
        label = [label[key] for key in (*_ANSWER_KEYS, "value", "text") if key in label]
    if isinstance(label, bool):
        return [label, "yes" if label else "no"]
    debt = _DEBT.fullmatch(label.strip()) if isinstance(label, str) else None
    if debt:
        return [f"-{debt[1]}"]
    if isinstance(label, list | tuple):
        return [answer for entry in label for answer in accepted_answers(entry)]
    return [] if label is None else [label]


def why_unfit(label: Any) -> str | None:
    """Return why no math answer could match a label, or None if the label is usable."""
    reasons = [_why_no_answer(answer) for answer in accepted_answers(label)]
    if not reasons:
        return None if label is None else "an empty list"
    return reasons[0] if all(reasons) else None


def _why_no_answer(label: Any) -> str | None:
    if isinstance(label, dict):
        return "code or its tests"
    if isinstance(label, float) and math.isnan(label):
        return "a placeholder such as 'proof' or 'n/a'"
    if not isinstance(label, str):
        return None
    answer = marked(after_thinking(label))
    if answer:
        return None
    if _PLACEHOLDER.fullmatch(label.strip().casefold()):
        return "a placeholder such as 'proof' or 'n/a'"
    if _IN_BRACKETS.fullmatch(label.strip()):
        return "a number in brackets, such as (7) for either 7 or -7"
    if _CODE.search(label) or _RECORD.match(label) or _is_list_of_constraints(label):
        return "code or its tests"
    words = re.findall(r"(?<!\S)[^\W\d_]{2,}(?=[\s.,;:]|$)", _NOT_PROSE.sub(" ", label))
    # Chinese and Japanese put no spaces between words.
    count = len(words) + len(re.findall(r"[\u3040-\u9fff]", label)) // 2
    if count > _MOST_WORDS:
        return "a proof or a solution without a marked answer"
    is_sentence = label.rstrip().endswith((".", "!", "?", "\u3002")) and "$" not in label
    if is_sentence and count >= _FEWEST_WORDS_IN_PROSE:
        return "prose without a marked answer"
    if answer == "" or value(after_thinking(label)) == "":
        return "an empty answer"
    return f"a text longer than {MAX_CHARS:,} characters" if len(label) > MAX_CHARS else None


def _lists_answers(label: Any) -> bool:
    if not isinstance(label, dict) or not label:
        return False
    # The first is TriviaQA's form, and the second SQuAD's.
    is_published = {"aliases", "value"} <= label.keys() or {"text", "answer_start"} == label.keys()
    return is_published or all(key in _ANSWER_KEYS for key in label)


def _is_list_of_constraints(text: str) -> bool:
    entries = _literal(text) if re.match(r"""\s*\[\s*["']""", text) else None
    if not isinstance(entries, list):
        return False
    return any(isinstance(entry, str) and _CONSTRAINT.search(entry) for entry in entries)


def _literal(text: str) -> Any:
    """Read a text as JSON or as a Python literal. Return None if it is neither."""
    if len(text) > _MOST_LITERAL_CHARS:
        return None
    for read in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):  # of LaTeX's backslashes
                return read(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
