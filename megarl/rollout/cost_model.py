"""Fits the time of an engine step to what it did, for the simulator."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Cost(NamedTuple):
    """In seconds."""

    step: float
    sequence: float
    context_token: float
    prefill_token: float


class StepTimeMeter:
    def __init__(self) -> None:
        self._waiting: dict[str, int] = {}  # lengths, by request
        self._running: dict[str, int] = {}
        self._products = np.zeros((5, 5))  # of the four counts and the seconds

    def add(self, request: str, length: int) -> None:
        self._waiting[request] = length

    def drop(self, requests: Iterable[str]) -> None:
        for request in requests:
            self._waiting.pop(request, None)
            self._running.pop(request, None)

    def record(self, cached_tokens: dict[str, int], seconds: float) -> None:
        """One step, in which these requests got a token."""
        prefill = context = 0
        for request, cached in cached_tokens.items():
            if request in self._waiting:
                self._running[request] = self._waiting.pop(request)
                prefill += self._running[request] - cached
            self._running[request] += 1
            context += self._running[request]
        row = np.array([1, len(cached_tokens), context, prefill, seconds])
        self._products += np.outer(row, row)

    def cost(self) -> Cost:
        """Least squares without negative terms, by trying each choice of terms."""
        left, right = self._products[:4, :4], self._products[:4, 4]
        best = np.zeros(4)
        for terms in itertools.product([0, 1], repeat=4):
            scale = terms / np.sqrt(left.diagonal().clip(min=1))
            fit = scale * np.linalg.lstsq(left * np.outer(scale, scale), right * scale)[0]
            if (fit >= 0).all() and fit @ right > best @ right:
                best = fit
        return Cost(*best.tolist())
