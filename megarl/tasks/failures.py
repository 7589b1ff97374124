"""Decides when a reward function fails too often to go on."""

import sys
from collections import deque

from megarl.errors import UserError
from megarl.records import Score

_MIN_WINDOW = 32  # so that one bad prompt is not most of what a small replica has seen


class FailureRate:
    """Over one replica's latest samples: a step's worth, or more."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._latest: deque[bool] = deque()
        self._failures = 0
        self._first, self._has_warned = "", False

    def record(self, score: Score, per_step: int) -> None:
        self._latest.append(score.failure is not None)
        self._failures += self._latest[-1]
        while len(self._latest) > max(per_step, _MIN_WINDOW):
            self._failures -= self._latest.popleft()
        if score.failure is None:
            return
        self._first = self._first or score.failure
        if self._failures > self._limit * max(len(self._latest), per_step):
            raise UserError(
                f"reward.function failed on {self._failures} of the last {len(self._latest)} "
                f"samples, which passes reward.max_failure_rate={self._limit:g}. "
                f"The first failure:\n{self._first}"
            )

    def warn_once(self) -> None:
        """Call when a rollout has ended, so that failures below the limit are no mystery."""
        if self._first and not self._has_warned:
            self._has_warned = True
            print(
                f"warning: reward.function failed, which scores 0:\n{self._first}", file=sys.stderr
            )
