"""The error that reaches the user as a message instead of a traceback."""

import os
import re
import sys
import time
import traceback
from typing import NoReturn

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """Something that the user can mend. The text names the cause and the mend."""


class SharedUserError(UserError):
    """One that all ranks raise at the same point, so that they can go on together after it."""


def printable(text: str) -> str:
    """Data and models write parts of our messages, and must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def describe(error: BaseException) -> str:
    if isinstance(error, UserError):
        return printable(f"megarl: error: {error}")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return printable(f"megarl: rank {os.environ.get('RANK', '0')} failed:\n{trace}")


def exit_now(code: int, message: str = "") -> NoReturn:
    """Leave without teardown, which would wait for ranks that are stuck in a collective."""
    sys.stdout.flush()
    sys.stderr.write(f"{message}\n" if message else "")
    sys.stderr.flush()
    os._exit(code)


def exit_before_start(error: UserError) -> NoReturn:
    """Report a mistake once per node, although the ranks cannot talk to each other yet."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # The launcher ends this rank when the first one exits. If not, the error is ours alone.
        time.sleep(20)
    exit_now(1, describe(error))
