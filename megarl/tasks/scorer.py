"""Runs the reward function beside decoding, in processes that can be killed."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from megarl.config import RewardConfig
from megarl.errors import UserError
from megarl.records import Score
from megarl.tasks.failures import FailureRate

_COMMAND = [sys.executable, "-P", "-m", "megarl.tasks.reward_worker"]
_IMPORT_TIMEOUT_S = 600


class _Worker:
    def __init__(self, reference: str) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.process = subprocess.Popen(
            [*_COMMAND, str(theirs.fileno()), reference],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        theirs.close()
        if problem := self._receive(_IMPORT_TIMEOUT_S):
            self.kill()
            named = problem.startswith("reward.function")
            raise UserError(problem if named else f"reward.function: importing failed: {problem}")

    def call(self, arguments: dict[str, Any], timeout_s: float) -> Any:
        with contextlib.suppress(OSError):  # it has died, which `_receive` reports
            self.connection.send(arguments)
        return self._receive(timeout_s)

    def _receive(self, timeout_s: float) -> Any:
        try:
            if self.connection.poll(timeout_s):
                return self.connection.recv()
        except (EOFError, OSError):
            return f"its process ended with exit code {self.kill(grace_s=1)}"
        self.kill()
        return f"it gave no answer within {timeout_s:g} s (reward.timeout_s)"

    def kill(self, grace_s: float = 0) -> int:
        try:
            self.process.wait(grace_s)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.connection.close()
        return self.process.wait()


class Scorer:
    """Each thread of a small pool owns one worker process, and replaces it when it is lost."""

    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.failure_rate = FailureRate(config.max_failure_rate)
        self.seconds = 0.0  # spent in the reward function, over all workers
        self._threads = ThreadPoolExecutor(config.workers, thread_name_prefix="reward")
        self._workers: dict[int, _Worker] = {}
        self._lock = threading.Lock()

    def check(self) -> None:
        """Raise now if the function cannot be loaded."""
        self._threads.submit(self._worker).result()

    def submit(self, **arguments: Any) -> Future[Score]:
        return self._threads.submit(self._score, arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.process.kill()
            worker.process.wait()

    def _worker(self) -> _Worker:
        worker = self._workers.get(threading.get_ident())
        if worker is None or worker.connection.closed:
            worker = self._workers[threading.get_ident()] = _Worker(self.config.function)
        return worker

    def _score(self, arguments: dict[str, Any]) -> Score:
        worker = self._worker()
        start = time.perf_counter()
        reply = worker.call(arguments, self.config.timeout_s)
        with self._lock:
            self.seconds += time.perf_counter() - start
        if isinstance(reply, str):
            return Score(0.0, failure=reply)
        return Score(reply.pop("score"), reply)
