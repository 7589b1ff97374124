"""Compares a math answer with a label: numbers by their value, and formulas by Math-Verify."""

import re
from fractions import Fraction

from megarl.tasks.math import algebra
from megarl.tasks.math.text import (
    MAX_CHARS,
    bare,
    choice,
    is_spelt_alike,
    listed,
    plain,
    split_choice,
    value,
    without_e_notation,
)
from megarl.tasks.math.units import are_compatible, split_unit
from megarl.tasks.math.words import is_denied, without_statement, words_in

_LETTER = re.compile(r"[A-J]|\([A-J]\)")
_EQUALS = re.compile(r"(?<![<>!])(?<!\\not)=")
_FOR_ALL = re.compile(
    r"[, ]*(?:\\q?quad *)?(?:(?:\\text\{ *)?for (?:all|every|any)\b|\\forall\b).*"
)
_ARITHMETIC = re.compile(r"(?:[-+*/^!(){}.\s]|\d|\\(?:frac|sqrt|times|cdot|div|left|right|pi)\b)+")
_IN_BASE = re.compile(r"\w+_\{?(\d+)\}?")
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
    label_letter, label = split_choice(label)
    if label_letter and choice(answer) and not split_choice(answer)[0]:
        return choice(answer) == label_letter
    letter, answer = split_choice(answer)
    if letter and label_letter and letter != label_letter:
        return False
    if "=" in answer and not _FOR_ALL.search(label):
        answer = _FOR_ALL.sub("", answer)
    expected = value(label)
    offered = _different(listed(answer))
    wanted = _different(listed(label))
    if len(offered) > 1 and len(wanted) > 1:  # several roots, in any order
        return _is_same_formula(", ".join(offered), ", ".join(wanted))
    if len(offered) > 1 and isinstance(expected, Fraction):
        return False  # a hedge, as in "8 or 9"
    if len(offered) == 1 and len(listed(answer)) > 1:
        answer = offered[0]
    return _is_same_quantity(answer, label)


def is_false_equation(answer: str) -> bool:
    """Tell whether an answer equates numbers that differ, as "6 = 5" does. It may round them."""
    sides = [_without_money_marks(side) for side in _EQUALS.split(answer[:MAX_CHARS])]
    *earlier, last = sides
    if not _ARITHMETIC.fullmatch(last):
        return False
    decimals = len(last.partition(".")[2])
    result = value(last)
    for side in filter(_ARITHMETIC.fullmatch, earlier):
        number = value(side)
        if isinstance(number, Fraction) and isinstance(result, Fraction):
            rounding = 0 if "/" in last else Fraction(1, 2 * 10**decimals)
            if abs(number - result) > rounding:
                return True
        elif not decimals and not algebra.are_equal(side, last):
            return True
    return False


def _without_money_marks(side: str) -> str:
    text = re.sub(r"\\?\$|(?<=\d)(?:,|\{,\})(?=\d{3}(?!\d))", "", side).strip(" .")
    return plain(text) if isinstance(value(text), Fraction) else text.replace("dfrac", "frac")


def _different(parts: list[str]) -> list[str]:
    """Deduplicate the parts of a math answer by value, so that "4" and "x = 4.0" count once."""
    return list({value(_EQUALS.split(part)[-1]): part for part in parts}.values())


def _is_same_quantity(answer: str, label: str) -> bool:
    """Compare two values, of which either may have a unit. Two units must be the same."""
    if words_in(label) and is_spelt_alike(answer, label):
        return True
    label, label_units = split_unit(label, takes_letters=True, takes_any_noun=False)
    answer = bare(without_statement(answer))
    is_worded = bool(words_in(label))  # then the answer's words are compared, and not dropped
    answer, answer_units = split_unit(answer, bool(label_units), takes_any_noun=not is_worded)
    if not are_compatible(label_units, answer_units):
        return False
    answer = bare(answer)
    label = bare(label)
    expected = value(label)
    is_affirmed = not is_denied(re.sub(r"(?<=\w)\([^()]*\)", "", answer))  # P(no heads) is a name
    is_single = isinstance(expected, Fraction) or len(listed(answer)) == 1
    if is_affirmed and is_single and "=" not in label:
        answer = _EQUALS.split(answer)[-1]  # of "x = 5" or "3 + 4 = 7"
    found = value(answer)
    if found == expected:
        return True
    bases = [_IN_BASE.fullmatch(str(side)) for side in (found, expected)]
    if len({base[1] for base in bases if base}) > 1:  # Math-Verify ignores a number's base
        return False
    if isinstance(expected, Fraction) and "%" not in answer + label:
        # Most answers are plain numbers or no numbers at all, which need no algebra.
        if isinstance(found, Fraction) and abs(found - expected) > _NEAR:
            return False
        is_list = isinstance(found, str) and re.fullmatch(r"\d+(,\d+)+", found)
        if is_list or not re.search(r"[\d\\]", answer):
            return False
    return found != "" and _is_same_formula(answer, label)


def _is_same_formula(answer: str, label: str) -> bool:
    if words_in(answer) != words_in(label) or is_denied(answer) != is_denied(label):
        return False
    return algebra.are_equal(without_e_notation(answer), without_e_notation(label))
