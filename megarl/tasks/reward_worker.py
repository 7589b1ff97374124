"""The process in which a reward function runs. It imports nothing heavy, so it starts at once."""

import asyncio
import ctypes
import inspect
import math
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from megarl.errors import UserError
from megarl.tasks.functions import load_reward


def _as_number(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, float] | str:
    """The score and the other numbers by name, or the reason why there is no score."""
    try:
        result = function(**arguments)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
    except Exception:
        return traceback.format_exc().rstrip()
    named = result if isinstance(result, Mapping) else {"score": result}
    numbers = {str(k): n for k, v in named.items() if (n := _as_number(v)) is not None}
    if "score" not in numbers:
        return f"it returned {result!r:.200}, not a finite number or a dict with one under 'score'"
    return numbers


def _live_as_long_as_the_rank() -> None:
    # A launcher signals whole process groups, and the rank needs its rewards until it has saved.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def serve(connection: Connection, reference: str) -> None:
    _live_as_long_as_the_rank()
    try:
        function = load_reward(reference)
    except UserError as error:
        connection.send(str(error))
        return
    try:
        connection.send(None)
        while True:
            connection.send(_call(function, connection.recv()))
    except (EOFError, OSError):
        return


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2])
