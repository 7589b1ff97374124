"""Finds the final answer in a response, or in a label that is a worked solution."""

import re
from collections.abc import Iterator

from megarl.tasks.math.text import FORMULA, MAX_CHARS, NUMBER, choice, plain, value

_MAX_PROSE_CHARS, _MAX_SIDE_BY_SIDE = 20_000, 16
_BOX = re.compile(r"\\(?:boxed|fbox)\s?\{")
_HEADING = re.compile(r"[ *]*(?:Step\b|\d+\. |[^\W\d_]{2})[^\n]*\n\s*\S")  # Markdown's, after ####
_STATED = re.compile(r"(?:final answer(?: is)?|the answer is|answer:)[:*\s]*", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<!\b[A-J])[.!]\s+(?![Oo]r\b)")
# What may stand between values that are offered together. Any other word makes the later one count.
_MARKS = r"(?:[\s$*,;&/]|\\[()\[\] ,;\\]|\\q?quad|\\text\{|\}|\b[A-Za-z](?:_\{?\d\}?)? ?=)*"
_GAP = re.compile(rf"{_MARKS}(?:(?:\.\s+)?(or|and)(?: else| maybe| perhaps)?\b{_MARKS})?", re.I)


def after_thinking(response: str) -> str:
    """Only what follows </think> counts, and thinking that was cut off gives no answer."""
    rest = response.rpartition("</think>")[2]
    return "" if "<think>" in rest else rest


def marked(text: str) -> str | None:
    """The content of the last box or <answer> tag, else the line after the last `####`.

    Boxes side by side are one answer. An unclosed mark is empty.
    """
    _, tag, rest = text.rpartition("<answer>")
    inside, closed, after = rest.partition("</answer>")
    if tag and not _BOX.search(after):
        if not closed:
            return _boxed(inside) or ""
        return inside.strip() if (box := _boxed(inside)) is None else box
    if (box := _boxed(text)) is not None:
        return box
    _, mark, rest = text.rpartition("####")
    return rest.strip().partition("\n")[0] if mark and not _HEADING.match(rest) else None


def _boxed(text: str) -> str | None:
    contents: list[str] = []
    later = len(text)
    for box in list(_BOX.finditer(text))[: -_MAX_SIDE_BY_SIDE - 1 : -1]:
        end = _closing_brace(text, box.end())
        if contents and not (end and _gap(text[end + 1 : later]) and end < later):
            break
        contents.append(text[box.end() : end] if end else "")
        later = box.start()
    if not contents or not contents[0].strip():
        return "" if contents else None
    return ", ".join({value(content): content for content in contents[::-1] if content}.values())


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for position, character in enumerate(text[start : start + MAX_CHARS], start):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return position
    return None


def _gap(text: str) -> re.Match[str] | None:
    return _GAP.fullmatch(text) if len(text) < 40 else None


def in_prose(response: str, label: str) -> str:
    """A stated answer, else the last formula or number, with any that are offered beside it."""
    if stated := list(_STATED.finditer(response)):
        line = response[stated[-1].end() :].partition("\n")[0].rstrip("! ")[:_MAX_PROSE_CHARS]
        if formula := FORMULA.match(line):
            return _side_by_side(line, list(_items(line, wants_words=True))) or formula[0]
        if value(line) == value(label) or choice(line):
            return line
        if NUMBER.search(line):  # not "the answer is below"
            return _SENTENCE_END.split(line)[0]
    tail = response[-_MAX_PROSE_CHARS:]
    items = list(_items(tail, wants_words=isinstance(value(label), str)))
    if not items:
        return ""
    if together := _side_by_side(tail, items, from_end=True):
        return together
    is_formula = items[-1].re is FORMULA
    return items[-1][0] if is_formula else [*NUMBER.finditer(plain(tail))][-1][0]


def _items(text: str, wants_words: bool) -> Iterator[re.Match[str]]:
    """The formulas, and the numbers outside them. The x of "for all $x$" is rarely an answer."""
    start = 0
    for formula in FORMULA.finditer(text):
        yield from NUMBER.finditer(text, start, formula.start())
        if wants_words or NUMBER.search(formula[0]):
            yield formula
        start = formula.end()
    yield from NUMBER.finditer(text, start)


def _side_by_side(text: str, items: list[re.Match[str]], from_end: bool = False) -> str | None:
    """The run of values at one end of `items`, if it offers alternatives."""
    items = (items[::-1] if from_end else items)[:_MAX_SIDE_BY_SIDE]
    run, has_word = items[:1], False
    for item in items[1:]:
        between = (
            text[item.end() : run[-1].start()] if from_end else text[run[-1].end() : item.start()]
        )
        if not (gap := _gap(between)) or re.search(r"[\n*/]|^$", between):
            break
        run.append(item)
        has_word |= bool(gap[1])
    # A lone comma may only end a clause, as in "after day 3, 15 remain".
    return ", ".join(item[0] for item in run) if has_word or len(run) > 2 else None
