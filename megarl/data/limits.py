"""Limits the size and nesting depth of a data row, so that a bad file cannot use up memory."""

from typing import Any

from megarl.utils.errors import UserError

ROW_SIZE = 8_000_000  # characters in a text file
STORED_ROW_SIZE = 4 * ROW_SIZE  # bytes, for a row's record and the messages made from it
IMAGE_ROW_SIZE = 1_000_000_000  # bytes, for a stored row with images
DEPTH = 32


def too_large(where: str) -> UserError:
    return UserError(f"{where}: a row may have at most {ROW_SIZE:,} characters")


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: lists and objects may be nested at most {DEPTH} deep")


def check_depth(value: Any, where: str) -> None:
    """Refuse lists and objects that are nested so deep that a recursive function would fail."""
    level = [value]
    for _ in range(DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [x for items in inside for x in items if isinstance(x, dict | list | tuple)]
        if not level:
            return
    raise too_deep(where)
