"""Keeps rows in a nameless temporary file, which the ranks of a node share."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from megarl.data import limits
from megarl.data.reading import Reading
from megarl.renderers.messages import Messages
from megarl.utils.errors import UserError


@dataclass(slots=True)
class Row:
    """A row is one example of a data set, with its messages in the form that templates read.

    Attributes:
        number: its index over all files of its key, counting the rows that are left out.
        messages: the prompt. For SFT and DPO they include the answer, or the chosen one.
        ground_truth: the label, with the type that the file gives it.
        where: its file and line, for messages.
        tools: the schemas that it shows the model.
        record: all of its columns, as the file or the script has them.
        written: the messages as the file has them, before a system prompt is added. Fingerprints
            go by these, and so does the `prompts` argument of a reward in TRL's form.
        is_text: the prompt is plain text, which TRL calls the standard format.
        template_kwargs: its own variables for the chat template.
        rejected: for DPO, the prompt with the rejected answer.
        token_ids: the prompt's tokens, if a script has given those in place of messages.
        is_columnar: the nulls inside `record` only fill up a schema, as they do in parquet.
    """

    number: int
    messages: Messages
    ground_truth: Any
    data_source: str
    extra_info: Any
    where: str
    tools: list[dict[str, Any]] | None = None
    record: dict[str, Any] = field(default_factory=dict)
    written: Messages = field(default_factory=list)
    is_text: bool = False
    template_kwargs: dict[str, Any] | None = None
    rejected: Messages | None = None
    token_ids: list[int] | None = None
    is_columnar: bool = False

    @property
    def prompt_hash(self) -> int:
        """Hash a row's prompt, to find duplicates. The hash is valid only within one process."""
        asked = list(self.messages)
        while asked and asked[-1]["role"] == "assistant":
            asked.pop()
        return hash(repr(asked or self.record))


class Address(NamedTuple):
    """Tells another process on the same node how to open the temporary file of data rows."""

    path: str
    index_start: int  # the byte after the last row


class Rows:
    """Holds a list of data rows in a file on disk. Memory holds only each row's offset.

    Attributes:
        reading: how the rows were read.
        starts: the number of the first row of each entry in the list of files.
        columns: the names of the columns that any row has, as the keys of a dict.
        unread: those of them that neither the model nor the user's code gets.
        sources: the values of `data_source`.
        left_out: the numbers of the rows that are not to be used, by the reason.
        skipped: the numbers in `data.skip_rows`. Those rows keep their places in the run's order.
        notes: remarks for the user, the first of each kind.
        doubts: the first refusal of each kind that `Reading.keeps_doubtful` has held back.
        checksum: a checksum of the prompts, by which nodes compare what they have read.
    """

    def __init__(self, reading: Reading, file: IO[bytes] | None = None) -> None:
        self.reading = reading
        self._file = file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        self.starts: list[int] = []
        self.columns: dict[str, None] = {}
        self.unread: dict[str, None] = {}
        self.sources: set[str] = set()
        self.has_images = False
        self.left_out: dict[str, array[int]] = {}
        self.skipped: frozenset[int] = frozenset()
        self.notes: dict[str, str] = {}
        self.doubts: dict[str, str] = {}
        self.checksum = 0

    def append(self, row: Row, why_left_out: str | None = None) -> None:
        """Append a data row. A skipped row is stored too, so that later rows keep their indices."""
        self.columns |= dict.fromkeys(row.record)
        self.sources.add(row.data_source)
        if why_left_out:
            self.leave_out([len(self)], why_left_out)
        try:
            data = pickle.dumps([getattr(row, name) for name in Row.__slots__])
        except Exception as error:  # a script's rows may hold any object
            raise UserError(f"{row.where}: the row cannot be stored: {error}") from None
        has_images = any("images" in message for message in row.messages)
        self.has_images |= has_images
        if len(data) > (limits.IMAGE_ROW_SIZE if has_images else limits.STORED_ROW_SIZE):
            raise limits.too_large(row.where)
        self._write(data)
        self._ends.append(self._ends[-1] + len(data))

    def leave_out(self, numbers: Sequence[int], reason: str) -> None:
        """Mark data rows as skipped, so that the run does not use them."""
        if numbers:
            self.left_out.setdefault(reason, array("q")).extend(numbers)

    def refuse(self, kind: str, message: str) -> None:
        """Refuse an ambiguous or lossy data row, unless a resumed run began with it."""
        if not self.reading.keeps_doubtful:
            raise UserError(message)
        self.doubts.setdefault(kind, message)

    def publish(self) -> Address:
        """Finish writing the file of data rows, and return how the node's other ranks can open it.

        The file has no name, so nothing stays behind a killed job. Linux lets the same user's
        processes open it through /proc for as long as this object lives.
        """
        index = {key: value for key, value in vars(self).items() if key not in ("reading", "_file")}
        self._write(pickle.dumps(index))
        return Address(f"/proc/{os.getpid()}/fd/{self._file.fileno()}", self._ends[-1])

    @classmethod
    def attach(cls, address: Address, reading: Reading) -> "Rows":
        """Open the rows that another process of this node has published."""
        try:
            file = open(address.path, "rb")  # noqa: SIM115
        except OSError as error:
            raise UserError(f"cannot open the rows of this node's first rank: {error}") from None
        rows = cls(reading, file)
        file.seek(address.index_start)
        vars(rows).update(pickle.load(file))
        return rows

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise UserError(
                f"cannot keep the rows in {tempfile.gettempdir()}: {error}. Set TMPDIR."
            ) from None

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> Row:
        start = self._ends[number]
        size = self._ends[number + 1] - start
        return Row(*pickle.loads(os.pread(self._file.fileno(), size, start)))

    def __iter__(self) -> Iterator[Row]:
        return (self[number] for number in range(len(self)))
