"""Spreads the stop signal of partial rollout to every replica without pausing any.

No rank sends "stop". In each round the replicas' leaders tell each other which groups have changed
state, by one asynchronous all-reduce that runs while they decode. Each feeds the result to its own
copy of the scheduler, so all see `should_stop` after the same round.

A leader's message has one byte that asks to end the run, and two bits for each group in flight,
which only that group's leader sets.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from megarl.rollout.scheduler import Event, State

_GROUPS_PER_BYTE = 4


@dataclass(frozen=True)
class Result:
    """The news that all leaders together reported in one round of the status sync."""

    events: list[Event]
    halt: bool  # some rank has been asked to end the run


def encode(events: Sequence[Event], halt: bool, spans: Sequence[range]) -> np.ndarray:
    """Pack one leader's news into a uint8 array. Such arrays are combined by bitwise or.

    `spans` has, for each task, a range of ids that covers its groups in flight.
    """
    message = np.zeros(2 + sum(map(len, spans)) // _GROUPS_PER_BYTE, np.uint8)
    message[0] = halt
    for group, state in events:
        task = group % len(spans)
        index = sum(map(len, spans[:task])) + spans[task].index(group)
        byte, place = divmod(index, _GROUPS_PER_BYTE)
        message[1 + byte] |= state << 2 * place
    return message


def decode(message: np.ndarray, spans: Sequence[range]) -> Result:
    """Unpack the leaders' combined news. The events come task by task, oldest group first."""
    events = []
    for byte in np.flatnonzero(message[1:]).tolist():
        for place in range(_GROUPS_PER_BYTE):
            state = int(message[1 + byte]) >> 2 * place & 3
            if state:
                events.append((_group_at(_GROUPS_PER_BYTE * byte + place, spans), State(state)))
    return Result(events, halt=bool(message[0]))


def _group_at(index: int, spans: Sequence[range]) -> int:
    for span in spans[:-1]:
        if index < len(span):
            return span[index]
        index -= len(span)
    return spans[-1][index]


class GroupStatusSync:
    """Runs the rounds among the replicas' leaders, one at a time: `start`, decode on, `wait`."""

    def __init__(self, leaders: dist.ProcessGroup) -> None:
        self._leaders = leaders
        self._work: dist.Work | None = None
        self.in_progress = False

    @property
    def is_complete(self) -> bool:
        """Whether all leaders have reported in this round, so that `wait` would return at once."""
        return self._work is None or self._work.is_completed()

    def start(self, events: Sequence[Event], halt: bool, spans: Sequence[range]) -> None:
        """Send this leader's news. All leaders name the same `spans`, as their schedulers agree."""
        self._message = encode(events, halt, spans)
        self._spans = spans
        self.in_progress = True
        if self._leaders.size() > 1:  # gloo's thread would take turns with the engine for nothing
            self._work = dist.all_reduce(
                torch.from_numpy(self._message), dist.ReduceOp.BOR, self._leaders, async_op=True
            )

    def wait(self) -> Result:
        """Wait until every leader has reported in this round, and return what they reported."""
        if self._work is not None:
            self._work.wait()
        self._work = None
        self.in_progress = False
        return decode(self._message, self._spans)
