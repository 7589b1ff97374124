"""Writes torch's trace of the steps in `trainer.profile_steps`, with megarl's phases named.

A whole step's operators would take gigabytes. So a trace holds every phase from end to end, but
operators and kernels only in short windows, which lie further apart the longer a phase has run.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from megarl.distributed.world import World

WINDOW_S = 0.5
_SPACING = 4  # a window opens when its phase has run this many times as long as at the last's end


@dataclass
class Windows:
    """Decides when one phase's operators are recorded, by the seconds that it has run in a step.

    The windows open after 0, 2, 10, 42, 170 ... seconds, so that a rollout's prefill, its full
    batch and its long tail all show, and a trace grows with the logarithm of a step's time.
    """

    seconds: float = 0.0
    _closes_at: float = 0.0

    def is_open(self) -> bool:
        """Open the next window if it is due, and return whether one is open."""
        if self.seconds >= _SPACING * self._closes_at:
            self._closes_at = self.seconds + WINDOW_S
        return self.seconds < self._closes_at


class _Trace:
    """Runs torch's profiler for one step, and switches it on and off by its phases' windows."""

    def __init__(self) -> None:
        self.profiler = torch.profiler.profile()  # of the CPU, and of CUDA where there is a GPU
        self._is_on = True
        self._phases: tuple[str, ...] = ()  # those that are running, the innermost last
        self._windows: dict[tuple[str, ...], Windows] = defaultdict(Windows)
        self._counted_until = time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._phases
        self._count_time()
        self._switch(True)  # torch would not see the span begin
        with torch.profiler.record_function(name):
            self._phases = (*outer, name)
            try:
                self.update()
                yield
            finally:
                self._count_time()
                self._phases = outer
        self.update()

    def update(self) -> None:
        """Open or close the running phase's window. Call it between two pieces of work."""
        self._count_time()
        self._switch(self._windows[self._phases].is_open())

    def _count_time(self) -> None:
        now = time.perf_counter()
        self._windows[self._phases].seconds += now - self._counted_until
        self._counted_until = now

    def _switch(self, is_on: bool) -> None:
        if is_on != self._is_on:
            self.profiler.toggle_collection_dynamic(is_on, self.profiler.activities)
            self._is_on = is_on


# A global, like torch's profiler, of which a process can run only one.
_trace: _Trace | None = None


@contextmanager
def phase(name: str) -> Iterator[None]:
    """This context manager, or decorator, names its block in the trace of a profiled step."""
    if _trace is None:
        yield
    else:
        with _trace.phase(name):
            yield


@contextmanager
def profiled(world: World, step: int, wanted: Collection[int], folder: Path) -> Iterator[None]:
    """This context manager writes this rank's trace of a step, if it is one of those `wanted`.

    A step that is left early, or that fails, gets a trace of what it has done.
    """
    global _trace
    if step not in wanted:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    trace = _Trace()
    trace.profiler.start()
    _trace = trace
    world.on_progress = trace.update
    try:
        yield
    finally:
        _trace = None
        world.on_progress = None
        trace.profiler.stop()
        trace.profiler.export_chrome_trace(str(folder / f"step_{step}.rank_{world.rank}.json"))
    world.say(f"wrote the traces of step {step} to {folder}")


def unreached_steps(wanted: Collection[int], done_steps: int, steps: int) -> list[str]:
    """Return a note, if one is needed, on the steps to profile that this job will not take."""
    missed = [str(step) for step in wanted if not done_steps < step <= steps]
    if not missed:
        return []
    taken = f"steps {done_steps + 1} to {steps}" if done_steps < steps else "no step"
    return [f"trainer.profile_steps: no trace of {', '.join(missed)}, as this job takes {taken}"]
