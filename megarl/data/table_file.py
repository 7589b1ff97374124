"""Streams the records of a CSV or TSV file. Cells stay text, so a label 007 is not 7.

The `csv` module parses the cells, and this module finds the header and the separator. `csv.Sniffer`
fails on a title above the header, and on a table with one column.
"""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from megarl.data import limits
from megarl.data.columns import Record, plain_name
from megarl.utils.errors import UserError
from megarl.utils.textfile import open_text

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines


def read_table(
    path: Path, prompt_keys: Sequence[str], encoding: str | None, needs_prompt: bool
) -> Iterator[Record]:
    """Yield a record for each row of a table. Empty rows and repeated headers are skipped."""
    csv.field_size_limit(limits.ROW_SIZE)
    with open_text(path, encoding, "data.encoding") as stream:
        lines = _lines(path, stream)
        top = list(itertools.islice(lines, _HEADER_WITHIN))
        header_line, header, dialect = _find_header(path, top, prompt_keys, needs_prompt)
        lines = itertools.chain(top[header_line:], lines)
        reader = csv.reader(lines, **dialect)
        names = [name.casefold() for name in header]
        folder = path.parent
        while True:
            where = f"{path}, line {header_line + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise limits.too_large(where) from None
                raise UserError(
                    f"{where}: a quote is not closed, or text follows it ({error}). "
                    'Put the whole cell in quotes, and write a quote inside it as "".'
                ) from None
            if cells is None:
                return
            is_header_again = [cell.strip().casefold() for cell in cells] == names
            if "".join(cells).replace("\x1a", "").strip() and not is_header_again:
                named = _named_cells(header, cells, where)
                yield Record(named, where, folder, header=header, separator=dialect["delimiter"])


def _lines(path: Path, stream: TextIO) -> Iterator[str]:
    """Yield a stream's lines, and refuse one over the size limit before all of it is read."""
    for number, line in enumerate(iter(lambda: stream.readline(limits.ROW_SIZE + 1), ""), 1):
        if len(line) > limits.ROW_SIZE:
            raise limits.too_large(f"{path}, line {number}")
        yield line.removeprefix("\ufeff")  # the byte order mark of an appended file


def _find_header(
    path: Path, lines: list[str], prompt_keys: Sequence[str], needs_prompt: bool
) -> tuple[int, list[str], dict[str, Any]]:
    """Find the header, which is the first line that names the prompt's column.

    Where rows need no prompt and no line names one, it is the first line.
    Returns its line number, its column names, and the options for `csv.reader`.
    """
    wanted = {plain_name(name) for key in prompt_keys for name in (key, key.partition(".")[0])}
    separators = "\t" + _SEPARATORS if ".tsv" in path.name.lower() else _SEPARATORS
    first = next(filter(None, map(str.strip, lines)), "")
    headers = []
    for number, line in enumerate(lines, 1):
        splits = {
            s: next(csv.reader([line], delimiter=s, skipinitialspace=True)) for s in separators
        }
        fitting = [s for s in splits if wanted & set(map(plain_name, splits[s]))]
        separator = max(fitting or splits, key=lambda s: len(splits[s]))
        is_spaced = f"{separator} " in line
        dialect = {"delimiter": separator, "skipinitialspace": is_spaced, "strict": True}
        header = (number, [cell.strip() for cell in splits[separator]], dialect)
        if fitting:
            return header
        if any(header[1]):
            headers.append(header)
    if headers and not needs_prompt:
        return headers[0]
    if not first:
        raise UserError(f"there are no rows in {path}")
    raise UserError(
        f"{path}: no header with a column {' or '.join(prompt_keys)} in the first "
        f"{_HEADER_WITHIN} lines. The file starts with {first!r:.100}. "
        "Add a header, or set data.prompt_key or data.prompt_template."
    )


def _named_cells(header: list[str], cells: list[str], where: str) -> dict[str, Any]:
    """Pair cells with column names. Empty cells and unnamed columns are left out."""
    named = max(i for i, name in enumerate(header, 1) if name)
    if any(cell.strip() for cell in cells[named:]):
        raise UserError(
            f"{where}: {len(cells)} cells under a header of {named} names. "
            "Put a cell that holds the separator in quotes."
        )
    record: dict[str, Any] = {}
    for name, cell in zip(header, cells, strict=False):
        if name and cell.strip() and record.setdefault(name, cell) != cell:
            raise UserError(f"{where}: two columns are named {name}, and differ. Rename one.")
    return record
