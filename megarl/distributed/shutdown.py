"""Notices the requests to save and exit: a signal, a stop file or a time limit.

Partial rollout's own stop, which ends one step's generation, is in rollout/status_sync.py.
"""

import itertools
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any, Self

from megarl.distributed.world import World

_POLL_S = 0.25
_run_numbers = itertools.count()  # one process may train several times


class ShutdownRequest:
    """A shutdown request tells a run when to save and exit.

    A rank that gets a signal notes it in the job's store, which rank 0 polls. Use the object as a
    context manager: on leaving, the process gets its own signal handlers back.
    """

    def __init__(self, world: World, output_dir: Path, deadline: float | None) -> None:
        self.world = world
        self._store = world.connect_to_store()
        self._key = f"stop/{next(_run_numbers)}"
        self._deadline = deadline
        self._files = [output_dir / "STOP"]
        extra = os.environ.get("MEGARL_STOP_FILE")
        if extra:
            self._files.append(Path(extra))
        self._reason: str | None = None
        self._next_poll = 0.0
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.listen_for(signal.SIGUSR1)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def listen_for(self, number: signal.Signals) -> None:
        """Install a signal handler that asks the run to save a checkpoint and exit.

        Off the main thread, nothing is installed.
        """
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            reason = f"rank {self.world.rank} got {number.name}"
            earlier = signal.signal(number, lambda *_: self._store.set(self._key, reason))
            self._earlier_handlers.setdefault(number, earlier)

    def noticed(self) -> bool:
        """Return whether rank 0 has seen a request to save and exit. Other ranks get False.

        It polls only a few times a second, so it may be called at every engine step.
        """
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _POLL_S
            self._poll()
        return self._reason is not None

    def agreed(self) -> str | None:
        """Return the reason to save and exit, or None, alike on all ranks, which call together."""
        self._poll()
        return self.world.all_gather(self._reason)[0]

    def remove_stop_file(self) -> None:
        """Delete the run's STOP file, so that the next start does not stop at once."""
        if self.world.rank == 0:
            self._files[0].unlink(missing_ok=True)

    def _poll(self) -> None:
        if self.world.rank > 0 or self._reason:
            return
        if self._store.check([self._key]):
            self._reason = self._store.get(self._key).decode()
        elif self._deadline and time.time() > self._deadline:
            self._reason = "trainer.time_limit_s has passed"
        else:
            self._reason = next((f"found {file}" for file in self._files if file.exists()), None)
