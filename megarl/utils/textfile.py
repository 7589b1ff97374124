"""Opens a user's text file as a stream. chardet tells the encoding, unless the user names it."""

import contextlib
import gzip
import io
import itertools
import logging
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

from megarl.utils.errors import UserError

_UNICODE = ("utf-8", "utf-8-sig", *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "le", "be")))
# Nearly any bytes pass for Windows-1252. These show UTF-8 among it, or another script.
_NOT_WESTERN = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}|[\xc0-\xff][\x80-\xff]{3}"
)
# chardet sees all ASCII as "a": it would take a text that starts with "BMI" for a bitmap.
_MASK_ASCII = bytes.maketrans(bytes(range(0x1A, 0x80)), b"a" * (0x80 - 0x1A))


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None = None, key: str | None = None) -> Iterator[TextIO]:
    """Open `path`, gzipped or not, with uniform line ends. What is unreadable raises a UserError.

    `key` is the config key with which the user can set `encoding`, if there is one.
    """
    mend = f"Save it as UTF-8, or set {key} to its encoding." if key else "Save it as UTF-8."
    try:
        codec = encoding or _detect(path, mend)
        with io.TextIOWrapper(_open_bytes(path), codec) as stream:
            yield stream
    except UnicodeError as error:
        raise UserError(f"{path} is not valid {codec} ({_describe(error)}). {mend}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as stream:
        is_zipped = stream.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if is_zipped else path.open("rb")


def _detect(path: Path, mend: str) -> str:
    import chardet  # slow enough that `import megarl` should not pay for it

    with _open_bytes(path) as stream:  # the first accent may come after gigabytes of ASCII
        blocks = iter(lambda: stream.read(4096), b"")
        sample = b"".join(itertools.islice((b for b in blocks if not b.isascii() or 0 in b), 16))
    options: Any = {"include_encodings": (*_UNICODE, "cp1252"), "compat_names": False}
    codec = chardet.detect(sample.translate(_MASK_ASCII), **options)["encoding"]
    if codec is None or (codec == "cp1252" and _NOT_WESTERN.search(sample)):
        raise UserError(f"{path} is neither all Unicode nor all Windows-1252. {mend}")
    if codec == "cp1252" and os.environ.get("RANK", "0") == "0":
        logging.getLogger(__name__).warning(
            "%s is not UTF-8, and is read as Windows-1252. Is that wrong? %s", path, mend
        )
    return codec


def _describe(error: UnicodeError) -> str:
    if isinstance(error, UnicodeDecodeError):  # its position counts from a buffer's start
        return f"at the end of {error.object[max(0, error.start - 40) : error.end]!r}"
    return str(error)
