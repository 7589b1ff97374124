"""Estimates how likely an episode is to go on, from the lengths of earlier ones."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

# By task, the sampled tokens of the latest episodes of earlier rollouts.
LengthHistory = dict[str, list[int]]

_REMEMBERED = 512  # episodes of a task
_FROM_A_ROLLOUT = 256
# The edges of bins of sampled tokens. Each bin is a tenth wider than the one before.
_EDGES = 32 * (1.1 ** np.arange(160) - 1)


def remember(history: LengthHistory, task: str, lengths: Sequence[int]) -> None:
    """Add a rollout's lengths to a task's history. Of many, an evenly spaced part is taken."""
    stride = max(math.ceil(len(lengths) / _FROM_A_ROLLOUT), 1)
    history[task] = [*history.get(task, ()), *lengths[::stride]][-_REMEMBERED:]


class Survival:
    """Estimates the share of one task's episodes that reach each length, with a life table.

    This is the estimator of Kaplan and Meier (1958) on bins. Unfinished episodes count as far as
    they have come, since the finished ones alone are too short.

    Args:
        limit: the most tokens that an episode may sample.
    """

    def __init__(self, limit: int) -> None:
        self._ended = np.zeros(len(_EDGES) - 1)
        # One made-up episode, whose length has a long tail, speaks where no real one has been.
        self._prior = np.diff(_EDGES) / (_EDGES[1:] + limit / 4)

    def add(self, lengths: Iterable[int]) -> None:
        """Count episodes that have ended after sampling so many tokens."""
        self._ended += _binned(np.fromiter(lengths, int))

    def going_on(self, sampled: np.ndarray, more: np.ndarray) -> np.ndarray:
        """Return the chances that the unfinished episodes sample more tokens, [episodes, times].

        Args:
            sampled: [episodes], their tokens so far.
            more: [times], the numbers of further tokens.
        """
        unfinished = _binned(sampled)
        reached = (self._ended + unfinished)[::-1].cumsum()[::-1]
        ending = (self._ended + self._prior) / (reached - unfinished / 2 + 1)
        log_share = np.concatenate([[0], np.log1p(-ending).cumsum()])
        now = np.interp(sampled, _EDGES, log_share)
        later = np.interp(sampled[:, None] + more, _EDGES, log_share)
        return np.asarray(np.exp(later - now[:, None]))


class LengthMoments:
    """Keeps the mean and the standard deviation of lengths. Both are 0 before the first."""

    def __init__(self) -> None:
        self._count = 0
        self._total = 0
        self._squares = 0

    def add(self, lengths: Sequence[int]) -> None:
        self._count += len(lengths)
        self._total += sum(lengths)
        self._squares += sum(length * length for length in lengths)

    @property
    def mean(self) -> float:
        return self._total / max(self._count, 1)

    @property
    def deviation(self) -> float:
        return math.sqrt(self._count * self._squares - self._total**2) / max(self._count, 1)


def _binned(lengths: np.ndarray) -> np.ndarray:
    return np.bincount(_EDGES.searchsorted(lengths, "right") - 1, minlength=len(_EDGES) - 1)
