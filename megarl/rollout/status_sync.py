"""How the stop signal of partial rollout reaches every replica without pausing any.

No rank sends "stop". In each round the replicas' leaders tell each other which groups have changed
state, by one asynchronous all-reduce that runs while they decode. Each feeds the result to its own
`RolloutScheduler`, so all see `should_stop` after the same round.

A leader's part of a round is its vote: a byte that asks to end the run, and two bits for each group
in flight, which only that group's leader sets.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from megarl.rollout.scheduler import Event, State


@dataclass(frozen=True)
class Result:
    """What all leaders reported in one round."""

    events: list[Event]
    halt: bool  # some rank has been asked to end the run


def encode(events: Sequence[Event], halt: bool, groups: range) -> np.ndarray:
    """One leader's vote, as uint8. Votes combine by bitwise or."""
    vote = np.zeros(2 + len(groups) // 4, np.uint8)
    vote[0] = halt
    for group, state in events:
        byte, place = divmod(groups.index(group), 4)
        vote[1 + byte] |= state << 2 * place
    return vote


def decode(vote: np.ndarray, groups: range) -> Result:
    """Read the combined votes. The events come in the order of their groups."""
    events = [
        (groups[4 * byte + place], State(state))
        for byte in np.flatnonzero(vote[1:]).tolist()
        for place in range(4)
        if (state := int(vote[1 + byte]) >> 2 * place & 3)
    ]
    return Result(events, halt=bool(vote[0]))


class GroupStatusSync:
    """The rounds among the leaders, one at a time: `start`, decode on, then `wait`."""

    def __init__(self, leaders: dist.ProcessGroup) -> None:
        self._leaders = leaders
        self._work: dist.Work | None = None
        self.in_progress = False

    @property
    def is_complete(self) -> bool:
        """Whether `wait` would return at once."""
        return self._work is None or self._work.is_completed()

    def start(self, events: Sequence[Event], halt: bool, groups: range) -> None:
        """Send this leader's vote. All name the same `groups`, as their schedulers are alike."""
        self._vote, self._groups = encode(events, halt, groups), groups
        self.in_progress = True
        if self._leaders.size() > 1:  # gloo's thread would take turns with the engine for nothing
            self._work = dist.all_reduce(
                torch.from_numpy(self._vote), dist.ReduceOp.BOR, self._leaders, async_op=True
            )

    def wait(self) -> Result:
        """Wait for the other leaders' votes."""
        if self._work is not None:
            self._work.wait()
        self._work, self.in_progress = None, False
        return decode(self._vote, self._groups)
