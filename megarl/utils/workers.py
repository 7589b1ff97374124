"""Runs users' code beside decoding, in processes that can be killed."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from megarl.utils.errors import UserError
from megarl.utils.worker_process import Handler

T = TypeVar("T")
_COMMAND = [sys.executable, "-P", "-m", "megarl.utils.worker_process"]
_IMPORT_TIMEOUT_S = 600


class _Worker:
    def __init__(self, key: str, load: Callable[[], Handler]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.process = subprocess.Popen(
            [*_COMMAND, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        theirs.close()
        reply = self.call(load, _IMPORT_TIMEOUT_S, "the limit for loading")
        if isinstance(reply, str):
            self.kill()
            raise UserError(reply if reply.startswith(key) else f"{key}: importing failed: {reply}")
        self.takes_groups: bool = reply

    def call(self, message: Any, timeout_s: float, limit_name: str) -> Any:
        with contextlib.suppress(OSError):  # it has died, which is reported below
            self.connection.send(message)
        try:
            if self.connection.poll(timeout_s):
                return self.connection.recv()
        except (EOFError, OSError):
            return f"its process ended with exit code {self.kill(grace_s=1)}"
        self.kill()
        return f"it gave no answer within {timeout_s:g} s ({limit_name})"

    def kill(self, grace_s: float = 0) -> int:
        try:
            self.process.wait(grace_s)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.connection.close()
        return self.process.wait()


class Workers:
    """Each thread of a pool owns one process, and replaces it when it is lost.

    Each process calls `load` once, which must be picklable. They start as calls need them.
    `key` is the config key for error messages.
    """

    def __init__(
        self, key: str, load: Callable[[], Handler], count: int, timeout_s: float, timeout_key: str
    ) -> None:
        self.key, self._load, self._limit = key, load, (timeout_s, timeout_key)
        self.seconds = 0.0  # spent in calls, over all processes
        self._count = count
        self._threads = ThreadPoolExecutor(count, thread_name_prefix=key)
        self._workers: dict[int, _Worker] = {}
        self._lock = threading.Lock()

    def check(self) -> None:
        """Raise now if the code cannot be loaded."""
        self._threads.submit(self._worker).result()

    def start_all(self) -> None:
        """Load now in every process, for example before vLLM measures the GPU's free memory."""
        each_on_its_own_thread = threading.Barrier(self._count)

        def start(_: int) -> None:
            each_on_its_own_thread.wait()
            self._worker()

        list(self._threads.map(start, range(self._count)))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.process.kill()
            worker.process.wait()

    def _submit(self, arguments: dict[str, Any], read: Callable[[Any], T]) -> Future[T]:
        """`read` gets the result, or as text the reason why there is none."""
        return self._threads.submit(lambda: read(self._call(arguments)))

    def _worker(self) -> _Worker:
        worker = self._workers.get(threading.get_ident())
        if worker is None or worker.connection.closed:
            worker = self._workers[threading.get_ident()] = _Worker(self.key, self._load)
        return worker

    def _call(self, arguments: dict[str, Any]) -> Any:
        worker = self._worker()
        start = time.perf_counter()
        reply = worker.call(arguments, *self._limit)
        with self._lock:
            self.seconds += time.perf_counter() - start
        return reply
