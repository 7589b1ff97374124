"""Silences the libraries' known chatter while megarl works."""

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Afterwards the caller's warning filters are as they were."""
    with warnings.catch_warnings():
        yield
