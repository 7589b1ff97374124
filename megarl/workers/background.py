"""A rank's event loop. Its thread talks to users' code while the main thread decodes or trains."""

import asyncio
import functools
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="megarl-background", daemon=True).start()
    return loop


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Start it on the loop, from the main thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())
