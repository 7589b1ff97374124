"""Keeps OpenMP's threads from spinning while other processes want their cores.

Between operations GNU OpenMP's threads spin for milliseconds, which is fastest on an idle machine.
On a busy one they spend their turns waiting for a thread that has no core, and a step takes twenty
times as long. The spin count is read once, at import. But OpenMP hardly spins while it has more
threads than cores, so a team of sleeping threads switches it off. No result changes by that.
"""

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_INTERVAL_S = 0.2
_BUSY_SHARE = 0.15  # of an interval that the main thread waits for a core
_CALM_INTERVALS = 10  # in a row, after which the threads spin again


@functools.cache
def spin_only_when_idle() -> None:
    """Watch the machine's load from now on, unless the user has set how OpenMP waits."""
    is_set = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if is_set or torch.get_num_threads() == 1:
        return
    with contextlib.suppress(OSError):  # another OpenMP, or a kernel without these statistics
        gomp = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
        _seconds_waited()
        threading.Thread(target=_watch, args=(gomp,), name="megarl-openmp", daemon=True).start()


def _seconds_waited() -> float:
    """Return how long the main thread has been ready to run without getting a core."""
    return int(Path("/proc/self/schedstat").read_text().split()[1]) / 1e9


def _is_busy() -> bool:
    """Sleep for an interval, and say whether the main thread had to wait for a core in it."""
    before = _seconds_waited()
    time.sleep(_INTERVAL_S)
    return _seconds_waited() - before > _BUSY_SHARE * _INTERVAL_S


def _watch(gomp: ctypes.CDLL) -> None:
    while True:
        if _is_busy():
            with without_spinning(gomp):
                wait_for_calm(_is_busy)


def wait_for_calm(is_busy: Callable[[], bool]) -> None:
    """Return once `is_busy` has been false for enough intervals in a row."""
    calm = 0
    while calm < _CALM_INTERVALS:
        calm = 0 if is_busy() else calm + 1


@contextlib.contextmanager
def without_spinning(gomp: ctypes.CDLL) -> Iterator[None]:
    """This context manager holds a sleeping team of more OpenMP threads than there are cores."""
    is_started = threading.Event()
    is_over = threading.Event()

    def hold() -> None:  # a team lives as long as the thread that started it
        nothing = ctypes.CDLL(None).getpid
        gomp.GOMP_parallel(nothing, None, gomp.omp_get_num_procs() + 1, 0)
        is_started.set()
        is_over.wait()

    holder = threading.Thread(target=hold, name="megarl-openmp-team", daemon=True)
    holder.start()
    is_started.wait()
    try:
        yield
    finally:
        is_over.set()
        holder.join()
