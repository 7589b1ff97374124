"""A keeper is the parent of a worker process, and ends every process that users' code starts.

Its standard input is a pipe from the rank. A byte there kills the worker at once. The pipe's end,
which also comes when the rank is killed, leaves the worker some seconds to finish.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from typing import NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_KILLING_S = 5  # a child under another user cannot be killed
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def fork_worker(grace_s: float) -> None:
    """Fork into a keeper and a worker. The call returns only in the worker.

    Args:
        grace_s: how long the worker may still run after its rank has closed the pipe.
    """
    # SLURM signals every process of a job, and the rank needs its rewards until it has saved.
    # Programs that the worker starts would inherit SIG_IGN, but not a handler.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    _prctl(_SET_CHILD_SUBREAPER, 1)  # orphans become our children, even in a session of their own
    worker = os.fork()
    if worker:
        _keep(worker, grace_s)
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # A fork, as in multiprocessing.Pool, does inherit handlers. Signals wait until they are gone.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        after_in_parent=_unblock_signals,
        after_in_child=_obey_signals,
    )


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _obey_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    _unblock_signals()


def _keep(worker: int, grace_s: float) -> NoReturn:
    """Wait until the worker ends, kill what it has left running, and exit with its exit code."""

    def kill_when_told() -> None:
        time.sleep(0 if os.read(0, 1) else grace_s)
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    threading.Thread(target=kill_when_told, daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    with contextlib.suppress(ChildProcessError):  # none is left
        deadline = time.monotonic() + _KILLING_S
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                _kill_descendants()
    code = os.waitstatus_to_exitcode(ended[1])
    os._exit(code if code >= 0 else 128 - code)


def _kill_descendants() -> None:
    import psutil

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
    time.sleep(0.005)
