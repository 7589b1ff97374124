"""Asks math-verify whether two expressions are equal, within a fixed time and memory.

A model can write 9^{9^{9^9}}, and math-verify's own limit works on the main thread alone and cannot
stop C code. So each comparison runs in a fork of this process, which the kernel ends.
"""

import functools
import logging
import os
import resource
import signal
import warnings
from typing import Any

import psutil

CPU_SECONDS = 2  # not the clock's, so that a busy machine gives the same score
_CLOCK_SECONDS = 20
_MORE_MEMORY = 2**30
_RELATIVE_TOLERANCE = 1e-4


def _compare(answer: str, label: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    theirs, ours = (
        parse(
            f"$\\boxed{{{text}}}$",
            [LatexExtractionConfig(boxed_match_priority=0)],
            parsing_timeout=None,
        )
        for text in (label, answer)
    )
    if not verify(theirs, ours, timeout_seconds=None):
        return False
    return "%" in answer + label or _are_close(theirs[0], ours[0])


def _are_close(first: Any, second: Any) -> bool:
    """math-verify rounds to six decimals, which makes all small numbers equal."""
    first, second = (getattr(side, "rhs", side) for side in (first, second))  # of x = 5
    if all(getattr(side, "is_number", False) and side.is_finite for side in (first, second)):
        first, second = first.evalf(), second.evalf()
        return bool(abs(first - second) <= _RELATIVE_TOLERANCE * abs(first))
    return True


@functools.cache
def _warm_up() -> None:
    """Forks inherit the imports and the parser's tables, which take seconds to build."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    _compare(r"\frac{\sqrt{8}}{2} + (x+1)^2", r"\sqrt{2} + x^2 + 2x + 1")
    _compare(r"[1, 2\pi) \cup \{3\}", r"y = 0.5")


@functools.lru_cache(maxsize=4096)
def are_equal(answer: str, label: str) -> bool:
    _warm_up()
    with warnings.catch_warnings(action="ignore"):  # of threads; the child has a time limit
        child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] == 0
    is_equal = False
    try:
        for number in (signal.SIGPROF, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        signal.alarm(_CLOCK_SECONDS)
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        if hard == resource.RLIM_INFINITY:
            size = psutil.Process().memory_info().vms + _MORE_MEMORY
            resource.setrlimit(resource.RLIMIT_AS, (size, hard))
        is_equal = _compare(answer, label)
    finally:
        os._exit(not is_equal)
