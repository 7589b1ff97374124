"""Extracts the final answer from a math response, or from a label that is a worked solution."""

import re
from collections.abc import Iterator

from megarl.tasks.math.text import (
    FORMULA,
    MAX_CHARS,
    NUMBER,
    choice,
    is_spelt_alike,
    plain,
    value,
)
from megarl.tasks.math.words import is_denied, stands_alone, without_statement

_MAX_PROSE_CHARS = 20_000
_MAX_SIDE_BY_SIDE = 16
_MAX_GAP_CHARS = 40
_BOX = re.compile(r"\\(?:boxed|fbox)\s?\{")
_HEADING = re.compile(r"[ *]*(?:Step\b|\d+\. |[^\W\d_]{2})[^\n]*\n\s*\S")  # Markdown's, after ####
_STATED = re.compile(
    r"(?:final answer(?: is(?!n))?|the (?:correct )?answer is(?!n)|answer:"
    r"|the correct (?:option|choice) is(?!n))[:*\s]*",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<!\b[A-J])[.!]\s+(?![Oo]r\b)")
_SENTENCE_START = re.compile(
    r"\s*(?:[A-Z][a-z'\u2019]*|s?he|they|it|we|there),? [a-z][\w'\u2019]*,? "
)
_UNIT_EXPONENT = re.compile(r"(?<=\d )(cm|mm|km|m|ft|in)\^[23]\b")
_CALCULATION = re.compile(r"<<[^<>\n]{1,200}>>")  # GSM8K's notes for a calculator
# What may stand between values that are offered together. Any other word makes the later one count.
_MARKS = r"(?:[\s$*,;&/]|\\[()\[\] ,;\\]|\\q?quad|\\text\{|\}|\b[A-Za-z](?:_\{?\d\}?)? ?=)*"
_GAP = re.compile(rf"{_MARKS}(?:(?:\.\s+)?(or|and)(?: else| maybe| perhaps)?\b{_MARKS})?", re.I)


def after_thinking(response: str) -> str:
    """Return what follows </think>. Thinking that was cut off leaves nothing."""
    rest = response.rpartition("</think>")[2]
    return "" if "<think>" in rest else rest


def marked(text: str) -> str | None:
    """Return the content of the last box or <answer> tag, else the line after the last `####`.

    Boxes side by side are one answer, and an unclosed mark is empty. None means there is no mark.
    """
    _, tag, rest = text.rpartition("<answer>")
    inside, closed, after = rest.partition("</answer>")
    if tag and not _BOX.search(after):
        box = _boxed(inside)
        if box is not None:
            return box
        return inside.strip() if closed else ""
    box = _boxed(text)
    if box is not None:
        return box
    _, mark, rest = text.rpartition("####")
    return rest.strip().partition("\n")[0] if mark and not _HEADING.match(rest) else None


def in_prose(response: str, label: str) -> str:
    """Return the answer stated in a response with no box or tag, else its last formula or number.

    Values that are offered beside it are returned with it. The result is empty where the words
    around it deny or change it.
    """
    stated = _stated(response, label)
    if stated is not None:
        return stated
    tail = _CALCULATION.sub("", response[-_MAX_PROSE_CHARS:])
    tail = _UNIT_EXPONENT.sub(r"\1", tail)
    items = list(_items(tail, wants_words=isinstance(value(label), str)))
    if not items:
        return ""
    together = _side_by_side(tail, items, from_end=True)
    if together:
        return together
    if items[-1].re is FORMULA:
        return _if_alone(items[-1])
    return _if_alone(list(NUMBER.finditer(plain(tail)))[-1])


def number_in_sentence(answer: str, label: str) -> str:
    """Return the number of an answer such as "She sells 18 eggs", where the label is a number.

    Any other answer is returned as it is, also a sentence with several numbers or a denial.
    """
    text = " ".join(plain(answer[:MAX_CHARS]).split())
    if isinstance(value(label), str) or len(answer) > MAX_CHARS or not _SENTENCE_START.match(text):
        return answer
    items = list(_items(text, wants_words=False))
    if len(items) != 1 or is_denied(text):
        return answer
    return _if_alone(items[0]) or answer


def _stated(response: str, label: str) -> str | None:
    """Return what follows the last "the answer is", or None if no value follows it."""
    statements = list(_STATED.finditer(response))
    if not statements:
        return None
    start = statements[-1].end()
    line = response[start : start + _MAX_PROSE_CHARS].partition("\n")[0].rstrip("! ")
    formula = FORMULA.match(line)
    is_whole = is_spelt_alike(line, label) or choice(line)
    if not (formula or is_whole or NUMBER.search(line)):  # as in "the answer is below"
        return None
    lead = response[: statements[-1].start()].rstrip("*") + " "
    if re.search(r"[a-z] +$", lead) and not stands_alone(lead, len(lead), len(lead)):
        return ""  # as in "I do not think the answer is 5"
    if formula:
        return _side_by_side(line, list(_items(line, wants_words=True))) or _if_alone(formula)
    if is_whole:
        return line
    sentence = _SENTENCE_END.split(_CALCULATION.sub("", line))[0]
    numbers = list(NUMBER.finditer(plain(sentence)))
    if len(numbers) == 1 and not isinstance(value(label), str):
        number = numbers[0]
        # Other words may follow a stated number, as in "18 eggs a day", but not lead up to it.
        if without_statement(number.string[: number.end()]).lstrip("\\ ") == number[0]:
            return _if_alone(number) or sentence
    return number_in_sentence(sentence, label)


def _if_alone(item: re.Match[str]) -> str:
    """Return a matched number or formula, or "" if the words around it negate or modify it."""
    if not stands_alone(item.string, item.start(), item.end()):
        return ""
    is_percentage = item.string.startswith(("%", "\\%"), item.end())
    return f"{item[0]}\\%" if is_percentage else item[0]


def _boxed(text: str) -> str | None:
    """Return the content of a response's last LaTeX box, joined with any boxes right before it."""
    contents: list[str] = []
    later_start = len(text)
    for box in reversed(list(_BOX.finditer(text))[-_MAX_SIDE_BY_SIDE:]):
        end = _closing_brace(text, box.end())
        is_beside = end is not None and end < later_start and _gap(text[end + 1 : later_start])
        if contents and not is_beside:
            break
        contents.append(text[box.end() : end] if end else "")
        later_start = box.start()
    if not contents:
        return None
    if not contents[0].strip():
        return ""
    by_value = {value(content): content for content in reversed(contents) if content}
    return ", ".join(by_value.values())


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for position, character in enumerate(text[start : start + MAX_CHARS], start):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth == 0:
            return position
    return None


def _gap(text: str) -> re.Match[str] | None:
    return _GAP.fullmatch(text) if len(text) < _MAX_GAP_CHARS else None


def _items(text: str, wants_words: bool) -> Iterator[re.Match[str]]:
    """Yield a text's formulas, and the numbers outside them.

    A formula without a number, as in "for all $x$", is rarely an answer, and needs `wants_words`.
    """
    start = 0
    for formula in FORMULA.finditer(text):
        yield from NUMBER.finditer(text, start, formula.start())
        if wants_words or NUMBER.search(formula[0]):
            yield formula
        start = formula.end()
    yield from NUMBER.finditer(text, start)


def _side_by_side(text: str, items: list[re.Match[str]], from_end: bool = False) -> str | None:
    """Return the values at one end of `items` that a response offers as alternatives: "4 or 5"."""
    items = (items[::-1] if from_end else items)[:_MAX_SIDE_BY_SIDE]
    run = items[:1]
    has_conjunction = False
    for item in items[1:]:
        left, right = (item, run[-1]) if from_end else (run[-1], item)
        between = text[left.end() : right.start()]
        gap = _gap(between)
        if not gap or re.search(r"[\n*/]|^$", between):
            break
        run.append(item)
        has_conjunction |= bool(gap[1])
    # A lone comma may only end a clause, as in "after day 3, 15 remain".
    return ", ".join(item[0] for item in run) if has_conjunction or len(run) > 2 else None
