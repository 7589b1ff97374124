"""Holds rows in a nameless temporary file, so that a rank's memory has only their offsets."""

import os
import pickle
import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megarl.data import limits
from megarl.utils.errors import UserError


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # 0-based, over all files, counting rows that are later dropped
    messages: list[dict[str, Any]]
    ground_truth: Any
    data_source: str
    extra_info: Any
    where: str  # its file and line

    def reward_arguments(self, response: str, turns: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "data_source": self.data_source,
            "solution_str": response,
            "ground_truth": self.ground_truth,
            "extra_info": self.extra_info,
            "messages": [*self.messages, *turns],
        }


class Rows:
    """A list of rows that only grows, kept in a temporary file so that it costs no memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._ends = array("q", [0])

    def append(self, row: Row) -> None:
        fields = (row.messages, row.ground_truth, row.data_source, row.extra_info, row.where)
        if len(data := pickle.dumps(fields)) > limits.ROW_SIZE:
            raise limits.too_large(row.where)
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise UserError(
                f"cannot keep the rows in {tempfile.gettempdir()}: {error}. Set TMPDIR."
            ) from None
        self._ends.append(self._file.tell())

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> Row:
        start, end = self._ends[number], self._ends[number + 1]
        return Row(number, *pickle.loads(os.pread(self._file.fileno(), end - start, start)))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))
