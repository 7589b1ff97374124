"""The process in which users' code runs. It imports nothing heavy itself, so it starts at once."""

import ctypes
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from megarl.utils.errors import UserError

# Answers one call. Text that it returns is the reason why there is no result.
Handler = Callable[..., Any]


def _live_as_long_as_the_rank() -> None:
    # A launcher signals whole process groups, and the rank needs its rewards until it has saved.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def _result(handler: Handler, arguments: dict[str, Any]) -> Any:
    try:
        return handler(**arguments)
    except Exception:
        return traceback.format_exc().rstrip()


def serve(connection: Connection) -> None:
    _live_as_long_as_the_rank()
    try:
        handler = connection.recv()()  # the first message is a function that loads it
        connection.send(getattr(handler, "takes_groups", False))
        while True:
            connection.send(_result(handler, connection.recv()))
    except UserError as error:
        connection.send(str(error))
    except (EOFError, OSError):
        return


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
