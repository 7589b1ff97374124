"""Times the phases of a step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from megarl.distributed import device
from megarl.distributed.world import World
from megarl.types import Metrics


class PhaseTimer:
    """`with timer("gen"):` adds to `timing_s/gen`, and tells the watchdog where this rank is."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        world, start = self._world, time.perf_counter()
        outer, world.phase = world.phase if world.last_progress else "bookkeeping", phase
        world.note_progress()
        yield
        device.synchronize()
        self._seconds[phase] += time.perf_counter() - start
        world.phase = outer
        world.note_progress()

    def take(self) -> Metrics:
        """The seconds since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        if "step" in seconds:
            seconds["dispatch"], self._world.dispatch_s = self._world.dispatch_s, 0.0
        return {f"timing_s/{phase}": value for phase, value in seconds.items()}
