"""Opens a user's text file as a stream, whether it is zipped with gzip or not."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from megarl.utils.errors import UserError

_GZIP_START = b"\x1f\x8b"
_BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark begins like UTF-16's, so it comes first
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, key: str | None = None) -> Iterator[TextIO]:
    """This context manager opens a user's text file, which may be zipped with gzip.

    The encoding is that of its byte order mark, else `encoding`, else UTF-8.

    All line ends read as "\\n". A file that cannot be read or decoded raises a UserError.

    Args:
        key: the config key with which the user can set `encoding`, if there is one.
    """
    fix = f"Save it as UTF-8, or set {key} to its encoding." if key else "Save it as UTF-8."
    try:
        with path.open("rb") as file:
            source: Any = gzip.open(file) if file.peek().startswith(_GZIP_START) else file  # noqa: SIM115
            start = source.peek(4)[:4]
            marked = [name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks)]
            codec = marked[0] if marked else encoding or "utf-8"
            if codec == "utf-8" and 0 in start:  # UTF-16 would decode, into text full of zeros
                raise UnicodeError("it has zero bytes, as UTF-16 does")
            with io.TextIOWrapper(source, codec) as stream:
                yield stream
    except UnicodeError as error:
        raise UserError(f"{path} is not valid {codec} ({_describe(error)}). {fix}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _describe(error: UnicodeError) -> str:
    if isinstance(error, UnicodeDecodeError):  # its position counts from a buffer's start
        return f"at the end of {error.object[max(0, error.start - 40) : error.end]!r}"
    return str(error)
