"""Spreads the stop signal of partial rollout to every replica without pausing any.

No rank sends "stop". In each round the leaders (the first rank of each engine replica) tell each
other which groups have changed state, by one asynchronous all-reduce that runs while they decode.
Each feeds the result to its own copy of the scheduler, so all see `should_stop` after the same
round.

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
    """Holds the groups' state changes that all engine replicas reported in one status exchange."""

    events: list[Event]
    halt: bool  # some rank has been asked to end the run


def encode(events: Sequence[Event], halt: bool, spans: Sequence[range]) -> np.ndarray:
    """Encode which rollout groups were accepted, dropped or paused, at two bits for each group.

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
    """Unpack all engine replicas' group state changes, task by task and oldest group first."""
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
    """Exchanges group states among engine replicas, by an all-reduce that overlaps with decoding.

    One round runs at a time: call `start`, go on decoding, and then `wait`.
    """

    def __init__(self, leaders: dist.ProcessGroup) -> None:
        self._leaders = leaders
        self._work: dist.Work | None = None
        self.in_progress = False

    @property
    def is_complete(self) -> bool:
        """Whether all engine replicas have sent their status, so that `wait` would not block."""
        return self._work is None or self._work.is_completed()

    def start(self, events: Sequence[Event], halt: bool, spans: Sequence[range]) -> None:
        """Start the asynchronous all-reduce that tells all engine replicas of this one's groups.

        `spans` has each task's range of group ids in flight, and is the same on all replicas.
        """
        self._message = encode(events, halt, spans)
        self._spans = spans
        self.in_progress = True
        if self._leaders.size() > 1:  # gloo's thread would take turns with the engine for nothing
            self._work = dist.all_reduce(
                torch.from_numpy(self._message), dist.ReduceOp.BOR, self._leaders, async_op=True
            )

    def wait(self) -> Result:
        """Wait until every engine replica has sent its groups' state changes, and return them."""
        if self._work is not None:
            self._work.wait()
        self._work = None
        self.in_progress = False
        return decode(self._message, self._spans)
