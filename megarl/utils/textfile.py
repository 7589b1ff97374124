"""Opens a user's text file, whatever saved it."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from megarl.utils.errors import UserError

_BLOCK = 2**20
# UTF-8's accents, punctuation and longer characters. A few of its pairs are also Western text.
_UTF8 = rb"[\xc2\xc3][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}"
# Western text has its accents among plain letters, and leaves these five bytes unused.
_NOT_WESTERN = re.compile(_UTF8 + rb"|[\xc0-\xff][\x80-\xff]{3}|[\x81\x8d\x8f\x90\x9d]")


def _open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as stream:
        is_zipped = stream.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if is_zipped else path.open("rb")


def _blocks(path: Path) -> Iterator[bytes]:
    with _open_bytes(path) as stream:
        yield from iter(lambda: stream.read(_BLOCK), b"")


def _encoding(path: Path) -> str:
    """What a byte order mark or zero bytes say; else UTF-8 if all of it is; else Windows-1252."""
    if (marked := json.detect_encoding(next(_blocks(path), b""))) != "utf-8":
        return marked
    strict = codecs.getincrementaldecoder("utf-8")()
    try:
        unbroken = 0
        for block in _blocks(path):
            strict.decode(block)
            unbroken = 0 if b"," in block or b"\n" in block else unbroken + len(block)
            if unbroken > 16 * _BLOCK:  # the reader will refuse it; there may be gigabytes more
                break
        else:
            strict.decode(b"", final=True)
        return "utf-8"
    except UnicodeError:
        return _legacy_encoding(path)


def _legacy_encoding(path: Path) -> str:
    line = 1
    for block in _blocks(path):
        other = _NOT_WESTERN.search(block)
        line += block.count(b"\n", 0, other.start() if other else None)
        if other:
            raise UserError(
                f"{path}, line {line}: the file is neither all UTF-8 nor all Windows-1252. "
                "Save it as UTF-8."
            )
    return "cp1252"


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Unzipped, decoded, and with every kind of line end as a newline."""
    try:
        encoding = _encoding(path)
        with io.TextIOWrapper(_open_bytes(path), encoding) as stream:
            yield stream
    except UnicodeError:
        raise UserError(f"{path} is not {encoding.upper()} throughout. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from None
