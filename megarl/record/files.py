"""Names the files of a run's record, and writes each of them whole or not at all.

docs/output.md describes the format. A change that older readers would misread raises FORMAT.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from megarl.utils.errors import UserError

FORMAT = 1
RECORD = "record"
EPISODES = f"{RECORD}/episodes"
UPDATES = f"{RECORD}/updates"
TOKENIZER = f"{RECORD}/tokenizer.json"
START = f"{RECORD}/start.json"
CRASH = f"{RECORD}/crash.json"
_STEP = re.compile(r"step_(\d+)")


def names_in(folder: Path) -> list[str]:
    """List a folder's entries without the drafts. One that does not exist has none."""
    names = os.listdir(folder) if folder.is_dir() else []
    return [name for name in names if not name.startswith(".")]


def numbered_steps(folder: Path) -> list[int]:
    """Return the numbers of the `step_N` entries of a folder, in rising order."""
    matches = map(_STEP.fullmatch, names_in(folder))
    return sorted(int(match[1]) for match in matches if match)


def size_of(folder: Path) -> int:
    """Return the bytes of a folder's files."""
    return sum((folder / name).stat().st_size for name in names_in(folder))


@contextmanager
def drafting(file: Path) -> Iterator[Path]:
    """This context manager yields a hidden file to write, which then takes the place of `file`.

    Readers of Parquet folders pass over names that begin with a dot, so a kill harms none of them.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{os.getpid()}.draft")
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def write_table(
    file: Path, table: pa.Table, row_group_size: int | None = None, **facts: Any
) -> None:
    """Write a Parquet file, with some facts about it as JSON in its metadata."""
    metadata = {"megarl": json.dumps({"format": FORMAT} | facts)}
    # Arrow gets open files, since it may take a path for a URI, and needs it to be UTF-8.
    with drafting(file) as draft, draft.open("wb") as stream:
        pq.write_table(
            table.replace_schema_metadata(metadata),
            stream,
            row_group_size=row_group_size,
            compression="zstd",
            use_dictionary=False,  # after zstd neither saves room, and both take time
            write_statistics=False,
            write_page_checksum=True,
        )


def read_table(
    file: Path, columns: list[str] | None = None, rows: Sequence[int] | None = None
) -> tuple[pa.Table, dict[str, Any]]:
    """Read a Parquet file of the record, and the facts that were written with it.

    Args:
        rows: the numbers of the only rows to return, in rising order. Only their row groups are
            read.

    Raises:
        FileNotFoundError: if there is none, as when a running job has just removed it.
    """
    try:
        with file.open("rb") as stream:
            parquet = pq.ParquetFile(stream, page_checksum_verification=True, pre_buffer=False)
            facts = _checked(file, json.loads(parquet.schema_arrow.metadata[b"megarl"]))
            if rows is None:
                table = parquet.read(columns, use_threads=False)
            else:
                table = _read_rows(parquet, columns, rows)
    except FileNotFoundError:
        raise
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error}") from None
    return table.replace_schema_metadata(), facts


def write_json(file: Path, content: dict[str, Any]) -> None:
    with drafting(file) as draft:
        draft.write_text(json.dumps({"format": FORMAT} | content))


def read_json(file: Path) -> dict[str, Any] | None:
    """Read a JSON file of the record, or return None if there is none."""
    try:
        return _checked(file, json.loads(file.read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error}") from None


def _read_rows(parquet: pq.ParquetFile, columns: list[str] | None, rows: Sequence[int]) -> pa.Table:
    tables = [parquet.read_row_groups([], columns)]
    start = 0
    for number in range(parquet.num_row_groups):
        end = start + parquet.metadata.row_group(number).num_rows
        own = [row - start for row in rows if start <= row < end]
        if own:
            tables.append(parquet.read_row_group(number, columns, use_threads=False).take(own))
        start = end
    return pa.concat_tables(tables)


def _checked(file: Path, content: dict[str, Any]) -> dict[str, Any]:
    if content["format"] > FORMAT:
        raise UserError(
            f"{file} has record format {content['format']}, and this megarl reads up to {FORMAT}. "
            "Upgrade megarl."
        )
    return content
