"""The built-in reward: 1 if the response's final answer equals the label, else 0."""

import re
from fractions import Fraction
from typing import Any

from megarl.rewards import algebra

_MAX_ANSWER_CHARS, _MAX_PROSE_CHARS, _MAX_RESPONSE_CHARS = 1000, 20_000, 1_000_000
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus between two terms, as in 10-4, is no sign.
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?:{_DIGITS})(?:/\d+)?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_MIXED = re.compile(
    r"(?<![\d.,^_/])(\d{1,9})(?: ?\\[dt]?frac\{(\d{1,9})\}\{| (\d{1,9})/)(\d{1,9})\}?"
)
_WORD = re.compile(r"(?!thousand|[mb]illion|squared|cubed)\(?[A-Za-z][A-Za-z'/-]*[).,;:]*|[.,]")
_HEADING = re.compile(r"[ *]*(?:Step\b|\d+\. |[^\W\d_]{2})[^\n]*\n\s*\S")  # Markdown's, after ####
_BOX = re.compile(r"\\(?:boxed|fbox)\s?\{")
_STATED = re.compile(r"(?:final answer(?: is)?|the answer is|answer:)[:*\s]*", re.IGNORECASE)
# Unlike two prices, a formula has no space inside its dollars, and no digit after them.
_FORMULA = re.compile(
    r"\$\$([^$]{1,500})\$\$|\$(?!\s)([^$\n]{1,500})(?<![\s\\])\$(?![\d<])"
    r"|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]",
    re.DOTALL,
)
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mbox)\{([^{}]*)\}")
_DECORATION = re.compile(r"\\left|\\right|\\[,;! ()\[\]]|\\?[$%]|\^\{?\\circ\}?|\*\*|\s")


def compute_score(
    data_source: Any = None,
    solution_str: str = "",
    ground_truth: Any = None,
    extra_info: Any = None,
    strict: bool = False,
) -> float:
    """Takes the last boxed answer, else the last `####`, else the final answer or number.

    With `strict`, only the first two count.
    """
    labels = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    response = solution_str[-_MAX_RESPONSE_CHARS:]
    return float(any(_matches(response, str(x), strict) for x in labels if x is not None))


def as_answer(label: Any) -> str:
    """A response that gives this label."""
    text = str(label[0] if isinstance(label, list | tuple) and label else label)
    return text if _marked(text) is not None else f"\\boxed{{{text}}}\n#### {text}"


def _matches(response: str, label: str, strict: bool) -> bool:
    label = label if (marked_label := _marked(label)) is None else marked_label
    answer = _marked(response)
    if _value(label) == "" or (strict and answer is None):
        return False
    if answer is not None:
        return _is_same(answer, label)
    return _value(response) == _value(label) or _is_same(_in_prose(response, label), label)


def _in_prose(response: str, label: str) -> str:
    """A stated answer, else the last formula or number, whichever comes later."""
    if stated := list(_STATED.finditer(response)):
        line = response[stated[-1].end() :].partition("\n")[0].rstrip("! ")
        if formula := _FORMULA.match(line):
            return formula[0]
        if _value(line) == _value(label) or _NUMBER.search(line):  # not "the answer is below"
            return line
    response = response[-_MAX_PROSE_CHARS:]
    if formulas := list(_FORMULA.finditer(response)):
        last = formulas[-1]
        is_value = _NUMBER.search(last[0]) or isinstance(_value(label), str)  # not "for all $x$"
        if is_value and not _NUMBER.search(response, last.end()):
            return last[0]
    return str((_NUMBER.findall(_plain(response)) or [""])[-1])


def _is_same(answer: str, label: str) -> bool:
    """Most answers are plain numbers, which need no algebra."""
    answer, label = _bare(answer), _bare(label)
    expected, value, number = _value(label), _value(answer), _number_in(answer)
    if expected in (value, number):
        return True
    if value == "" or max(len(answer), len(label)) > _MAX_ANSWER_CHARS:
        return False
    if isinstance(expected, Fraction):
        if isinstance(number, Fraction):
            if abs(number - expected) * 10**5 > 1 and "%" not in answer + label:
                return False
        elif not re.search(r"[\d\\]", answer):
            return False
    return algebra.are_equal(answer, label)


def _bare(text: str) -> str:
    """One line of LaTeX, without the marks around it."""
    text = " ".join(text.split()).rstrip(".")
    formula = _FORMULA.fullmatch(text)
    return str(formula[formula.lastindex or 0]) if formula else text


def _marked(text: str) -> str | None:
    """The last box's content, else the line after the last `####`. An unclosed box is empty."""
    if boxes := list(_BOX.finditer(text)):
        start, depth = boxes[-1].end(), 1
        for end, character in enumerate(text[start : start + _MAX_ANSWER_CHARS], start):
            depth += (character == "{") - (character == "}")
            if depth == 0:
                return text[start:end]
        return ""
    _, mark, rest = text.rpartition("####")
    return rest.strip().partition("\n")[0] if mark and not _HEADING.match(rest) else None


def _plain(text: str) -> str:
    text = _TEXT.sub(r" \1", text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-"))
    text = _MIXED.sub(lambda m: f"{int(m[1]) * int(m[4]) + int(m[2] or m[3])}/{m[4]}", text)
    text = _LATEX_FRACTION.sub(lambda m: f"{m[1] or m[2]}/{m[3] or m[4]}", text)
    return text.replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")


def _value(answer: str) -> Fraction | str:
    """An exact number where the answer is one, else its text without decoration."""
    text = _DECORATION.sub("", _plain(answer)).rstrip(".")
    if len(text) <= _MAX_ANSWER_CHARS and _NUMBER.fullmatch(text):
        numerator, _, denominator = text.replace(",", "").partition("/")
        if int(denominator or 1):
            return Fraction(numerator) / int(denominator or 1)
    return text


def _number_in(answer: str) -> Fraction | str | None:
    """The number in "x = 5" or "18 dollars. Next", but none in "2\\pi", "x > 5" or "3 or 4"."""
    sentence = re.split(r"[.!]\s", _plain(answer[:_MAX_ANSWER_CHARS]))[0]
    words = _DECORATION.sub(" ", re.split(r"(?<![<>!])=", sentence)[-1]).split()
    others = [word.strip(".,;:\"'*€£¥") for word in words if not _WORD.fullmatch(word)]
    return _value(others[0]) if len(others) == 1 and _NUMBER.fullmatch(others[0]) else None
