"""An answer is compared with a label here: numbers by their value, and formulas by Math-Verify."""

import re
from fractions import Fraction

from megarl.tasks.math import algebra
from megarl.tasks.math.text import (
    MAX_CHARS,
    bare,
    choice,
    is_spelt_alike,
    listed,
    value,
    without_e_notation,
)
from megarl.tasks.math.words import is_denied, split_unit, without_statement, words_in

_LETTER = re.compile(r"[A-J]|\([A-J]\)")
_EQUALS = re.compile(r"(?<![<>!])(?<!\\not)=")
_NEAR = Fraction(1, 10**5)  # numbers that lie further apart are no roundings of each other


def is_same(answer: str, label: str) -> bool:
    """Tell whether the whole of an answer, apart from a unit, equals the label."""
    answer = bare(answer)
    label = bare(label)
    expected = value(label)
    if isinstance(expected, str) and _LETTER.fullmatch(expected):
        return choice(answer) == expected.strip("()")
    if value(answer) == expected:
        return True
    if max(len(answer), len(label)) > MAX_CHARS:
        return False
    offered = _different(listed(answer))
    wanted = _different(listed(label))
    if len(offered) > 1 and len(wanted) > 1:  # several roots, in any order
        return _is_same_formula(", ".join(offered), ", ".join(wanted))
    if len(offered) > 1 and isinstance(expected, Fraction):
        return False  # a hedge, as in "8 or 9"
    if len(offered) == 1 and len(listed(answer)) > 1:
        answer = offered[0]
    return _is_same_quantity(answer, label)


def _different(parts: list[str]) -> list[str]:
    """Keep one of the parts that have the same value, as "4" and "x = 4.0" have."""
    return list({value(_EQUALS.split(part)[-1]): part for part in parts}.values())


def _is_same_quantity(answer: str, label: str) -> bool:
    """Compare two values, of which either may have a unit. Two units must be the same."""
    if words_in(label) and is_spelt_alike(answer, label):
        return True
    label, label_units = split_unit(label, takes_letters=True)
    answer = bare(without_statement(answer))
    answer, answer_units = split_unit(answer, takes_letters=bool(label_units))
    if label_units and answer_units and label_units != answer_units:
        return False
    answer = bare(answer)
    label = bare(label)
    expected = value(label)
    if isinstance(expected, Fraction) and not is_denied(answer):
        answer = _EQUALS.split(answer)[-1]  # of "x = 5" or "3 + 4 = 7"
    found = value(answer)
    if found == expected:
        return True
    if isinstance(expected, Fraction) and "%" not in answer + label:
        # Most answers are plain numbers or no numbers at all, which need no algebra.
        if isinstance(found, Fraction) and abs(found - expected) > _NEAR:
            return False
        if not re.search(r"[\d\\]", answer):
            return False
    return found != "" and _is_same_formula(answer, label)


def _is_same_formula(answer: str, label: str) -> bool:
    if words_in(answer) != words_in(label) or is_denied(answer) != is_denied(label):
        return False
    return algebra.are_equal(without_e_notation(answer), without_e_notation(label))
