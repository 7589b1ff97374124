"""Streams the records of a JSON file, which stand one after the other or in an array.

The standard library parses each record, and this module only finds where the next one starts.
`json.load` would hold the whole file in memory. ijson streams, but gives no line numbers, and
rejects NaN (as Python writes it) and integers beyond 64 bits (which occur as labels). pyarrow and
`datasets` give each column one type, so a label would not reach the reward as it was written.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from megarl.data import limits
from megarl.data.columns import Record
from megarl.utils.errors import UserError
from megarl.utils.textfile import open_text

_BLOCK = 2**18
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # joined files have byte order marks and Ctrl-Z inside


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse a repeated key, of which `json` would keep the last value."""
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} stands twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


class _Scanner:
    """A scanner walks through a text stream: `text[position]` is next, and lies on line `line`."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self.path = path
        self.stream = stream
        self.text = ""
        self.position = 0
        self.line = 1

    def _read_more(self) -> bool:
        """Drop the JSON text parsed so far and read more. Return False if the file has ended."""
        rest = self.text[self.position :]
        self.text = rest + self.stream.read(max(_BLOCK, len(rest)))
        self.position = 0
        return len(self.text) > len(rest)

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """Skip whitespace and return the next character, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self.text, self.position)
            self._move_to(space.end() if space else self.position)
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        """Step over `character` if it comes next, and say whether it did."""
        if self.peek() != character:
            return False
        self.position += 1
        return True

    def invalid(self, reason: object, lines_further: int = 0) -> UserError:
        line = self.line + lines_further
        return UserError(f"{self.path}, line {line}: not valid JSON ({reason})")

    def value(self) -> Any:
        """Parse the next JSON value, reading on until the buffer holds all of it."""
        self.peek()
        where = f"{self.path}, line {self.line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                stop = min(error.pos, len(self.text.rstrip()))
                further = self.text.count("\n", self.position, stop)
                # An error near the end, or an open string, may only mean that the row goes on.
                is_cut = error.pos > len(self.text) - 10 or error.msg.startswith("Unterminated")
                if is_cut and len(self.text) - self.position > limits.ROW_SIZE:
                    raise limits.too_large(where) from None
                if not (is_cut and self._read_more()):
                    raise self.invalid(error.msg, further) from None
            except RecursionError:
                raise limits.too_deep(where) from None
            except ValueError as error:
                raise self.invalid(error) from None
            else:
                self._move_to(end)
                return value


def read_json(path: Path, encoding: str | None) -> Iterator[Record]:
    """Yield each record of a JSON file with its location, such as "line 3" or "row 2 at line 7"."""
    folder = path.parent
    with open_text(path, encoding, "data.encoding") as stream:
        scanner = _Scanner(path, stream)
        number = 0
        while scanner.peek():
            if not scanner.take("["):
                where = f"{path}, line {scanner.line}"
                yield Record(scanner.value(), where, folder)
                continue
            while not scanner.take("]"):
                number += 1
                where = f"{path}, row {number} at line {scanner.line}"
                yield Record(scanner.value(), where, folder)
                if not scanner.take(",") and scanner.peek() != "]":
                    raise scanner.invalid("a row of the array is followed by neither , nor ]")
