"""Finds the SFT demonstrations that a file marks as bad examples, as KTO's data does.

The same columns also hold the class in a classification set, whose rows must all be trained. Only
the whole file tells which is meant.
"""

import re
from array import array
from dataclasses import dataclass, field

from megarl.data.columns import Record, plain_name

_KEYS = ("label", "kto_tag", "correct", "is_correct", "desirable", "is_desirable")
_MAY_HOLD_CLASS = ("label", "correct")
_BAD_WORDS = ("false", "bad", "incorrect", "wrong", "undesirable", "rejected")
_GOOD_WORDS = ("true", "good", "correct", "right", "desirable", "chosen", "accepted")
_NUMBER = re.compile(r"(-?\d+)(?:\.0)?")
_NEGATIVE_CLASSES = ("0", "no", "false", "negative", "neg")


@dataclass
class _Marked:
    """Holds the SFT rows of a file that one column, such as `label`, marks as negative."""

    first: str  # where the first stands, with its column and value
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    answers_name_class: bool = True


class Verdicts:
    """Collects the good or bad marks that one data file gives its SFT demonstrations.

    Args:
        answer_key: `data.answer_key`. A column that is the answer itself is no verdict.
    """

    def __init__(self, answer_key: str | None) -> None:
        self._keys = [key for key in _KEYS if key != plain_name(answer_key)]
        self._by_word: _Marked | None = None
        self._by_number: _Marked | None = None  # in a column that may also hold a class
        self._has_more_classes = False

    def add(self, number: int, record: Record, answer: str) -> None:
        """Record whether an SFT row is marked as bad. `answer` is its last trained text."""
        for key in self._keys:
            value = str(record.peek(key)).strip().casefold()
            integer = _NUMBER.fullmatch(value)
            if integer:
                value = integer[1]
            elif value not in (*_BAD_WORDS, *_GOOD_WORDS):
                continue
            is_open = bool(integer) and key in _MAY_HOLD_CLASS
            if is_open:
                self._has_more_classes |= value not in ("-1", "0", "1")
            else:
                record.get(key)
            if value not in ("-1", "0", *_BAD_WORDS):
                continue
            first = f"{record.where}: {key} is {value}"
            if is_open:
                marked = self._by_number = self._by_number or _Marked(first)
            else:
                marked = self._by_word = self._by_word or _Marked(first)
            marked.numbers.append(number)
            said = answer.strip(" .\n").casefold()
            names_class = said in _NEGATIVE_CLASSES or (is_open and said == value)
            marked.answers_name_class &= names_class and key in _MAY_HOLD_CLASS
            return

    def bad_rows(self) -> "array[int]":
        """After the file's last row, return the numbers of the rows that must not be trained."""
        if self._by_word is None or self._by_word.answers_name_class:
            return array("q")
        return self._by_word.numbers

    def doubt(self) -> str | None:
        """After the file's last row, describe a 0 that may mark a bad example or name a class."""
        marked = self._by_number
        if marked is None or marked.answers_name_class or self._has_more_classes:
            return None
        return (
            f"{marked.first}, which may mark a bad example or name a class. To leave such rows "
            "out, write true and false in that column, or name it is_correct. To train on them "
            "all, give it another name, such as class."
        )
