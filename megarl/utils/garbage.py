"""Runs Python's garbage collector between training steps, where it holds up no other rank.

Python's own pace would cost a rollout of agents 8%, so `noise.quiet` slows it down. Left at that,
the cycles of many steps would pile up, with any tensors that they hold.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def collector() -> Iterator[Callable[[], int]]:
    """This context manager yields a function that garbage-collects the objects made inside it.

    It skips all older objects, since visiting the libraries' would take a second.
    """
    gc.freeze()
    try:
        yield gc.collect
    finally:
        gc.unfreeze()
