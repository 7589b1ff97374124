"""Math-Verify decides here whether two expressions are equal, within a fixed time and memory.

A model can write 9^{9^{9^9}}, and Math-Verify's own limit works on the main thread alone and cannot
stop C code. So each comparison runs in a fork of this process, which the kernel ends.
"""

import dataclasses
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


@functools.lru_cache(maxsize=4096)
def are_equal(answer: str, label: str) -> bool:
    """Tell whether two LaTeX expressions are equal. One that is too costly to compute is not.

    Raises:
        TimeoutError: the comparison got too little processor time to come to a result.
    """
    _warm_up()
    with warnings.catch_warnings(action="ignore"):  # of threads; the child has a time limit
        child = os.fork()
    if child:
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == -signal.SIGALRM:
            raise TimeoutError(f"comparing an answer with its label stalled for {_CLOCK_SECONDS} s")
        return code == 0
    is_equal = False
    try:
        _limit_this_process()
        is_equal = _compare(answer, label)
    finally:
        os._exit(0 if is_equal else 1)


def _limit_this_process() -> None:
    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    signal.alarm(_CLOCK_SECONDS)
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    if hard == resource.RLIM_INFINITY:
        size = psutil.Process().memory_info().vms + _MORE_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (size, hard))


def _compare(answer: str, label: str) -> bool:
    from math_verify import verify

    expected = _parse(label)
    found = _parse(answer)
    if not verify(expected, found, timeout_seconds=None):
        return False
    return "%" in answer + label or _are_close(expected[0], found[0])


def _parse(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    config = LatexExtractionConfig(boxed_match_priority=0)
    # Its removal of units drops any text at the end, and the variables m, s and h too.
    rules = dataclasses.replace(config.normalization_config, units=False)
    config = dataclasses.replace(config, normalization_config=rules)
    return list(parse(f"$\\boxed{{{text}}}$", [config], parsing_timeout=None))


def _are_close(first: Any, second: Any) -> bool:
    """Check the relative error of two numbers, which Math-Verify only rounds to six decimals."""
    sides = [getattr(side, "rhs", side) for side in (first, second)]  # of x = 5
    if not all(getattr(side, "is_number", False) and side.is_finite for side in sides):
        return True
    expected, found = (side.evalf() for side in sides)
    return bool(abs(expected - found) <= _RELATIVE_TOLERANCE * abs(expected))


@functools.cache
def _warm_up() -> None:
    """Import Math-Verify and build its parser's tables once, so that each fork inherits them."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    _compare(r"\frac{\sqrt{8}}{2} + (x+1)^2", r"\sqrt{2} + x^2 + 2x + 1")
    _compare(r"[1, 2\pi) \cup \{3\}", r"y = 0.5")
