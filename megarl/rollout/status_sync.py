"""Spreads the stop signal of partial rollout to every replica without pausing any.

No rank sends "stop". In each round the leaders (the first rank of each engine replica) tell each
other which groups have changed state, by one asynchronous all-reduce that runs while they decode.
Each feeds the result to its own copy of the scheduler, so all see `should_stop` after the same
round.

A leader's message has one byte that asks to end the run, two bits for each group in flight, which
only that group's leader sets, and two bytes for each replica, in which its leader says how many
more groups it has room for.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from megarl.rollout.scheduler import Event, State

_GROUPS_PER_BYTE = 4
_ROOM = np.dtype("<i2")
MOST_ROOM = int(np.iinfo(_ROOM).max)


@dataclass(frozen=True)
class Result:
    """Holds the groups' state changes that all engine replicas reported in one status exchange."""

    events: list[Event]
    halt: bool  # some rank has been asked to end the run
    rooms: tuple[int, ...] = ()  # of each replica, in groups; negative if it has some to give away


def encode(
    events: Sequence[Event], halt: bool, spans: Sequence[range], rooms: Sequence[int] = ()
) -> np.ndarray:
    """Encode which rollout groups were accepted, dropped or paused, at two bits for each group.

    `spans` has, for each task, a range of ids that covers its groups in flight. In `rooms` a leader
    leaves all replicas but its own at 0.
    """
    message = np.zeros(_bytes_before_rooms(spans), np.uint8)
    message[0] = halt
    for group, state in events:
        task = group % len(spans)
        index = sum(map(len, spans[:task])) + spans[task].index(group)
        byte, place = divmod(index, _GROUPS_PER_BYTE)
        message[1 + byte] |= state << 2 * place
    return np.concatenate([message, np.array(rooms, _ROOM).view(np.uint8)])


def decode(message: np.ndarray, spans: Sequence[range]) -> Result:
    """Unpack all engine replicas' group state changes, task by task and oldest group first."""
    events = []
    end = _bytes_before_rooms(spans)
    for byte in np.flatnonzero(message[1:end]).tolist():
        for place in range(_GROUPS_PER_BYTE):
            state = int(message[1 + byte]) >> 2 * place & 3
            if state:
                events.append((_group_at(_GROUPS_PER_BYTE * byte + place, spans), State(state)))
    rooms = np.frombuffer(message[end:].tobytes(), _ROOM)
    return Result(events, halt=bool(message[0]), rooms=tuple(rooms.tolist()))


def _bytes_before_rooms(spans: Sequence[range]) -> int:
    return 2 + sum(map(len, spans)) // _GROUPS_PER_BYTE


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

    def start(self, events: Sequence[Event], halt: bool, spans: Sequence[range], room: int) -> None:
        """Start the asynchronous all-reduce that tells all engine replicas of this one's groups.

        `spans` has each task's range of group ids in flight, and is the same on all replicas.
        """
        self.in_progress = True
        if self._leaders.size() == 1:  # there is nobody to tell
            in_order = sorted(events, key=lambda event: (event[0] % len(spans), event[0]))
            self._result = Result(in_order, halt, (room,))
            return
        rooms = [0] * self._leaders.size()
        rooms[self._leaders.rank()] = max(min(room, MOST_ROOM), -MOST_ROOM)
        self._message = encode(events, halt, spans, rooms)
        self._spans = spans
        self._work = dist.all_reduce(
            torch.from_numpy(self._message), dist.ReduceOp.BOR, self._leaders, async_op=True
        )

    def wait(self) -> Result:
        """Wait until every engine replica has sent its groups' state changes, and return them."""
        if self._work is not None:
            self._work.wait()
            self._result = decode(self._message, self._spans)
        self._work = None
        self.in_progress = False
        return self._result
