"""Computes the checksums by which a resume tells whether the data has changed.

Stored checkpoints hold these checksums, so the formulas must not change.
"""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from megarl.data.columns import Record
from megarl.data.store import Row, Rows
from megarl.images import digest_of, naming_the_place
from megarl.renderers.pictures import sources_in

_ZEROS = memoryview(bytes(2**20))


@dataclass
class Checksum:
    """Holds the CRC-32 of a text whose consecutive parts different ranks may have read."""

    value: int = 0
    size: int = 0

    def add(self, text: str) -> None:
        data = text.encode()
        self.value = zlib.crc32(data, self.value)
        self.size += len(data)

    def extend(self, later: "Checksum") -> None:
        """Extend this CRC-32 by that of the following text, as if both were hashed in one go."""
        # CRC-32 is affine: crc(a + b) = crc(a + zeros) ^ crc(zeros) ^ crc(b), for len(b) zeros.
        shifted = self.value
        of_zeros = 0
        for start in range(0, later.size if self.size else 0, len(_ZEROS)):
            zeros = _ZEROS[: later.size - start]
            shifted = zlib.crc32(zeros, shifted)
            of_zeros = zlib.crc32(zeros, of_zeros)
        self.value = shifted ^ of_zeros ^ later.value
        self.size += later.size


@dataclass
class Fingerprints:
    """Holds checksums of consecutive data rows: one of prompts and labels, and one per column."""

    count: int = 0
    main: Checksum = field(default_factory=Checksum)
    columns: dict[str, Checksum] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return f"{self.count} rows, checksum {self.main.value:08x}"

    @property
    def by_column(self) -> dict[str, int]:
        return {name: checksum.value for name, checksum in self.columns.items()}

    def extend(self, later: "Fingerprints") -> None:
        """Extend the data checksums by those of the rows that come next."""
        self.count += later.count
        self.main.extend(later.main)
        for name, checksum in later.columns.items():
            self.columns.setdefault(name, Checksum()).extend(checksum)


def fingerprint_rows(rows: Rows, numbers: Iterable[int], first_index: int = 0) -> Fingerprints:
    """Compute the checksums of the given data rows, by which a resume detects changed data.

    Args:
        first_index: how many of the rows in use come before the first of these.
    """
    has_own_code = rows.reading.passes_columns or bool(rows.reading.named_columns)
    result = Fingerprints()
    for index, number in enumerate(numbers, first_index):
        row = rows[int(number)]
        result.count += 1
        result.main.add(ascii((row.written, row.ground_truth)))
        if row.template_kwargs or row.token_ids:
            result.main.add(_canonical([row.template_kwargs, row.token_ids]))
        for name, value in _further_columns(row, has_own_code).items():
            if value is not None and not (isinstance(value, dict) and not value):
                checksum = result.columns.setdefault(str(name), Checksum())
                checksum.add(f"{index} {_canonical(value)}")
    return result


def _further_columns(row: Row, has_own_code: bool) -> dict[str, Any]:
    """Return what the model or the user's code may read of a row beside its prompt and label."""
    record = Record(row.record, row.where)
    system = record.get("system", "system_prompt")
    columns = {
        "system": system if isinstance(system, str) and system.strip() else None,
        "data_source": record.get("data_source"),
        "extra_info": row.extra_info,
        "tools": row.tools,
    }
    if has_own_code:
        columns |= row.record
    sources = sources_in(row.messages)
    if sources:
        with naming_the_place(row.where):
            columns["images"] = [digest_of(source) for source in sources]
    return columns


def _canonical(value: Any) -> str:
    """Write a value as the same text in every process, without its nulls or the order of keys."""
    if isinstance(value, dict):
        items = (f"{key!a}: {_canonical(item)}" for key, item in value.items() if item is not None)
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(_canonical, value))) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_canonical, value)) + "]"
    if isinstance(value, str):
        return ascii(value)
    return re.sub(" at 0x[0-9a-f]+", "", ascii(value))
