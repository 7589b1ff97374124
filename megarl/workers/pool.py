"""A pool runs users' code beside decoding, in processes that can be killed."""

import asyncio
import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from megarl.utils.errors import UserError, printable
from megarl.utils.secrets import hide_secrets
from megarl.workers import background
from megarl.workers.link import WorkerLink
from megarl.workers.process import Handler

T = TypeVar("T")
_IMPORT_TIMEOUT_S = 600
_ENDING_S = 10


class Workers:
    """This pool starts worker processes as calls need them, and replaces those that are lost.

    The async methods run on the background loop, and the others on the main thread.

    Args:
        key: the config key that names the user's code, for messages.
        load: a picklable function that each process calls once, to make its handler.
        count: the most processes that take calls.
        timeout_s: the time limit of one call.
        timeout_key: the config key of that limit.

    Attributes:
        log: the file for what the processes print. Without one that goes to standard error.
        seconds: spent in calls, over all processes.
    """

    calls_per_process = 1  # that wait at once, if the code is async
    grace_s = 0.0  # for a process to shut down
    most_log_bytes = math.inf  # a longer log replaces NAME.log.old, and a new one begins

    def __init__(
        self, key: str, load: Callable[[], Handler], count: int, timeout_s: float, timeout_key: str
    ) -> None:
        self.key = key
        self._load = load
        self._count = count
        self.timeout = timeout_s, timeout_key
        self.log: Path | None = None
        self.seconds = 0.0
        self._links: dict[WorkerLink, asyncio.Task[Any]] = {}  # each with the task that loads it
        self._queue = asyncio.Lock()
        self._changed = asyncio.Event()
        self._queued = 0
        self._failure: str | None = None  # why a process could not load
        self._is_used = False

    @functools.cached_property
    def description(self) -> Any:
        """Load the user's code in a worker process, and return its description. This may raise."""
        return self._wait(self._start(1))

    def start_all(self) -> None:
        """Start all worker processes now, such as before vLLM measures the GPU's free memory."""
        self._wait(self._start(self._count))

    def stop_processes(self) -> None:
        """End the worker processes and their children. A later call starts new ones."""
        if self._is_used:
            self._wait(self._stop())

    def close(self) -> None:
        """End the worker processes for good."""
        self._failure = f"{self.key} has been closed"
        self.stop_processes()

    def submit_call(self, arguments: dict[str, Any], read: Callable[[Any], T]) -> Future[T]:
        """Queue a call of the user's code for the next free worker process, without waiting.

        Args:
            arguments: the handler's keywords.
            read: makes the future's value from the result, or from a text that says why it failed.
        """

        async def call() -> T:
            link = await self._free_link()
            start = time.perf_counter()
            try:
                return read(await link.call(arguments, *self.timeout, may_queue=True))
            finally:
                self.seconds += time.perf_counter() - start
                link.release()

        self._is_used = True
        return background.submit(call())

    async def lease(self, count: int) -> WorkerLink:
        """Lease the least used of up to `count` worker processes to an episode, until that ends."""
        self._is_used = True
        self._raise_if_failed()
        if len(self._live()) < count and all(link.users for link in self._live()):
            self._spawn()
        link = min(self._live(), key=lambda link: link.users)
        link.users += 1
        await self._links[link]
        self._raise_if_failed()
        return link

    def _wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        self._is_used = True
        return background.submit(coroutine).result()

    def _live(self) -> list[WorkerLink]:
        return [link for link in self._links if not link.is_retired]

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise UserError(self._failure)

    def _spawn(self) -> None:
        async def load() -> Any:
            answer = await link.load(self._load, _IMPORT_TIMEOUT_S)
            if isinstance(answer, str):
                link.kill()
                names_key = answer.startswith((self.key.rpartition(".")[0] or self.key, "rollout."))
                self._failure = answer if names_key else f"{self.key}: importing failed: {answer}"
            self._changed.set()
            return answer

        link = WorkerLink(self.grace_s, self.write_output, self._changed.set)
        link.ended.add_done_callback(lambda _: self._links.pop(link))
        self._links[link] = asyncio.create_task(load())

    async def _start(self, count: int) -> Any:
        while len(self._live()) < count:
            self._spawn()
        answers = await asyncio.gather(*(self._links[link] for link in self._live()))
        self._raise_if_failed()
        return answers[0]

    async def _stop(self) -> None:
        ends = [link.ended for link in self._links]
        for link in self._links:
            link.close()
        self._changed.set()
        if ends:
            await asyncio.wait(ends, timeout=self.grace_s + _ENDING_S)

    def _open_links(self) -> list[WorkerLink]:
        limit = self.calls_per_process
        return [link for link in self._live() if not link.is_blocked and link.users < limit]

    def _grow(self) -> None:
        """Start a worker process for each queued call that no free or loading one will take."""
        if self._failure:
            return
        loading = sum(not self._links[link].done() for link in self._live())
        wanted = self._queued - loading - len(self._open_links())
        for _ in range(min(wanted, self._count - len(self._live()))):
            self._spawn()

    async def _free_link(self) -> WorkerLink:
        self._queued += 1
        try:
            self._grow()
            async with self._queue:  # first come, first served
                while not self._open_links():
                    self._raise_if_failed()
                    self._grow()
                    self._changed.clear()
                    await self._changed.wait()
                link = min(self._open_links(), key=lambda link: link.users)
                link.users += 1
                link.is_blocked = True
                return link
        finally:
            self._queued -= 1

    def write_output(self, data: bytes) -> None:
        """Add what the user's code has printed to the log. This runs on the background loop."""
        text = hide_secrets(data.decode(errors="surrogateescape"))
        if self.log is None:
            sys.stderr.write(printable(text))
            return
        with contextlib.suppress(OSError):  # a full disk ends the run elsewhere, with a message
            if not self.log.exists():
                self.log.parent.mkdir(exist_ok=True)
                print(f"note: what {self.key} prints goes to {self.log}", file=sys.stderr)
            elif self.log.stat().st_size > self.most_log_bytes:
                self.log.replace(f"{self.log}.old")
            with self.log.open("ab") as file:
                file.write(text.encode(errors="surrogateescape"))
