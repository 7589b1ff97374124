"""One asynchronous all-gather among the replicas' leaders, kept open while they decode."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from megarl.rollout.pool import Event, State

EVENTS_PER_VOTE = 15  # further ones wait for the next round
_BLANK = -1


@dataclass(frozen=True)
class Result:
    events: list[Event]
    halt: bool  # some rank has been asked to end the run


class Ballot:
    def __init__(self, leaders: dist.ProcessGroup) -> None:
        self._leaders = leaders
        self._votes = torch.empty(leaders.size(), 1 + EVENTS_PER_VOTE, dtype=torch.int64)
        self._work: dist.Work | None = None

    @property
    def is_open(self) -> bool:
        return self._work is not None

    @property
    def is_complete(self) -> bool:
        return self._work is not None and (self._leaders.size() == 1 or self._work.is_completed())

    def cast(self, events: Sequence[Event], halt: bool) -> None:
        coded = [group * len(State) + state for group, state in events]
        vote = torch.tensor([halt, *coded] + [_BLANK] * (EVENTS_PER_VOTE - len(coded)))
        self._work = dist.all_gather_into_tensor(
            self._votes.view(-1), vote, self._leaders, async_op=True
        )

    def count(self) -> Result:
        """Wait for the other leaders' votes."""
        assert self._work is not None
        self._work.wait()
        self._work = None
        coded = self._votes[:, 1:]
        pairs = (divmod(code, len(State)) for code in coded[coded != _BLANK].tolist())
        return Result([(g, State(s)) for g, s in pairs], halt=bool(self._votes[:, 0].any()))
