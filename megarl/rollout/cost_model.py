"""Fits a linear model of vLLM's time for each decode step, for the rollout simulator."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_ROWS_AT_ONCE = 256  # a factorisation in every step would take 2% of a small model's


class Cost(NamedTuple):
    """Holds an engine step's cost in seconds: a fixed part, and one for each sequence and token."""

    step: float
    sequence: float  # that gets a token
    context_token: float  # that those sequences attend to
    prefill_token: float

    def decode(self, sequences: int, context: float) -> float:
        """Predict the seconds of a decode step, from its batch size and total context tokens."""
        return self.step + self.sequence * sequences + self.context_token * context

    def scaled(self, factor: float) -> "Cost":
        """Scale the engine's cost model so that one sequence stands for `factor` real ones."""
        return Cost(self.step, *(factor * seconds for seconds in self[1:]))


# For runs that must not depend on the clock. Only the proportions matter. The first is rounded
# from SmolLM2-135M on two cores; the second is an estimate for a 7B model, not a measurement.
TYPICAL_CPU_COST = Cost(0.04, 3e-3, 2e-6, 2e-3)
TYPICAL_GPU_COST = Cost(0.01, 1e-4, 2e-8, 2e-5)


def mean_cost(costs: Iterable[Cost | None]) -> Cost:
    """Average the fitted step costs over the replicas whose engines have run."""
    known = [cost for cost in costs if cost and any(cost)] or [Cost(0, 0, 0, 0)]
    return Cost(*(math.fsum(terms) / len(known) for terms in zip(*known, strict=True)))


class StepTimeMeter:
    """Fits a linear cost model to an engine's step times, from running totals of its requests.

    A request is taken to get a token in every step from its first to its last. That overstates
    the context only while vLLM has preempted some.
    """

    def __init__(self) -> None:
        self._prompts: dict[str, int] = {}  # lengths of the requests that await their first token
        self._offsets: dict[str, int] = {}  # of the others: a request's length less `_steps`
        self._steps = 0
        self._offset_total = 0
        # The prefilled tokens and the time since the last step that delivered tokens.
        self._prefill = 0
        self._seconds = 0.0
        # R of X = QR, where a row of X is a step's four counts and its time. R has the same
        # least-squares fit as X, and does not grow.
        self._factor = np.zeros((5, 5))
        self._rows: list[list[float]] = []  # those that R does not have yet

    def add(self, request: str, prompt_length: int) -> None:
        """Note that a request with a prompt of this length has entered the engine."""
        self._prompts[request] = prompt_length

    def start(self, request: str, cached_tokens: int) -> None:
        """Note that a request gets its first token in the engine step that is recorded next.

        Only the first call for a request counts.
        """
        length = self._prompts.pop(request, None)
        if length is not None:
            self._prefill += length - cached_tokens
            self._offsets[request] = length - self._steps
            self._offset_total += self._offsets[request]

    def remove(self, request: str) -> None:
        """Forget a request that has ended or been aborted."""
        self._prompts.pop(request, None)
        self._offset_total -= self._offsets.pop(request, 0)

    def record(self, sequences: int, seconds: float) -> None:
        """Fit the cost model to one more step, in which `sequences` requests got a token."""
        self._seconds += seconds
        if sequences == 0:  # it launched a batch or prefilled a chunk, which a later step delivers
            return
        self._steps += 1
        context = self._offset_total + self._steps * len(self._offsets)
        self._rows.append([1, sequences, context, self._prefill, self._seconds])
        if len(self._rows) == _ROWS_AT_ONCE:
            self._factorise()
        self._prefill = 0
        self._seconds = 0.0

    def cost(self) -> Cost:
        """Return the least-squares fit to all engine steps so far, with no term below zero."""
        from scipy.optimize import nnls  # slow to import, and needless without a rollout

        self._factorise()
        fit, _ = nnls(self._factor[:, :4], self._factor[:, 4])
        return Cost(*fit.tolist())

    def _factorise(self) -> None:
        self._factor = np.asarray(np.linalg.qr(np.vstack([self._factor, *self._rows]), mode="r"))
        self._rows = []
