"""The built-in reward: 1 if the response's final answer equals the label, else 0."""

import re
from fractions import Fraction
from typing import Any

from megarl.tasks.math import algebra
from megarl.tasks.math.final_answer import after_thinking, in_prose, marked
from megarl.tasks.math.text import (
    MAX_CHARS,
    alternatives,
    bare,
    choice,
    number_in,
    value,
    without_e_notation,
)

_MAX_RESPONSE_CHARS = 1_000_000
_LETTER = re.compile(r"[A-J]|\([A-J]\)")


def compute_score(
    data_source: Any = None,
    solution_str: str = "",
    ground_truth: Any = None,
    extra_info: Any = None,
    strict: bool = False,
) -> float:
    """Takes the last box or <answer> tag, else the last `####`, else the final answer or number.

    With `strict`, only marked answers count.
    """
    labels = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    response = after_thinking(solution_str)[-_MAX_RESPONSE_CHARS:]
    return float(any(_matches(response, str(x), strict) for x in labels if x is not None))


def as_answer(label: Any) -> str:
    """A response that gives this label."""
    text = str(label[0] if isinstance(label, list | tuple) and label else label)
    return text if marked(text) is not None else f"\\boxed{{{text}}}\n#### {text}"


def _matches(response: str, label: str, strict: bool) -> bool:
    label = after_thinking(label)
    label = label if (marked_label := marked(label)) is None else marked_label
    answer = marked(response)
    if value(label) == "" or (strict and answer is None):
        return False
    if answer is not None:
        return _is_same(answer, label)
    if len(response) <= MAX_CHARS and (value(response) == value(label) or choice(response)):
        return _is_same(response, label) or _is_same(in_prose(response, label), label)
    return _is_same(in_prose(response, label), label)


def _is_same(answer: str, label: str) -> bool:
    """Most answers are plain numbers, which need no algebra."""
    answer, label = bare(answer), bare(label)
    expected, found, number = value(label), value(answer), number_in(answer)
    if isinstance(expected, str) and _LETTER.fullmatch(expected):
        return choice(answer) == expected.strip("()")
    offered, wanted = alternatives(answer), alternatives(label)
    is_too_long = max(len(answer), len(label)) > MAX_CHARS
    if len(wanted) > 1 and len(offered) > 1 and not is_too_long:  # several roots, in any order
        return expected == found or algebra.are_equal(", ".join(offered), ", ".join(wanted))
    if isinstance(expected, Fraction) and max(len(offered), len(wanted)) > 1:
        return False  # a hedge
    if expected in (found, number):
        return True
    if found == "" or is_too_long:
        return False
    if isinstance(expected, Fraction):
        if isinstance(number, Fraction):
            if abs(number - expected) * 10**5 > 1 and "%" not in answer + label:
                return False
        elif not re.search(r"[\d\\]", answer):
            return False
    return algebra.are_equal(without_e_notation(answer), without_e_notation(label))
