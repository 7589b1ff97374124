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
    """This class reads the numeric labels of a table whose cells are separated by semicolons.

    Spreadsheets save such tables where the decimal mark is a comma, and the math reward would
    take that comma for a thousands separator.

    Attributes:
        doubt: a message about the first label that could be either of two numbers, or None.
    """

    def __init__(self) -> None:
        self.doubt: str | None = None
        self._has_commas = False
        self._doubt_about_point: str | None = None

    def with_point(self, label: Any, record: Record) -> Any:
        """Return a label such as "0,125" as "0.125", and any other label as it is."""
        if record.separator != ";" or not isinstance(label, str):
            return label
        text = label.strip()
        if _ONE_GROUP.fullmatch(text):
            doubt = (
                f"{record.where}: in a file with semicolons, the label {text} could be "
                f"{text.replace(',', '.')}0 or {re.sub('[.,]', '', text)}. Write it as one of "
                "these."
            )
            if "," in text:
                self.doubt = self.doubt or doubt
            else:
                self._doubt_about_point = self._doubt_about_point or doubt
        elif _COMMA_NUMBER.fullmatch(text):
            self._has_commas = True
            label = text.replace(".", "").replace(",", ".")
        if self._has_commas:  # then a point separates thousands, or the file mixes both marks
            self.doubt = self.doubt or self._doubt_about_point
        return label
