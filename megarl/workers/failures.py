"""A run ends when a reward or an environment fails too often, with the causes in the message."""

import sys
from collections import Counter, deque

from megarl.utils.errors import UserError, printable

_CAUSES_SHOWN = 3
_MIN_WINDOW = 32  # so that one bad prompt is not most of what a small replica has seen


class FailureRate:
    """Tracks the failure rate of the latest calls to a user's reward or environment on a replica.

    Args:
        key: the config key that names the code.
        outcome: what a failure leads to, as the end of the sentence "KEY failed, which ...".
        limit: the largest share of failures that the run goes on with.
        limit_key: the config key of that limit.
    """

    def __init__(self, key: str, outcome: str, limit: float, limit_key: str) -> None:
        self._key = key
        self._outcome = outcome
        self._limit = limit
        self._limit_key = limit_key
        self._latest: deque[str | None] = deque()  # each call's failure
        self._failures = 0
        self._first = ""
        self._has_warned = False

    def record(self, failure: str | None, per_step: int) -> None:
        """Count one call of user code, and raise a UserError if the failure rate passes its limit.

        Args:
            failure: why the call failed, or None if it did not.
            per_step: the calls in one step. The window holds that many, and at least 32.
        """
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
        """List the commonest causes of failure among the latest calls of user code."""
        counts = Counter(filter(None, reversed(self._latest)))
        return "\n\n".join(f"{n} x {text}" for text, n in counts.most_common(_CAUSES_SHOWN))

    def warn_once(self) -> None:
        """Print the run's first failure, once, so that failures below the limit are no mystery."""
        if self._first and not self._has_warned:
            self._has_warned = True
            print(
                f"warning: {self._key} failed, which {self._outcome}:\n{printable(self._first)}",
                file=sys.stderr,
            )
