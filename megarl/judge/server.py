"""The main module of a judge's process, which serves the model on a port of loopback.

The rank first sends the settings, and gets back the port and the process id. Then it sends "sleep"
or "wake", each of which is answered when it is done. The process ends with the connection.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from megarl.compat import libraries
from megarl.judge.gate import Application, Gate
from megarl.workers import keeper

Start = Callable[[str, dict[str, Any]], Awaitable[tuple[Any, Application]]]
GRACE_S = 5.0  # for the process to clean up, after its rank has gone
_WATCH_S = 0.2
_KEEP_ALIVE_S = 75  # far beyond clients' own, so that no connection is closed as they reuse it

# vLLM's own processes import this module again, before they import vLLM.
libraries.configure_libraries()


class _Server:
    """Runs a judge's engine and its HTTP server, and obeys its rank.

    Args:
        rank: the connection, whose first message has the settings.
        start: loads the model, as `engine.start` does.
    """

    def __init__(self, rank: Connection, start: Start) -> None:
        self._rank = rank
        self._start = start
        self._settings = rank.recv()
        self._engine: Any = None
        self._ending = threading.Lock()

    async def run(self) -> None:
        import uvicorn

        settings = self._settings
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._obey, args=(loop,), daemon=True).start()
        self._engine, application = await self._start(
            settings["architecture"], settings["arguments"]
        )
        gate = Gate(application, settings["secret"], settings["control_tokens"], self._end_if_dead)
        config = uvicorn.Config(
            gate,
            lifespan="off",
            ws="none",
            access_log=False,  # it would hold the secret
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        listener = socket.create_server(("127.0.0.1", 0), backlog=config.backlog)
        serving = asyncio.create_task(uvicorn.Server(config).serve([listener]))
        self._rank.send((listener.getsockname()[1], os.getpid()))
        while not serving.done():
            self._end_if_dead()
            await asyncio.sleep(_WATCH_S)
        serving.result()

    def _end_if_dead(self) -> None:
        """End the process if the engine has failed, before any reward hears of the failure."""
        if self._engine.errored:
            print("RuntimeError: vLLM's engine process has ended", file=sys.stderr)
            self.end(1)

    def _obey(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while True:
                command = self._rank.recv()
                # Level 1 keeps the weights on the host, since nobody would load them again.
                work = self._engine.sleep(level=1) if command == "sleep" else self._engine.wake_up()
                asyncio.run_coroutine_threadsafe(work, loop).result()
                self._rank.send(command)
        except (EOFError, ConnectionError):
            self.end(0)
        except Exception:
            traceback.print_exc()
            self.end(1)

    def end(self, code: int) -> NoReturn:
        """Kill vLLM's processes, remove their sockets and shared memory, and exit."""
        self._ending.acquire()  # a second thread that gets here waits for the exit
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (sys.stdout, sys.stderr):  # or vLLM would log what follows as a crash
            os.dup2(nowhere, stream.fileno())
        tracker: Any = resource_tracker._resource_tracker
        for process in psutil.Process().children(recursive=True):
            if process.pid != tracker._pid:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        shutil.rmtree(self._settings["folder"], ignore_errors=True)
        tracker._stop()  # it unlinks what they have left in /dev/shm, before the keeper kills it
        os._exit(code)


def _block_stop_signals() -> None:
    """Keep the signals that ask a job to stop from this process, and from all that it starts.

    SLURM sends them to every process, and the rank needs its judge until it has saved. vLLM's
    processes set handlers of their own, but they inherit the mask.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, keeper.STOP_SIGNALS)
    resource_tracker.ensure_running()  # its start unblocks two of them, so it must not come later
    signal.pthread_sigmask(signal.SIG_BLOCK, keeper.STOP_SIGNALS)


async def start_vllm(architecture: str, arguments: dict[str, Any]) -> tuple[Any, Application]:
    from megarl.judge import engine  # takes seconds, in which the rank may already be gone

    return await engine.start(architecture, arguments)


def main(start: Start) -> None:
    """Serve a judge to the rank whose connection is the first argument of the command line."""
    keeper.fork_worker(GRACE_S)
    _block_stop_signals()
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    server = _Server(Connection(descriptor), start)
    try:
        asyncio.run(server.run())
    except BaseException:
        traceback.print_exc()
    server.end(1)


if __name__ == "__main__":
    main(start_vllm)
