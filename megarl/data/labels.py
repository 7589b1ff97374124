"""This module finds a record's label, and the rows that are no example at all."""

import re
from typing import Any

from megarl.data.columns import Record, is_blank

ANSWER_KEYS = ("reward_model.ground_truth", "answer", "ground_truth", "solution")
_VERDICT_KEYS = ("label", "kto_tag", "correct", "is_correct")

_TOTAL = re.compile(
    r"(grand |sub-?)?totals?|sum|average|mean|summe|gesamt|totale|totaal|итого|合计|总计|合計",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[\d\s.,'%$€£+-]+")
_COMMA_NUMBER = re.compile(r"[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+")
_SURELY_DECIMAL = re.compile(r"[+-]?(0,\d\d+|\d+(\.\d{3})+,\d+)")
_ONE_GROUP = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # thousands, or three decimals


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


def is_marked_wrong(record: Record, answer_key: str | None) -> bool:
    """Return whether a demonstration is marked as a bad example, like KTO's with `label: false`."""
    for key in _VERDICT_KEYS:
        verdict = str(record.peek(key)).strip().casefold()
        if key != answer_key and verdict in ("true", "false"):
            record.get(key)
            return verdict == "false"
    return False


def is_total(record: Record, needs_figure: bool) -> bool:
    """Return whether a record holds only a word such as "Total" and figures.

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
    """This class reads the numeric labels of one table, whose decimal mark may be a comma.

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
