"""Defines `UserError`, which reaches the user as a message instead of a traceback."""

import errno
import os
import re
import sys
import time
import traceback
from typing import NoReturn

from megarl.utils.secrets import hide_secrets

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """A mistake that the user can fix. Its text names the cause and the fix."""

    def __str__(self) -> str:
        return hide_secrets(super().__str__())


class SharedUserError(UserError):
    """A user's mistake that all ranks raise at the same point, so none hangs in a collective."""


def printable(text: str) -> str:
    """Make a text safe to print: without secrets, and with control characters spelt out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], hide_secrets(text))


def is_full_disk(error: BaseException) -> bool:
    """Tell whether an error says that a disk, or the user's quota on it, has no room left."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def full_disk_error(error: BaseException) -> UserError:
    return UserError(
        f"cannot write, since the disk is full: {error}. Make room in trainer.output_dir (and in "
        "TMPDIR), and run the same command again. It goes on from its newest checkpoint."
    )


def describe(error: BaseException) -> str:
    """Return what to print for an error: a user's mistake as one message, else the traceback."""
    if is_full_disk(error):
        error = full_disk_error(error)
    if isinstance(error, UserError):
        return printable(f"megarl: error: {error}")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return printable(f"megarl: rank {os.environ.get('RANK', '0')} failed:\n{trace}")


def exit_now(code: int, message: str = "") -> NoReturn:
    """End the process without teardown, which could wait for ranks stuck in a collective."""
    sys.stdout.flush()
    sys.stderr.write(f"{message}\n" if message else "")
    sys.stderr.flush()
    os._exit(code)


def exit_before_start(error: UserError) -> NoReturn:
    """Print a user's mistake once per node and exit, before the ranks have been connected."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # The launcher ends this rank when the first one exits. If not, the error is ours alone.
        time.sleep(20)
    exit_now(1, describe(error))
