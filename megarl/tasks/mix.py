"""Divides each batch among a run's tasks, and numbers their groups."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction


def group_id(task: int, position: int, tasks: int) -> int:
    """Return the run-wide id of the group that answers the prompt at a position of a task's data.

    Ids seed the samples. In a run with one task the id is the position itself.
    """
    return position * tasks + task


def batch_shares(
    weights: Sequence[float], trained: Sequence[int], batch_size: int
) -> Iterator[list[int]]:
    """Yield, for this step and each later one, how many groups every task adds to the batch.

    A task gets its exact share of a batch, rounded down or up. The slots that are left after
    rounding down go to the tasks that would soonest fall a whole group behind, as in proportionate
    fair scheduling (Baruah et al., 1996). So shares hold in each step and over the whole run.

    Args:
        weights: one number above 0 for each task.
        trained: the groups of each task that earlier steps have trained.
        batch_size: the groups in a step, over all tasks.
    """
    exact = [Fraction(weight).limit_denominator(10**9) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    counts = list(trained)
    while True:
        sizes = _next_batch(shares, counts, batch_size)
        counts = [count + size for count, size in zip(counts, sizes, strict=True)]
        yield sizes


def _next_batch(shares: list[Fraction], counts: list[int], batch_size: int) -> list[int]:
    total = sum(counts) + batch_size
    sizes = [math.floor(share * batch_size) for share in shares]

    def urgency(task: int) -> tuple[bool, Fraction]:
        owed = shares[task] * total - counts[task] - sizes[task]
        growth = shares[task] * batch_size - sizes[task]  # of what it is owed, in each step
        return owed <= 0, (1 - owed) / growth

    rounded = [task for task, size in enumerate(sizes) if size < shares[task] * batch_size]
    for task in sorted(rounded, key=urgency)[: batch_size - sum(sizes)]:
        sizes[task] += 1
    return sizes
