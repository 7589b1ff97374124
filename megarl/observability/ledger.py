"""Records which files in a folder megarl wrote, so that it never overwrites a user's own."""

import json
import zlib
from pathlib import Path
from typing import Any

from megarl.utils.errors import UserError

LEDGER = ".written.json"
_SAMPLE_BYTES = 2**16


class Ledger:
    """A ledger lists the files and subfolders that megarl wrote in a folder.

    `entries` maps each name to its facts. An exported model has its step and its files' digests.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / LEDGER
        self.is_new = not self._file.exists()
        self.entries: dict[str, Any] = {}
        if self.is_new:
            return
        try:
            self.entries = json.loads(self._file.read_bytes())
        except ValueError as error:
            raise UserError(f"cannot read {self._file}: {error}. Delete it.") from None

    def is_foreign(self, name: str) -> bool:
        """Return whether a file belongs to the user: megarl did not write it, or it was edited."""
        path = self._folder / name
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return False
        if name not in self.entries:
            return True
        if path.suffix == ".jsonl":  # the user may have emptied the folder, and put their own there
            with path.open("rb") as stream:
                return not b'{"step": '.startswith(stream.read(9))
        written = self.entries[name].get("files")
        if written is None:
            return False
        there = [
            file for file in path.iterdir() if file.name in written or ".safetensors" in file.name
        ]
        return not there or any(_digest(file) != written.get(file.name) for file in there)

    def claim(self, name: str, **facts: Any) -> None:
        """Record that megarl owns a file or subfolder. Call this before writing it."""
        self.entries[name] = facts
        self.save()

    def seal(self, name: str, since: float) -> None:
        """Record the digests of the files written into a subfolder after the time `since`."""
        files = (file for file in (self._folder / name).iterdir() if file.stat().st_ctime >= since)
        self.entries[name]["files"] = {file.name: _digest(file) for file in files if file.is_file()}
        self.save()

    def saved_at(self) -> float:
        """Return when the list of megarl's own files was last saved, by the file system's clock."""
        return self._file.stat().st_ctime

    def save(self) -> None:
        """Atomically save the list of the files that megarl owns in a folder."""
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps(self.entries))
        draft.replace(self._file)


def _digest(file: Path) -> str:
    """Return a fingerprint of a file's size, its first 64 KiB and its last.

    Modification times would not survive a copy of the folder.
    """
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(_SAMPLE_BYTES)
        stream.seek(max(size - _SAMPLE_BYTES, 0))
        return f"{size} {zlib.crc32(start + stream.read()):08x}"
