"""Finds a record's label, and detects rows that are not examples, such as a table's totals."""

import re
import string
from typing import Any

from megarl.data.columns import Record, as_list, is_blank, plain_name
from megarl.data.template import PromptTemplate

ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")

_TOTAL = re.compile(
    r"(grand |sub-?)?totals?|sum|average|mean|summe|gesamt|totale|totaal|итого|合计|总计|合計",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[\d\s.,'%$€£+-]+")
_COMMA_NUMBER = re.compile(r"[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+")
_SURELY_DECIMAL = re.compile(r"[+-]?(0,\d\d+|\d+(\.\d{3})+,\d+)")
_ONE_GROUP = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # thousands, or three decimals
_CHOICES = re.compile(r"(answer_|multiple_)?(choices|options)|candidates|endings")


def read_label(record: Record, answer_key: str | None, is_needed: bool) -> Any:
    """Return the value that a reward compares answers with, or None if the record has none."""
    keys: tuple[str, ...] = ANSWER_KEYS
    if answer_key:
        keys = (answer_key,)
    elif record.has_column("instruction"):
        keys = (*ANSWER_KEYS, "output")
    label = record.get(*keys)
    if (is_needed and label in (None, "", [])) or (label is None and answer_key):
        raise record.missing(keys, "data.answer_key")
    return label


def is_total(record: Record, needs_figure: bool) -> bool:
    """Return whether a row is a spreadsheet's totals line: a word such as "Total", and numbers.

    Args:
        needs_figure: the word alone does not count, since it could be a row of a word list.
    """
    cells = [cell for cell in record.cells.values() if not is_blank(cell)]
    words = []
    for cell in cells:
        if not isinstance(cell, str | int | float):
            return False
        if isinstance(cell, str) and not _FIGURE.fullmatch(cell):
            words.append(cell.strip(" :*"))
    if len(words) != 1 or (needs_figure and len(cells) == 1):
        return False
    return bool(_TOTAL.fullmatch(words[0]))


class DecimalCommas:
    """Reads the numeric labels of one table, whose decimal mark may be a comma.

    The math reward would take that comma for a thousands separator or a list. Spreadsheets put
    semicolons between cells where commas are decimal marks. In other tables, a label such as 0,125
    shows it.

    Attributes:
        doubt: a message about the first label that could be either of two values, or None.
    """

    def __init__(self) -> None:
        self.doubt: str | None = None
        self._has_decimal_commas = False
        self._first_unclear: str | None = None  # is a doubt only if the table has decimal commas

    def with_point(self, label: Any, record: Record) -> Any:
        """Return a label such as "0,125" as "0.125", and any other label as it is."""
        if not record.separator or not isinstance(label, str):
            return label
        text = label.strip()
        has_semicolons = record.separator == ";"
        if _ONE_GROUP.fullmatch(text):
            decimal = text.replace(",", ".")
            self._note_unclear(record, text, f"{decimal}0", decimal.replace(".", ""))
            self._has_decimal_commas |= has_semicolons and "," in text
        elif _COMMA_NUMBER.fullmatch(text):
            self._has_decimal_commas |= has_semicolons or bool(_SURELY_DECIMAL.fullmatch(text))
            decimal = text.replace(".", "").replace(",", ".")
            if self._has_decimal_commas:
                label = decimal
            else:
                self._note_unclear(record, text, decimal, text.replace(",", ", "))
        if self._has_decimal_commas:
            self.doubt = self._first_unclear
        return label

    def _note_unclear(self, record: Record, text: str, decimal: str, other: str) -> None:
        self._first_unclear = self._first_unclear or (
            f"{record.where}: the label {text} is ambiguous in a table that may have decimal "
            f"commas. Write it as {decimal} or as {other}, whichever is meant."
        )


class ChoiceIndices:
    """Reads one file's labels where they may be indices into answer choices, as MMLU's are.

    A prompt template shows such a list as lettered lines, so the model answers with a letter.
    """

    def __init__(self, template: PromptTemplate | None) -> None:
        shown = template.columns if template else []
        self._list = next((name for name in shown if _CHOICES.fullmatch(plain_name(name))), None)
        self._lettered = template.lettered_columns() if template else []
        self._first_index: str | None = None
        self._has_zero = False
        self._has_other_numbers = False

    def as_letter(self, label: Any, record: Record) -> Any:
        """Convert a multiple-choice label from an index to a letter. Other labels stay."""
        choices = [record.peek(column) for column in self._lettered]
        if self._list:
            choices = as_list(record.peek(self._list))
        if not isinstance(choices, list) or not 0 < len(choices) <= len(string.ascii_uppercase):
            return label
        if not re.fullmatch(r"[0-9]{1,9}", str(label)):
            return label
        # WinoGrande's label 2 means its column option2.
        numbers = [re.sub(r"\D", "", column) for column in self._lettered]
        if str(label) in numbers and label not in choices:
            return string.ascii_uppercase[numbers.index(str(label))]
        if int(label) >= len(choices):
            self._has_other_numbers = True
            return label
        if label in choices and not self._first_index:  # so far the labels are the choices' values
            self._has_other_numbers = True
            return label
        self._first_index = self._first_index or f"{record.where}: the label {label}"
        self._has_zero |= int(label) == 0
        return string.ascii_uppercase[int(label)]

    def doubt(self) -> str | None:
        """After a file's last row, say why its labels may not be 0-based indices of choices."""
        if not self._first_index or (self._has_zero and not self._has_other_numbers):
            return None
        return (
            f"{self._first_index} may be a position among the choices, but the file's labels "
            "do not all count from 0. Write them as the letters that the model sees (A, B, ...), "
            "or name a column of letters in data.answer_key."
        )
