"""Writes a data row as the line of JSON that an agent program reads from its standard input."""

import base64
import datetime
import decimal
import json
import math
import uuid
from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from megarl import images
from megarl.utils.errors import UserError

if TYPE_CHECKING:
    from megarl.data.store import Row

_BYTES = bytes | bytearray


def json_line(row: "Row", key: str) -> bytes:
    """Return a row's columns as one line of strict JSON, in ASCII."""
    with images.naming_the_place(row.where):
        return f"{json.dumps(plain_columns(row, key), default=_encoded)}\n".encode()


def plain_columns(row: "Row", key: str) -> dict[str, Any]:
    """Return a row's columns as JSON values, bytes and pictures, or refuse a row that has others.

    Args:
        key: the config key that names the program, for the message.
    """
    columns = {}
    for name, cell in row.record.items():
        try:
            columns[str(name)] = _plain(cell)
        except TypeError as error:
            raise UserError(
                f"{row.where}: the column {name} holds {error}, which {key} cannot be given as "
                "JSON. Convert it, or remove the column."
            ) from None
    return columns


def _plain(value: Any) -> Any:
    is_missing = isinstance(value, float | datetime.datetime) and value != value  # NaN or NaT
    if value is None or is_missing:
        return None
    if isinstance(value, float) and math.isinf(value):
        return json.dumps(value)  # the text "Infinity", which every language's float parser reads
    if isinstance(value, str | int | float | _BYTES) or images.is_picture(value):
        return value
    if isinstance(value, Mapping):
        return {str(_plain(name)): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, decimal.Decimal | uuid.UUID | PurePath):
        return str(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    raise TypeError(f"a value of type {type(value).__name__}")


def _encoded(value: Any) -> str:
    """Encode bytes or a picture as text. That is slow, so checking all rows leaves it out."""
    if isinstance(value, _BYTES):
        return base64.b64encode(value).decode()
    return images.source_of(value).replace("image/*", "image/png", 1)
