"""The built-in reward: 1 if the response's final answer equals the label, else 0."""

import re
from fractions import Fraction
from typing import Any

_MAX_ANSWER_CHARS = 1000
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A minus between two terms, as in 10-4, is no sign.
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?:{_DIGITS})(?:/\d+)?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_BOX = re.compile(r"\\(?:boxed|fbox)\s?\{")
_STATED = re.compile(r"(?:final answer(?: is)?|the answer is|answer:)[:\s]*", re.IGNORECASE)
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mbox)\{([^{}]*)\}")
_DECORATION = re.compile(r"\\left|\\right|\\[,;! ()\[\]]|\\?[$%]|\^\{?\\circ\}?|\*\*|\s")


def compute_score(
    data_source: Any = None,
    solution_str: str = "",
    ground_truth: Any = None,
    extra_info: Any = None,
) -> float:
    """Takes the last boxed answer, else the last `####`, else the final answer or number."""
    labels = ground_truth if isinstance(ground_truth, list | tuple) else [ground_truth]
    return float(any(_matches(solution_str, str(label)) for label in labels if label is not None))


def _matches(response: str, label: str) -> bool:
    marked_label = _marked(label)
    expected = _value(label if marked_label is None else marked_label)
    if expected == "":
        return False
    answer = _marked(response)
    if answer is None and (stated := list(_STATED.finditer(response))):
        answer = response[stated[-1].end() :].partition("\n")[0]
        if _value(answer) != expected and not _NUMBER.search(answer):
            answer = None  # as in "the answer is below"
    if answer is None:
        numbers = _NUMBER.findall(_plain(response))
        return _value(response) == expected or (bool(numbers) and _value(numbers[-1]) == expected)
    return _value(answer) == expected or _number_in(answer) == expected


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
    return rest.strip().partition("\n")[0] if mark else None


def _plain(text: str) -> str:
    text = _TEXT.sub(r" \1", text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-"))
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
    """The number in "x = 5" or "18 dollars. Next", but none in "2\\pi", "2^3" or "3 or 4"."""
    sentence = re.split(r"[.!]\s", _plain(answer[:_MAX_ANSWER_CHARS]))[0].rpartition("=")[2]
    numbers = _NUMBER.findall(sentence)
    is_formula = re.search(r"\\[a-z]|[\^+]|\d[a-z]\b", _DECORATION.sub(" ", sentence))
    return _value(numbers[0]) if len(numbers) == 1 and not is_formula else None
