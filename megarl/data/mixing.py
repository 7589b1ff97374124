"""Orders the prompts so that each source has its share in `data.train_weights`."""

import math
from collections.abc import Sequence

import numpy as np


def mixed_order(
    sizes: Sequence[int], weights: Sequence[float], seed: int | None, epoch: int
) -> np.ndarray:
    """Return one epoch's row order for a weighted mix of data sources that have `sizes` rows.

    The indices count through the sources end to end.

    The k-th draw from a source is due at (k + 1/2) / its share, and all draws are taken in that
    order. So every stretch of the stream has the shares, and not only its average. Each source goes
    through all of its rows before it repeats one. An epoch has as many draws as there are rows.
    """
    total = sum(sizes)
    start = epoch * total
    margin = len(sizes)  # a draw's place is at most this far from when it is due
    skipped = 0  # the draws of earlier epochs that are not computed
    due = []
    indices = []
    for source, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        share = weight / sum(weights)
        first = max(math.floor((start - margin) * share) - 1, 0)
        draws = np.arange(first, math.ceil((start + total + margin) * share) + 1)
        passes = range(first // size, draws[-1] // size + 1)
        order = np.concatenate([_order(size, seed, source, number) for number in passes])
        due.append((draws + 0.5) / share)
        indices.append(sum(sizes[:source]) + order[draws - passes[0] * size])
        skipped += first
    merged: np.ndarray = np.concatenate(indices)[np.argsort(np.concatenate(due), kind="stable")]
    return merged[start - skipped :][:total]


def _order(size: int, seed: int | None, source: int, number: int) -> np.ndarray:
    """Return the order in which one data source's rows are drawn in a given pass over them."""
    if seed is None:
        return np.arange(size)
    return np.random.RandomState([seed, number, source]).permutation(size)
