"""Reads data files into plain records."""

import glob
import io
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from megarl.data import arithmetic
from megarl.errors import UserError

Records = Iterator[tuple[str, Any]]  # where in the file, and what stands there
BUILTIN = {
    "builtin:arithmetic-train": arithmetic.training_rows,
    "builtin:arithmetic-val": arithmetic.validation_rows,
}


def find_files(key: str, patterns: Sequence[str]) -> list[str]:
    files = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        if pattern in BUILTIN:
            files.append(pattern)
            continue
        if path.is_dir():
            raise UserError(f"{key}: {pattern} is a folder. Name files, as in {path}/*.parquet")
        matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))
        if not matches:
            raise UserError(f"{key}: there is no file {pattern}")
        for match in matches:
            if Path(match).suffix.lower() not in _READERS:
                raise UserError(f"{key}: cannot read {match}. Use {' or '.join(_READERS)} files.")
        files += matches
    return files


def default_source(file: str) -> str:
    return "arithmetic" if file in BUILTIN else Path(file).stem


def read_records(file: str) -> Records:
    if file in BUILTIN:
        yield from ((f"row {number}", row) for number, row in enumerate(BUILTIN[file](), 1))
        return
    try:
        yield from _READERS[Path(file).suffix.lower()](Path(file))
    except OSError as error:
        raise UserError(f"cannot read {file}: {error}") from None


def _read_jsonl(path: Path) -> Records:
    with path.open("rb") as stream:
        encoding = json.detect_encoding(stream.peek(4)[:4])
        try:
            for number, line in enumerate(io.TextIOWrapper(stream, encoding), 1):
                if line.strip():
                    yield f"line {number}", json.loads(line)
        except UnicodeError:
            raise UserError(f"{path} is not {encoding.upper()} text. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(
                f"{path}, line {number}: not valid JSON ({reason}). Write one object on each line."
            ) from None


def _read_parquet(path: Path) -> Records:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        rows = (row for batch in ParquetFile(path).iter_batches() for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"cannot read {path} as parquet: {error}") from None


_READERS: dict[str, Callable[[Path], Records]] = {".parquet": _read_parquet, ".jsonl": _read_jsonl}
