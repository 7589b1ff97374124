"""Decides which checkpoint a run holds on to, and which recorded steps it removes."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

STEPS_KEPT_FOR_READING = 10  # the most unusual, whose tokens stay although their checkpoint goes


def base_of(step: int, checkpoints: Iterable[int], start: int = 0) -> int:
    """Return the step from which a replay of `step` begins: a checkpoint's, or the run's start."""
    return max((saved for saved in checkpoints if saved < step), default=start)


@dataclass(frozen=True)
class Retention:
    """Describes what a run has on disk, as far as that decides which steps' updates it needs.

    Attributes:
        checkpoints: the steps of its checkpoints, oldest first.
        keep: `trainer.keep_checkpoints`.
        held: the unusual steps that must stay ready for a replay.
        readable: further unusual steps, whose tokens are worth reading.
    """

    checkpoints: list[int]
    keep: int
    held: Collection[int]
    readable: Collection[int]

    @property
    def held_checkpoints(self) -> set[int]:
        return {base_of(step, self.checkpoints) for step in self.held}

    def need_for(self, step: int) -> int:
        """Rank how much a step's updates are needed, from 0 for not at all to 4."""
        if any(base_of(held, self.checkpoints) < step <= held for held in self.held):
            return 4
        if step > max(self.checkpoints, default=0):  # the next unusual step will need it
            return 3
        if step in self.readable:
            return 2
        # Until there are enough checkpoints, the model that the run began with counts as one.
        is_full = 0 < self.keep <= len(self.checkpoints)
        return 0 if is_full and step <= self.checkpoints[-self.keep] else 1

    def to_remove(self, sizes: Mapping[int, int], room: float) -> list[int]:
        """Choose the steps whose updates go: the needless, and more until the rest fits `room`.

        Args:
            sizes: the bytes of each recorded step.
        """
        total = sum(sizes.values())
        removed = []
        for need, step in sorted((self.need_for(step), step) for step in sizes):
            if need and total <= room:
                break
            removed.append(step)
            total -= sizes[step]
        return removed
