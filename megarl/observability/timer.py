"""Times the phases of a training step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from megarl.distributed import device
from megarl.distributed.world import World
from megarl.observability import profiling
from megarl.types import Metrics


class PhaseTimer:
    """A phase timer adds up each phase's seconds, and tells the watchdog which phase is running.

    For example, `with timer("gen"):` adds to the metric `timing_s/gen`, and names that
    span in a profiled step's trace.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        world = self._world
        start = time.perf_counter()
        outer = world.phase if world.last_progress else "bookkeeping"
        world.phase = phase
        world.note_progress()
        with profiling.phase(phase):
            yield
            device.synchronize()
        self._seconds[phase] += time.perf_counter() - start
        world.phase = outer
        world.note_progress()

    def take(self) -> Metrics:
        """Return each phase's seconds as `timing_s/*` metrics, and start again from zero."""
        seconds = self._seconds
        self._seconds = defaultdict(float)
        if "step" in seconds:
            seconds["dispatch"] = self._world.dispatch_s
            self._world.dispatch_s = 0.0
        return {f"timing_s/{phase}": value for phase, value in seconds.items()}
