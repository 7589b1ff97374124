"""One asynchronous all-reduce among the replicas' leaders, kept open while they decode.

A vote has two bits for each group in the pool, which only that group's leader sets.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from megarl.rollout.scheduler import Event, State


@dataclass(frozen=True)
class Result:
    events: list[Event]
    halt: bool  # some rank has been asked to end the run


def encode(events: Sequence[Event], halt: bool, groups: range) -> np.ndarray:
    vote = np.zeros(2 + len(groups) // 4, np.uint8)
    vote[0] = halt
    for group, state in events:
        byte, place = divmod(groups.index(group), 4)
        vote[1 + byte] |= state << 2 * place
    return vote


def decode(vote: np.ndarray, groups: range) -> Result:
    events = [
        (groups[4 * byte + place], State(state))
        for byte in np.flatnonzero(vote[1:]).tolist()
        for place in range(4)
        if (state := int(vote[1 + byte]) >> 2 * place & 3)
    ]
    return Result(events, halt=bool(vote[0]))


class GroupStatusSync:
    def __init__(self, leaders: dist.ProcessGroup) -> None:
        self._leaders = leaders
        self._work: dist.Work | None = None
        self.is_open = False

    @property
    def is_complete(self) -> bool:
        return self._work is None or self._work.is_completed()

    def cast(self, events: Sequence[Event], halt: bool, groups: range) -> None:
        """All leaders name the same `groups`, since their pools are alike between two counts."""
        self._vote, self._groups = encode(events, halt, groups), groups
        self.is_open = True
        if self._leaders.size() > 1:  # gloo's thread would take turns with the engine for nothing
            self._work = dist.all_reduce(
                torch.from_numpy(self._vote), dist.ReduceOp.BOR, self._leaders, async_op=True
            )

    def count(self) -> Result:
        """Wait for the other leaders' votes."""
        if self._work is not None:
            self._work.wait()
        self._work, self.is_open = None, False
        return decode(self._vote, self._groups)
