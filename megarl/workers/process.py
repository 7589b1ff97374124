"""The main module of a worker process for users' code. It has only light imports, to start fast.

The rank first sends a function that loads a handler, and then pairs of a call's number and its
arguments, or None to cancel it. Each answer is the number, whether it is final, and the result.
"""

import asyncio
import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from typing import Any

from megarl.utils.errors import UserError
from megarl.utils.user_code import call, event_loop
from megarl.workers import keeper

# Answers one call, at once or with a coroutine. Text that it gives is the reason why there is no
# result. It may have a `description` for the rank, and a method `shut_down`.
Handler = Callable[..., Any]
_TRACEBACK_CHARS = 4000


def failure_text() -> str:
    """Return the traceback of the exception that is being handled, without a long one's middle."""
    text = traceback.format_exc().rstrip()
    half = _TRACEBACK_CHARS // 2
    return text if len(text) <= _TRACEBACK_CHARS else f"{text[:half]} ... {text[-half:]}"


class _Server:
    """Serves a rank's requests in a worker process: calls the user's code, and returns results."""

    def __init__(self, connection: Connection, handler: Handler) -> None:
        self._connection = connection
        self._handler = handler
        self._loop = event_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def run(self) -> None:
        """Answer a rank's calls in this worker process, until the rank closes the connection.

        Plain functions run outside the event loop, so they may use signals or asyncio.run.
        """
        while True:
            self._loop.add_reader(self._connection.fileno(), self._loop.stop)
            self._loop.run_forever()
            self._loop.remove_reader(self._connection.fileno())
            while self._connection.poll():
                self._take(*self._connection.recv())

    def _take(self, number: int, arguments: dict[str, Any] | None) -> None:
        if arguments is None:
            if number in self._tasks:
                self._tasks[number].cancel()
            return
        try:
            result = self._handler(**arguments)
        except Exception:
            result = failure_text()
        if inspect.isawaitable(result):
            self._tasks[number] = self._loop.create_task(self._finish(number, result))
            # This runs once the task first waits. One that blocks is thus sent no further call.
            self._loop.call_soon(self._send, number, False, None)
        else:
            self._send(number, True, result)

    async def _finish(self, number: int, pending: Awaitable[Any]) -> None:
        try:
            result = await pending
        except BaseException:  # sys.exit too must not end the other calls
            result = failure_text()
        del self._tasks[number]
        self._send(number, True, result)

    def _send(self, *answer: Any) -> None:
        with contextlib.suppress(OSError):  # the rank is gone, which `run` notices
            self._connection.send(answer)


def serve(connection: Connection, grace_s: float) -> None:
    """Run a worker process: load the user's code, answer the rank's calls, and then shut down."""
    try:
        handler = connection.recv()()
    except UserError as error:
        connection.send((0, True, str(error)))
        return
    connection.send((0, True, getattr(handler, "description", {})))
    with contextlib.suppress(EOFError, OSError):
        _Server(connection, handler).run()
    if hasattr(handler, "shut_down"):
        call(handler.shut_down, grace_s=grace_s)


if __name__ == "__main__":
    keeper.fork_worker(grace_s=float(sys.argv[2]))
    os.set_inheritable(int(sys.argv[1]), False)
    serve(Connection(int(sys.argv[1])), float(sys.argv[2]))
    os._exit(0)  # without waiting for users' threads
