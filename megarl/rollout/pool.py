"""Which groups to admit, when to stop, and what to train or carry. Pure: no I/O and no clock.

Every replica's leader has a copy and feeds it the same events, so all take the same decisions.
A group's deadline is the last version at which it may be trained. The pool never admits, or
leaves behind, more groups than the coming steps can train by their deadlines.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from megarl.errors import UserError


class State(IntEnum):
    RUNNING = 0
    PAUSED = 1  # has used up this step's token budget
    ACCEPTED = 2
    DROPPED = 3


Event = tuple[int, State]  # a group's id and its new state


@dataclass
class Entry:
    born: int  # the policy version at which it was admitted
    replica: int
    state: State = State.RUNNING
    capped: bool = False


@dataclass(frozen=True)
class Rules:
    batch_size: int
    in_flight: int
    max_age: int = 0
    refills: int = 0  # how many accepted groups give their place to a new one
    budgeted: bool = False
    max_dropped: int | None = None  # in one step


@dataclass
class Plan:
    stop: bool = False
    start: list[int] = field(default_factory=list)  # groups to begin, or to go on with


class Pool:
    """Each id below `cursor` has been trained, has been dropped, or is in `entries`."""

    def __init__(self, rules: Rules, replicas: int, cursor: int = 0) -> None:
        self.rules, self.replicas, self.cursor = rules, replicas, cursor
        self.entries: dict[int, Entry] = {}  # by id, and so oldest first
        self.trained = self.dropped = 0
        self.version = self.dropped_this_step = 0

    def begin(self, version: int) -> Plan:
        """Open a step. Carried groups go on before any new one starts."""
        self.version, self.dropped_this_step = version, 0
        carried = [i for i, entry in self.entries.items() if entry.state is not State.ACCEPTED]
        for entry in (self.entries[i] for i in carried):
            entry.state = State.RUNNING
            entry.capped = self.rules.budgeted and self._steps_left(entry) > 0
        plan = self.plan()
        return plan if plan.stop else Plan(start=carried + plan.start)

    def record(self, events: Iterable[Event]) -> None:
        for group, state in events:
            self.entries[group].state = state
            if state is State.DROPPED:
                del self.entries[group]
                self.dropped += 1
                self.dropped_this_step += 1

    def plan(self) -> Plan:
        if all(self._count(ids, State.ACCEPTED) >= need for ids, need in self._needs()):
            return Plan(stop=True)
        if self.rules.max_dropped is not None and self.dropped_this_step > self.rules.max_dropped:
            raise self._starved()
        return Plan(start=self._admit() + self._lift_caps())

    def take_batch(self) -> list[int]:
        """Remove the oldest accepted groups. The others are carried."""
        accepted = [i for i, entry in self.entries.items() if entry.state is State.ACCEPTED]
        batch = accepted[: self.rules.batch_size]
        for group in batch:
            del self.entries[group]
        self.trained += len(batch)
        return batch

    def _steps_left(self, entry: Entry) -> int:
        return max(0, entry.born + self.rules.max_age - self.version)

    def _count(self, ids: Iterable[int], *states: State) -> int:
        return sum(self.entries[i].state in states for i in ids)

    def _needs(self) -> Iterator[tuple[list[int], int]]:
        """Sets of groups, and how many of each this step has to train."""
        batch = self.rules.batch_size
        left = {i: self._steps_left(entry) for i, entry in self.entries.items()}
        for steps in sorted(set(left.values())):
            due_by_then = [i for i in left if left[i] <= steps]
            yield due_by_then, min(len(due_by_then) - steps * batch, batch)
        yield list(self.entries), batch

    def _admit(self) -> list[int]:
        rules, accepted = self.rules, self._count(self.entries, State.ACCEPTED)
        if accepted >= rules.batch_size:
            return []  # only due groups are awaited, and new ones would slow them
        occupied = len(self.entries) - min(accepted, rules.refills)
        capacity = (rules.max_age + 1) * rules.batch_size
        count = min(rules.in_flight - occupied, capacity - len(self.entries))
        if count <= 0:
            return []
        running = [0] * self.replicas
        for entry in self.entries.values():
            running[entry.replica] += entry.state is not State.ACCEPTED
        loads = sorted((load, replica) for replica, load in enumerate(running))
        admitted = list(range(self.cursor, self.cursor + count))
        for group in admitted:
            load, replica = loads[0]
            heapq.heapreplace(loads, (load + 1, replica))
            self.entries[group] = Entry(self.version, replica, capped=rules.budgeted)
        self.cursor += count
        return admitted

    def _lift_caps(self) -> list[int]:
        """Wake the oldest paused groups, where the others could not end the step."""
        lifted = []
        for ids, need in self._needs():
            short = need - self._count(ids, State.ACCEPTED, State.RUNNING)
            paused = [i for i in ids if self.entries[i].state is State.PAUSED]
            for group in paused[: max(short, 0)]:
                self.entries[group].state, self.entries[group].capped = State.RUNNING, False
                lifted.append(group)
        return lifted

    def _starved(self) -> UserError:
        accepted = self._count(self.entries, State.ACCEPTED)
        return UserError(
            f"dynamic sampling cannot fill step {self.version + 1}: it dropped "
            f"{self.dropped_this_step} groups whose scores were all equal, and accepted {accepted} "
            f"of the {self.rules.batch_size} needed. Check that the reward varies, or raise "
            "algorithm.max_dropped_batches, or set algorithm.filter_groups=false."
        )
