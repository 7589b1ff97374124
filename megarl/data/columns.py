"""Looks up a column's value in a data record, however the column's name is spelled.

A record is what a file or a script holds for one row, before it is turned into messages.
"""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megarl.renderers.messages import without_nulls
from megarl.utils.errors import UserError

_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


@dataclass
class Record:
    """A record holds the cells of one row, and remembers which of its columns have been read.

    Attributes:
        cells: the values by column. A table's empty cells are absent.
        where: the file and line, for messages.
        folder: the folder from which relative paths of images count.
        is_columnar: it comes from parquet or a `datasets.Dataset`, where a null at any depth only
            fills up the schema.
        header: all column names of the CSV or TSV file that holds it.
        separator: the character between that file's cells.
    """

    cells: dict[str, Any]
    where: str
    folder: Path = Path()
    is_columnar: bool = False
    header: Sequence[str] = ()
    separator: str = ""
    read_columns: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if not isinstance(self.cells, dict):
            found = f"{self.cells!r:.60}"
            raise UserError(f"{self.where}: expected an object with a prompt, not {found}")

    def peek(self, key: str) -> Any:
        """Return a column's value in a data record, or None, without marking the column as used.

        Names match in any case and with spaces for underscores. Dots reach into nested objects.
        """
        return _lookup(self.cells, key, self.where)[1]

    def first_key(self, keys: Sequence[str]) -> str | None:
        """Return the first of several column names under which the record has a value."""
        return next((key for key in keys if self.peek(key) is not None), None)

    def get(self, *keys: str) -> Any:
        """Return the value of the first column in `keys` that a row has, and mark it as used."""
        for key in keys:
            column, value = _lookup(self.cells, key, self.where)
            if column is not None and value is not None:
                self.read_columns.add(column)
                return value
        return None

    def get_clean(self, *keys: str) -> Any:
        """Return a column's value without the null fields that Parquet adds to fill its schema."""
        value = self.get(*keys)
        return without_nulls(value) if self.is_columnar else value

    def has_column(self, key: str) -> bool:
        """Return whether a column exists in this record, even if its cell is empty."""
        cells = dict.fromkeys(self.header) | self.cells
        return _lookup(cells, key, self.where)[0] is not None

    def missing(self, keys: Sequence[str], setting: str) -> UserError:
        """Make the error for a data row that lacks a required column, naming the key to set."""
        columns = ", ".join(map(str, self.cells))
        return UserError(
            f"{self.where}: no value under {' or '.join(keys)}. The row has: {columns:.300}. "
            f"Fix the row, or set {setting}."
        )


@functools.lru_cache(maxsize=4096)
def plain_name(name: Any) -> str:
    """Return a column's name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip("\ufeff").casefold())


@functools.lru_cache(maxsize=4096)  # a file's rows mostly have the same columns
def _spellings(columns: tuple[Any, ...], name: str) -> list[str]:
    if name in columns:
        return [name]
    return [column for column in columns if plain_name(column) == plain_name(name)]


def _lookup(cells: Any, key: str, where: str) -> tuple[str | None, Any]:
    """Resolve a dotted column name in a record, and return its top-level column and its value."""
    if not isinstance(cells, dict):
        return None, None
    columns = _spellings(tuple(cells), key)
    if len(columns) > 1:
        raise UserError(f"{where}: {' and '.join(columns)} could both be {key}. Rename one.")
    if columns:
        value = cells[columns[0]]
        is_nan = isinstance(value, float) and value != value  # how pandas writes an empty cell
        return columns[0], None if is_nan else value
    if "." not in key:
        return None, None
    outer_key, _, inner_key = key.partition(".")
    column, outer = _lookup(cells, outer_key, where)
    inner_column, value = _lookup(structured(outer), inner_key, where)
    if inner_column is None and outer is not None:
        return None, None
    return column, value


def _as_pandas_writes(cell: str) -> Any:
    return ast.literal_eval(cell.replace("}\n {", "}, {"))  # NumPy puts no commas in an array


def structured(cell: Any) -> Any:
    """Parse a text that holds an object or a list of objects, as JSON or as pandas writes it.

    Any other value is returned as it is.
    """
    if not isinstance(cell, str) or not re.match(r"\s*(\[\s*)?\{", cell):
        return cell
    for parse in (json.loads, _as_pandas_writes):
        with contextlib.suppress(*_PARSE_ERRORS):
            value = parse(cell)
            if isinstance(value, dict | list):
                return value
    return cell


def as_list(cell: Any) -> Any:
    """Parse a text that holds a list, in JSON or Python's spelling. Other values stay as is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith("["):
        return cell
    with contextlib.suppress(*_PARSE_ERRORS):
        return json.loads(cell)
    with contextlib.suppress(*_PARSE_ERRORS):
        value = ast.literal_eval(cell.strip())
        if repr(value) == cell.strip():  # Python would read NumPy's ['a' 'b'] as ['ab']
            return value
    return cell


def is_blank(value: Any) -> bool:
    """Return whether a cell holds nothing: null, NaN, whitespace, or an empty list or object."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, dict):
        return all(item is None for item in value.values())
    if isinstance(value, list | tuple):
        return not value
    return value is None or (isinstance(value, float) and value != value)
