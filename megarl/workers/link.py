"""A rank talks to each worker process through a link, whose methods run on the background loop."""

import asyncio
import contextlib
import itertools
import os
import pickle
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from megarl.utils.secrets import hide_secrets

_COMMAND = [sys.executable, "-u", "-P", "-m", "megarl.workers.process"]
_LOOPBACK = "127.0.0.1,localhost"
_FRAME = struct.Struct("!i")  # a message's length, as multiprocessing's Connection writes it


class WorkerLink:
    """A link starts one worker process, sends it calls, and passes on what it prints.

    Attributes:
        users: the calls or episodes that have been given to it.
        is_blocked: it is loading, or runs code that has not yet waited for anything.
        is_retired: it takes no new users, and is killed when the last has left.
    """

    def __init__(
        self, grace_s: float, on_output: Callable[[bytes], None], on_change: Callable[[], None]
    ) -> None:
        self.users = 0
        self.is_blocked = True
        self.is_retired = False
        self._on_output = on_output
        self._on_change = on_change
        self._numbers = itertools.count(1)
        self._socket, theirs = socket.socketpair()
        self._process = subprocess.Popen(
            [*_COMMAND, str(theirs.fileno()), str(grace_s)],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            env=_environment(),
            start_new_session=True,  # so that the keeper outlives a kill of the rank's group
        )
        theirs.close()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self.ended: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        assert self._process.stdout
        asyncio.get_running_loop().add_reader(self._process.stdout, self._read_output)

    async def load(self, loader: Callable[[], Any], timeout_s: float) -> Any:
        """Have a worker process load the user's code. Return its description, or an error text."""
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket, limit=2**22)
        self._reading = asyncio.create_task(self._read_answers(reader))
        return await self._ask(0, loader, timeout_s, "the limit for loading")

    async def call(
        self, arguments: dict[str, Any], timeout_s: float | None, name: str, may_queue: bool = False
    ) -> Any:
        """Call the user's code in a worker process. Return its result, or an error text.

        Args:
            arguments: the handler's keywords.
            timeout_s: the time limit, or None for no limit.
            name: the config key of the time limit, for the message.
            may_queue: start the time anew whenever an earlier call ends. Async code that takes a
                lock, or blocks, makes its calls wait for each other.
        """
        number = next(self._numbers)
        earlier = list(self._calls.values()) if may_queue else []
        return await self._ask(number, (number, arguments), timeout_s, name, earlier)

    def release(self) -> None:
        """Release a worker process after a call or an episode, and kill it if retired and idle."""
        self.users -= 1
        if self.is_retired and not self.users:
            self.kill()
        self._on_change()

    def kill(self) -> None:
        """Kill the worker process and all its children at once."""
        self.is_retired = True
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # it has ended already
            self._process.stdin.write(b"!")

    def close(self) -> None:
        """Ask the worker process to shut down. It is killed if that exceeds its grace period."""
        self.is_retired = True
        assert self._process.stdin
        (self._writer or self._socket).close()
        self._process.stdin.close()

    async def _ask(
        self,
        number: int,
        message: Any,
        timeout_s: float | None,
        name: str,
        earlier: Sequence[asyncio.Future[Any]] = (),
    ) -> Any:
        """Send a worker process a message, and wait for its answer, a time-out or its death."""
        answer = asyncio.get_running_loop().create_future()
        self._calls[number] = answer
        try:
            self._send(message)
            waited: set[asyncio.Future[Any]] = {answer, self.ended, *earlier}
            while not (answer.done() or self.ended.done()):
                done, waited = await asyncio.wait(
                    waited, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    break
        finally:
            del self._calls[number]
            if not answer.done():
                # Its thread or its children may still run. Only the process's end stops those.
                self.is_retired = True
                self._send((number, None))
        if answer.done():
            result = answer.result()
            return hide_secrets(result) if isinstance(result, str) else result
        if self.ended.done():
            return f"its process ended with exit code {self.ended.result()}"
        return f"it gave no answer within {timeout_s:g} s ({name})"

    def _send(self, message: Any) -> None:
        if self._writer and not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(_FRAME.pack(len(data)) + data)

    async def _read_answers(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                (size,) = _FRAME.unpack(await reader.readexactly(_FRAME.size))
                number, is_final, result = pickle.loads(await reader.readexactly(size))
                if number in self._calls:
                    # The latest call alone can block: none is sent before the last has waited.
                    if number == max(self._calls):
                        self.is_blocked = False
                    if is_final:
                        self._calls[number].set_result(result)
                    self._on_change()

    def _read_output(self) -> None:
        assert self._process.stdout
        data = self._process.stdout.read(2**16)
        if data:
            self._on_output(data)
            return
        # The keeper holds this pipe until the worker and all its descendants are gone.
        asyncio.get_running_loop().remove_reader(self._process.stdout)
        self._process.stdout.close()
        self.is_retired = True
        asyncio.get_running_loop().call_later(0.01, self._finish)  # after its last answer is read

    def _finish(self) -> None:
        self.close()
        self.ended.set_result(self._process.wait())
        self._on_change()


def _environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | without_proxy()


def without_proxy() -> dict[str, str]:
    """Return the variables that keep calls to this host from a cluster's HTTP proxy."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if direct != "*":
        direct = f"{direct},{_LOOPBACK}" if direct else _LOOPBACK
    return {"no_proxy": direct, "NO_PROXY": direct}
