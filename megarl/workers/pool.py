"""Runs users' code beside decoding, in processes that can be killed."""

import asyncio
import contextlib
import functools
import sys
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar, cast

from megarl.utils.errors import UserError, printable
from megarl.workers import background
from megarl.workers.link import WorkerLink
from megarl.workers.process import Handler

T = TypeVar("T")
_IMPORT_TIMEOUT_S, _ENDING_S = 600, 10


class Workers:
    """Up to `count` processes, which start as calls need them and are replaced when lost.

    Each calls `load` once, which must be picklable. `key` is the config key for messages. The
    async methods run on the background loop, and the others on the main thread.

    Attributes:
        log: the file for what the processes print. Without one that goes to standard error.
        seconds: spent in calls, over all processes.
    """

    calls_per_process = 1  # that wait at once, if the code is async
    grace_s = 0.0  # for a process to shut down

    def __init__(
        self, key: str, load: Callable[[], Handler], count: int, timeout_s: float, timeout_key: str
    ) -> None:
        self.key, self._load, self._count = key, load, count
        self.timeout = timeout_s, timeout_key
        self.log: Path | None = None
        self.seconds = 0.0
        self._links: dict[WorkerLink, asyncio.Task[dict[str, Any] | str]] = {}  # with its loading
        self._queue, self._changed, self._queued = asyncio.Lock(), asyncio.Event(), 0
        self._failure: str | None = None  # why a process could not load
        self._is_used = False

    @functools.cached_property
    def description(self) -> Any:
        """What the handler says of itself. Raises if the code cannot be loaded."""
        return self._wait(self._start(1))

    def start_all(self) -> None:
        """Load now in every process, for example before vLLM measures the GPU's free memory."""
        self._wait(self._start(self._count))

    def stop_processes(self) -> None:
        """End them and all that they have started. A later call starts new ones."""
        if self._is_used:
            self._wait(self._stop())

    def close(self) -> None:
        self._failure = f"{self.key} has been closed"
        self.stop_processes()

    def submit_call(self, arguments: dict[str, Any], read: Callable[[Any], T]) -> Future[T]:
        """`read` gets the result, or as text the reason why there is none."""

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
        """The least used of up to `count` processes, for an episode. `release` it at the end."""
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
        async def load() -> dict[str, Any] | str:
            answer = await link.load(self._load, _IMPORT_TIMEOUT_S)
            if isinstance(answer, str):
                link.kill()
                named = answer.startswith(self.key.rpartition(".")[0] or self.key)
                self._failure = answer if named else f"{self.key}: importing failed: {answer}"
            self._changed.set()
            return answer

        link = WorkerLink(self.grace_s, self._write_output, self._changed.set)
        link.ended.add_done_callback(lambda _: self._links.pop(link))
        self._links[link] = asyncio.create_task(load())

    async def _start(self, count: int) -> dict[str, Any]:
        while len(self._live()) < count:
            self._spawn()
        answers = await asyncio.gather(*(self._links[link] for link in self._live()))
        self._raise_if_failed()
        return cast(dict[str, Any], answers[0])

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
        """A process for each queued call that no open or loading one will take."""
        loading = sum(not self._links[link].done() for link in self._live())
        wanted = self._queued - loading - len(self._open_links())
        for _ in range(0 if self._failure else min(wanted, self._count - len(self._live()))):
            self._spawn()

    async def _free_link(self) -> WorkerLink:
        self._queued += 1
        try:
            self._grow()
            async with self._queue:  # first come, first served
                while not (links := self._open_links()):
                    self._raise_if_failed()
                    self._grow()
                    self._changed.clear()
                    await self._changed.wait()
                link = min(links, key=lambda link: link.users)
                link.users, link.is_blocked = link.users + 1, True
                return link
        finally:
            self._queued -= 1

    def _write_output(self, data: bytes) -> None:
        if self.log is None:
            sys.stderr.write(printable(data.decode(errors="replace")))
            return
        with contextlib.suppress(OSError):  # a full disk ends the run elsewhere, with a message
            if not self.log.exists():
                self.log.parent.mkdir(exist_ok=True)
                print(f"note: what {self.key} prints goes to {self.log}", file=sys.stderr)
            with self.log.open("ab") as file:
                file.write(data)
