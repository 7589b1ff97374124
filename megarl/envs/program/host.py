"""Runs an agent program in a worker process, for one episode at a time, and reads its reward."""

import asyncio
import contextlib
import json
import os
import signal
import time
from dataclasses import dataclass
from typing import Any

import psutil

from megarl.envs.replies import Reply, final_reply
from megarl.workers.keeper import STOP_SIGNALS

MOST_OUTPUT_BYTES = 16 * 2**20
GRACE_S = 3.0  # for a program to obey SIGTERM, and for its children to follow it out
_KEPT_BYTES = 2**14  # of the end of each stream
_POLL_S = 0.05
_STDOUT = 1
_STDERR = 2


@dataclass(frozen=True)
class Ending:
    """Says what is left when a program's episode is over.

    Attributes:
        stdout, stderr: the end of what it has printed there.
        is_clean: none of its processes had to be ended, so the worker may take another episode.
        was_signalled: a stop signal has come to the worker, and so to all of the job's processes.
    """

    stdout: str = ""
    stderr: str = ""
    is_clean: bool = False
    was_signalled: bool = False


class _Output(asyncio.SubprocessProtocol):
    """Collects what one program prints, and stops reading when that passes the limit."""

    def __init__(self) -> None:
        self.streams = {_STDOUT: bytearray(), _STDERR: bytearray()}
        self.is_flooded = False
        self.is_over = asyncio.Event()  # the program has exited or flooded
        self.is_complete = False  # its pipes have closed too

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.streams[fd] += data
        if sum(map(len, self.streams.values())) > MOST_OUTPUT_BYTES:
            self._transport.get_pipe_transport(fd).pause_reading()
            self.is_flooded = True
            self.is_over.set()

    def process_exited(self) -> None:
        self.is_over.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_complete = True

    def end_of(self, fd: int) -> str:
        stream = self.streams[fd]
        if len(stream) <= _KEPT_BYTES:
            return stream.decode(errors="replace")
        # The cut may halve a secret, which could then not be recognised, so that word goes too.
        whole_words = stream[-_KEPT_BYTES:].split(maxsplit=1)[1:]
        return (
            f"[the end of {len(stream):,} bytes] {b''.join(whole_words).decode(errors='replace')}"
        )


class ProgramHost:
    """Answers the rank's calls `run` and `end` for each episode. `end` may interrupt `run`.

    A worker process has one program at a time, so every other process under its keeper is that
    program's.
    """

    def __init__(self, key: str) -> None:
        self._keeper = psutil.Process(os.getppid())
        self._output = _Output()
        self._process: asyncio.SubprocessTransport | None = None
        self._starting = asyncio.Lock()
        self._was_signalled = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._note_signal)

    def _note_signal(self, *_: Any) -> None:
        self._was_signalled = True

    async def __call__(self, action: str, **arguments: Any) -> Any:
        return await getattr(self, action)(**arguments)

    async def run(
        self, words: list[str], variables: dict[str, str], folder: str, row: bytes
    ) -> Reply | str:
        """Run the program on a row, and return its reward or its failure."""
        self._was_signalled = False
        output = self._output = _Output()
        try:
            async with self._starting:
                # In a session of its own, its `kill 0` reaches neither this worker nor the keeper.
                process, _ = await asyncio.get_running_loop().subprocess_exec(
                    lambda: output, *words, env=variables, cwd=folder, start_new_session=True
                )
                self._process = process
        except OSError as error:
            return f"it could not be started: {error}"
        stdin: Any = process.get_pipe_transport(0)
        stdin.write(row)
        stdin.close()

        await output.is_over.wait()
        left = {} if output.is_flooded else await self._wait_for_processes()
        code = process.get_returncode()
        if output.is_flooded:
            text = f"it printed more than {MOST_OUTPUT_BYTES // 2**20} MiB"
            return Reply(failure=text, is_own_fault=True)
        if code:
            return f"it exited with code {code}" if code > 0 else f"it died of signal {-code}"
        if left:
            names = ", ".join(sorted(set(left.values())))
            text = f"it exited and left processes running: {names:.200}"
            return Reply(failure=text, is_own_fault=True)
        return _take_reward(output.streams[_STDOUT])

    async def end(self) -> Ending:
        """Ask whatever still runs of the program to end, and return what is left."""
        async with self._starting:
            process = self._process
            self._process = None
        output = self._output
        left = self._processes()
        for each in left:
            with contextlib.suppress(psutil.Error):
                each.terminate()
        if left:
            await self._wait_for_processes()
        if process:
            process.close()
        return Ending(output.end_of(_STDOUT), output.end_of(_STDERR), not left, self._was_signalled)

    async def shut_down(self, grace_s: float) -> None:
        """Let the program clean up, since the run is over or the rank has died."""
        await self.end()

    async def _wait_for_processes(self) -> dict[psutil.Process, str]:
        """Give the program's processes some seconds to end, and return those that have not."""
        output = self._output
        deadline = time.monotonic() + GRACE_S
        while True:
            left = self._processes()
            is_read = output.is_complete or output.is_flooded
            if (is_read and not left) or time.monotonic() > deadline:
                return left
            await asyncio.sleep(_POLL_S)

    def _processes(self) -> dict[psutil.Process, str]:
        """Return the program's running processes with their names. The keeper adopts orphans."""
        names = {}
        for process in self._keeper.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                    names[process] = process.name()
        return names


def _take_reward(stdout: bytearray) -> Reply | str:
    """Read the reward from the last line that is not blank, and remove it from what is logged."""
    earlier, _, line = stdout.rstrip().replace(b"\r", b"\n").rpartition(b"\n")
    with contextlib.suppress(ValueError, RecursionError):
        reply = final_reply(json.loads(line))
        if not isinstance(reply, str):
            del stdout[len(earlier) :]
            return reply
    return 'its last line is no reward, such as 0.5 or {"score": 0.5}'
