"""Fills `data.prompt_template` with a row's columns."""

import json
import re
import string
from collections.abc import Mapping
from typing import Any

from megarl.utils.errors import UserError

_SYNTAX = re.compile(r"(\{\{|\}\}|\{[^\W\d][\w .-]*\})")
# A shell passes \n on as two characters. LaTeX's commands that begin with n stay what they are.
_NEWLINE = re.compile(r"\\n(?!(?:e|eq|eg|u|i|ot|otin|abla|mid|leq|geq|ewline)\b)")


class PromptTemplate:
    """A prompt template is a text in which `{name}` stands for the value of a column.

    Doubled braces stand for single ones, as in `str.format`. Braces around anything but a name are
    text, so `\\boxed{}` and examples in JSON need no escapes.

    Attributes:
        columns: the names in braces, in their order.
    """

    def __init__(self, source: str) -> None:
        self.columns: list[str] = []
        self._texts = [""]  # before, between and after the columns
        open_escapes = 0
        for index, piece in enumerate(_SYNTAX.split(_NEWLINE.sub("\n", source))):
            if piece == "{{":
                open_escapes += 1
                self._texts[-1] += "{"
            elif piece == "}}" and open_escapes:
                open_escapes -= 1
                self._texts[-1] += "}"
            elif index % 2 and piece != "}}":
                self.columns.append(piece[1:-1])
                self._texts.append("")
            else:
                self._texts[-1] += piece
        if not self.columns:
            raise UserError(
                f"data.prompt_template={source!r:.100} names no column, so all prompts would be "
                "the same. Put a column's name in braces, as in {question}."
            )

    def lettered_columns(self) -> list[str]:
        """Return the columns that the template itself lists as choices: "A. {x}", "B. {y}"."""
        lettered: list[str] = []
        for column, before in zip(self.columns, self._texts, strict=False):
            letter = string.ascii_uppercase[len(lettered) : len(lettered) + 1]
            if letter and re.search(rf"\b{letter}[.:)] *$", before):
                lettered.append(column)
        return lettered if len(lettered) > 1 else []

    def fill(self, values: Mapping[str, Any]) -> str:
        """Return the prompt template's text with each `{column}` replaced by the row's value."""
        pieces = [self._texts[0]]
        for column, following in zip(self.columns, self._texts[1:], strict=True):
            pieces += [as_text(values[column]), following]
        return "".join(pieces).strip("\n")  # an empty column leaves no blank lines at the ends


def as_text(value: Any) -> str:
    """Write a column's value for a prompt. A list becomes lettered lines: "A. ...", "B. ..."."""
    if not isinstance(value, list | tuple | dict):
        return _item_text(value)
    lines = []
    for label, text in labelled_items(value):
        has_label = re.match(rf"\(?{re.escape(label)}\)|{re.escape(label)}[.:] ", text)
        lines.append(text if has_label else f"{label}. {text}")
    return "\n".join(lines)


def labelled_items(value: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> list[tuple[str, str]]:
    """Return the label and the text of each item in a list or an object, such as answer choices."""
    if not isinstance(value, dict):
        if all(isinstance(item, dict) and item.keys() == {"label", "text"} for item in value):
            return [(str(item["label"]), _item_text(item["text"])) for item in value]
        letters = string.ascii_uppercase
        labels = letters if len(value) <= len(letters) else range(1, len(value) + 1)
        pairs = list(zip(labels, value, strict=False))
    elif value.keys() == {"choices", "labels"}:  # TruthfulQA's, whose labels say which is right
        return labelled_items(list(value["choices"]))
    elif _has_parallel_lists(value):
        pairs = list(zip(value["label"], value["text"], strict=True))
    else:
        pairs = [(label, item) for label, item in value.items() if item is not None]
    return [(str(label), _item_text(item)) for label, item in pairs]


def _has_parallel_lists(value: dict[Any, Any]) -> bool:
    """Return whether choices have the form of ARC's: {"label": [...], "text": [...]}."""
    if value.keys() != {"label", "text"} or not all(isinstance(v, list) for v in value.values()):
        return False
    return len(value["label"]) == len(value["text"])


def _item_text(item: Any) -> str:
    if item is None:
        return ""
    if isinstance(item, list | tuple | dict):
        return json.dumps(item, ensure_ascii=False, default=str)
    return str(item)
