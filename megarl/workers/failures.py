"""Decides when a reward or an environment fails too often to go on."""

import sys
from collections import Counter, deque

from megarl.utils.errors import UserError, printable

_CAUSES_SHOWN = 3
_MIN_WINDOW = 32  # so that one bad prompt is not most of what a small replica has seen


class FailureRate:
    """Over one replica's latest calls: a step's worth, or more."""

    def __init__(self, key: str, outcome: str, limit: float, limit_key: str) -> None:
        self._key, self._outcome, self._limit, self._limit_key = key, outcome, limit, limit_key
        self._latest: deque[str | None] = deque()  # each call's failure
        self._failures = 0
        self._first, self._has_warned = "", False

    def record(self, failure: str | None, per_step: int) -> None:
        self._latest.append(failure)
        self._failures += failure is not None
        while len(self._latest) > max(per_step, _MIN_WINDOW):
            self._failures -= self._latest.popleft() is not None
        if failure is None:
            return
        self._first = self._first or failure
        if self._failures > self._limit * max(len(self._latest), per_step):
            raise UserError(
                f"{self._key} failed on {self._failures} of the last {len(self._latest)} "
                f"calls, which passes {self._limit_key}={self._limit:g}. "
                f"Their commonest causes:\n{self._causes()}"
            )

    def _causes(self) -> str:
        """Those of the window alone, latest first among equals: earlier ones may be long over."""
        counts = Counter(filter(None, reversed(self._latest)))
        return "\n\n".join(f"{n} x {text}" for text, n in counts.most_common(_CAUSES_SHOWN))

    def warn_once(self) -> None:
        """Call when a rollout has ended, so that failures below the limit are no mystery."""
        if self._first and not self._has_warned:
            self._has_warned = True
            print(
                f"warning: {self._key} failed, which {self._outcome}:\n{printable(self._first)}",
                file=sys.stderr,
            )
