"""The requests that make a run save and exit: a signal, a stop file, a time limit."""

import os
import signal
import time
from pathlib import Path

import psutil

from megarl.distributed.world import World

_POLL_S = 0.25


class StopSignal:
    """A rank that gets a signal notes it in the job's store. Rank 0 looks there and elsewhere."""

    def __init__(self, world: World, output_dir: Path, time_limit_s: float | None) -> None:
        self.world, self._store = world, world.connect_to_store()
        self._deadline = time_limit_s and psutil.Process().create_time() + time_limit_s
        self._files = [output_dir / "STOP"]
        if extra := os.environ.get("MEGARL_STOP_FILE"):
            self._files.append(Path(extra))
        self._reason: str | None = None
        self._next_poll = 0.0
        self.listen_for(signal.SIGUSR1)

    def listen_for(self, number: signal.Signals) -> None:
        reason = f"rank {self.world.rank} got {number.name}"
        signal.signal(number, lambda *_: self._store.set("stop", reason))

    def noticed(self) -> bool:
        """Cheap enough to ask at every engine step. True on rank 0 alone."""
        if time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _POLL_S
            self._look()
        return self._reason is not None

    def agreed(self) -> str | None:
        """The reason to stop, the same on all ranks. They call this together."""
        self._look()
        return self.world.all_gather(self._reason)[0]

    def clear(self) -> None:
        """So that the next start does not stop at once."""
        if self.world.rank == 0:
            self._files[0].unlink(missing_ok=True)

    def _look(self) -> None:
        if self.world.rank > 0 or self._reason:
            return
        if self._store.check(["stop"]):
            self._reason = self._store.get("stop").decode()
        elif self._deadline and time.time() > self._deadline:
            self._reason = "trainer.time_limit_s has passed"
        else:
            self._reason = next((f"found {file}" for file in self._files if file.exists()), None)
