"""Expands `data.train_files` and `data.val_files` into files, and streams each one."""

import glob
import gzip
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megarl.data import arithmetic, hub
from megarl.data.columns import Record
from megarl.data.json_file import read_json
from megarl.data.table_file import read_table
from megarl.images import is_picture
from megarl.utils.errors import UserError
from megarl.utils.user_code import GIVEN_OBJECT

BUILTIN = {
    "builtin:arithmetic-train": arithmetic.training_rows,
    "builtin:arithmetic-val": arithmetic.validation_rows,
}
_ENDINGS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_BATCH_BYTES = 2**23


class DataFile(NamedTuple):
    """Describes a data file to read, and the default `data_source` of its rows."""

    path: str
    default_source: str


def _unzipped(file: str) -> Path:
    return Path(file[:-3] if file.lower().endswith(".gz") else file)


def _ending(file: str) -> str:
    return _unzipped(file).suffix.lower()


def _is_on_hub(pattern: str) -> bool:
    return _ending(pattern) not in _ENDINGS and hub.is_name(pattern)


def find_sources(key: str, patterns: Sequence[str]) -> list[str]:
    """Expand globs and check that the files exist. Names of data sets pass through unfetched.

    Args:
        key: the config key that holds `patterns`, for messages.
    """
    sources = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        if pattern in BUILTIN or _is_on_hub(pattern):
            sources.append(pattern)
            continue
        if path.is_dir():
            raise UserError(f"{key}: {pattern} is a folder. Name files, as in {path}/*.parquet")
        matches = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))
        if not matches:
            raise UserError(f"{key}: there is no file {pattern}")
        for match in matches:
            if _ending(match) not in _ENDINGS:
                raise UserError(
                    f"{key}: cannot read {match}. Use {', '.join(_ENDINGS)} files, zipped or not."
                )
        sources += matches
    return sources


def find_files(key: str, patterns: Sequence[str]) -> list[list[DataFile]]:
    """Return the files of each entry in a list of patterns. Data sets on the Hub are downloaded."""
    if GIVEN_OBJECT in patterns:
        raise UserError(f"{key} was an argument of megarl.train. Pass it again, or set the key.")
    entries = [find_sources(key, [pattern]) for pattern in patterns]
    names = _distinct_names([source for entry in entries for source in entry])
    found = []
    for entry in entries:
        files = []
        for source in entry:
            paths = hub.download(key, source) if _is_on_hub(source) else [source]
            files += [DataFile(path, names[source]) for path in paths]
        found.append(files)
    return found


def _distinct_names(sources: Sequence[str]) -> dict[str, str]:
    """Give each data file the shortest `data_source` name that tells it from the other files."""
    names = {source: _possible_names(source) for source in sources}
    while True:
        sharers = defaultdict(list)
        for possible in names.values():
            sharers[possible[0]].append(possible)
        clashes = [group for group in sharers.values() if len({p[-1] for p in group}) > 1]
        too_short = [possible for group in clashes for possible in group if len(possible) > 1]
        if not too_short:
            return {source: possible[0] for source, possible in names.items()}
        for possible in too_short:
            del possible[0]


def _possible_names(source: str) -> list[str]:
    """List a data file's possible names, shortest first: "test", "aime/test", "data/aime/test"."""
    if source in BUILTIN:
        return ["arithmetic"]
    if _is_on_hub(source):
        return [source.partition(":")[0], source]
    path = _unzipped(os.path.abspath(source))
    parts = [*path.parent.parts[1:], path.stem]
    # Files that differ only in their ending, such as a.csv and a.jsonl, stay one source.
    return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def read_records(
    file: str, prompt_keys: Sequence[str], encoding: str | None, needs_prompt: bool
) -> Iterator[Record]:
    """Stream the records of one file.

    Args:
        prompt_keys: the column names that identify a table's header.
        encoding: the value of `data.encoding`.
        needs_prompt: a table whose header has none of `prompt_keys` is refused.
    """
    if encoding is not None:
        _check_encoding(encoding)
    if file in BUILTIN:
        numbered = enumerate(BUILTIN[file](), 1)
        return (Record(cells, f"{file}, row {number}") for number, cells in numbered)
    if _ending(file) == ".parquet":
        return _read_parquet(Path(file))
    if _ending(file) in (".csv", ".tsv"):
        return read_table(Path(file), prompt_keys, encoding, needs_prompt)
    return read_json(Path(file), encoding)


def script_records(argument: str, given: Iterable[Any]) -> Iterator[Record]:
    """Stream the data records that a script has passed in memory, in place of a file."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise UserError(
            f"{argument} must be a list of dicts or one split of a datasets.Dataset, "
            f"not a {type(given).__name__}. Files go in the config."
        )
    is_columnar = not isinstance(given, list)
    for index, cells in enumerate(given):
        yield Record(plain_value(cells), f"{argument}[{index}]", is_columnar=is_columnar)


def plain_value(value: Any) -> Any:
    """Replace the arrays and scalars of NumPy and pandas by the lists and numbers of a file."""
    if hasattr(value, "tolist") and not is_picture(value):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_value(item) for item in value]
    return value


def _check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise UserError(
            f"data.encoding: {encoding!r} is not a text encoding. Use Python's name for it, such "
            "as shift_jis, gbk or cp1251."
        ) from None


def _read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        is_zipped = path.suffix.lower() == ".gz"
        source = io.BytesIO(gzip.decompress(path.read_bytes())) if is_zipped else path
        # Without a buffer size a whole row group is read, which with images is gigabytes.
        file = ParquetFile(source, buffer_size=2**20, pre_buffer=False)
        stored = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        count = _BATCH_BYTES * file.metadata.num_rows // max(stored, 1)
        batches = file.iter_batches(batch_size=min(max(count, 1), 256), use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, cells in enumerate(rows, 1):
            yield Record(cells, f"{path}, row {number}", path.parent, is_columnar=True)
        del file, batches
        pyarrow.default_memory_pool().release_unused()  # or its largest pages stay for the run
    except (OSError, EOFError, pyarrow.ArrowException) as error:
        raise UserError(f"cannot read {path} as parquet: {error}") from None
