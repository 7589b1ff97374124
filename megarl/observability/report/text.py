"""Bounds the length of users' and models' texts in the report."""

from megarl.utils.errors import printable


def shortened(text: str, limit: int) -> str:
    """Return a printable text, which loses its middle if it has more than `limit` characters."""
    text = printable(text)  # first, since half a secret would not be recognised
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} characters left out] {text[-half:]}"
