"""Schedules partial rollout: which groups start, when to stop, and what to train or carry over.

The code is pure: it has no I/O and no clock. The first rank of every engine replica has a copy and
feeds it the same events, so all take the same decisions. `RolloutScheduler.should_stop` is the stop
signal of partial rollout. A run has one scheduler for each task, which task_scheduler.py joins.

A group is due at the last policy version at which it may be trained. The scheduler never admits, or
leaves behind, more groups than the coming steps can train by the time they are due.

A group is admitted only when some replica has room for it. Until then it is waiting: it has no
record, belongs to no replica, and does not age.
"""

import copy
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from megarl.config import PartialConfig
from megarl.utils.errors import UserError


class State(IntEnum):
    """The states that a group goes through in a rollout."""

    RUNNING = 0
    PAUSED = 1  # has used up this step's token budget
    ACCEPTED = 2  # finished and scored: ready to be trained
    DROPPED = 3  # by dynamic sampling, since all its scores are equal


Event = tuple[int, State]  # a group's id and its new state


@dataclass
class Entry:
    """The scheduler's record of a group that it has admitted, and not yet trained or dropped."""

    start_version: int  # the policy version at which it was admitted
    replica: int
    state: State = State.RUNNING
    capped: bool = False  # its episodes pause at this step's token budget


@dataclass(frozen=True)
class SchedulerRules:
    """The limits of one step's rollout, all counted in groups."""

    batch_size: int
    in_flight: int  # admitted at once; above `batch_size` when oversampling
    max_age: int = 0  # policy versions from a group's admission until it is due
    refills: int = 0  # how many accepted groups free their in-flight slot for a new one
    budgeted: bool = False  # groups that are not due have a token budget for each step
    max_dropped: int | None = None  # in one step
    later_batches: tuple[int, ...] | None = None  # the next `max_age` sizes, if they differ

    def room_in(self, steps: int) -> int:
        """Return how many groups fit in the `steps` training batches after the current one."""
        if self.later_batches is None:
            return steps * self.batch_size
        return sum(self.later_batches[:steps])


def training_rules(
    batch_size: int, partial: PartialConfig, max_dropped_batches: int | None = None
) -> SchedulerRules:
    """Translate the settings of `rollout.partial` into the rollout scheduler's limits.

    With `max_dropped_batches`, groups whose scores are all equal are dropped and replaced. For
    `oversample=auto` the result is the widest rules that the tuner may choose.
    """
    max_age = 0 if partial.mode == "none" else partial.max_age
    oversample = partial.oversample
    if oversample == "auto":  # at the same stale share, refills are no faster than oversampling
        oversample = max_age + 1
        refills = 0
    elif partial.mode == "budget":  # refills would leave a step without a bound
        refills = 0
    elif partial.keep_kv:
        refills = batch_size
    else:  # a refill keeps the engine full, but what is unfinished at the stop costs a new prefill
        refills = batch_size // 4
    return SchedulerRules(
        batch_size,
        # Rounded first, since 1.1 x 10 is a little over 11 in floating point.
        in_flight=math.ceil(round(oversample * batch_size, 6)) if max_age else batch_size,
        max_age=max_age,
        refills=refills,
        budgeted=partial.mode == "budget" and max_age > 0,
        max_dropped=max_dropped_batches and max_dropped_batches * batch_size,
    )


@dataclass
class Plan:
    """The scheduler's instruction to the replicas: stop the rollout, or start these groups."""

    stop: bool = False  # the stop signal: end the rollout, and carry what is unfinished
    start: list[int] = field(default_factory=list)  # groups to begin, or to go on with


def _no_group(group: int) -> bool:
    return False


class RolloutScheduler:
    """Decides which of one task's groups run on which replica, and when it has enough of them.

    A step is `begin`, then `record` and `plan` until a plan says stop, then `take_batch`. Each of
    the task's ids below `cursor` has been trained, dropped or skipped, or is in `entries`.

    Args:
        cursor: the id of the task's next group.
        stride: the distance between two of the task's ids, which is the number of tasks.
    """

    def __init__(
        self, rules: SchedulerRules, replicas: int, cursor: int = 0, stride: int = 1
    ) -> None:
        self.rules = rules
        self.replicas = replicas
        self.cursor = cursor
        self.stride = stride
        self.entries: dict[int, Entry] = {}  # by id, and so oldest first
        self.trained = 0
        self.dropped = 0
        self.version = 0
        self.dropped_this_step = 0
        self.skipped_this_step = 0
        self.skips: Callable[[int], bool] = _no_group  # ids that are never admitted
        self.task_name: str | None = None  # for messages, in a run with several tasks

    def copy(self) -> "RolloutScheduler":
        """Copy the scheduler between steps, so that an interrupted rollout can be rolled back."""
        other = copy.copy(self)
        other.entries = {group: copy.copy(entry) for group, entry in self.entries.items()}
        return other

    @property
    def span(self) -> range:
        """A range of group ids that covers all started groups not yet trained or dropped."""
        return range(next(iter(self.entries), self.cursor), self.cursor, self.stride)

    @property
    def waiting(self) -> int:
        """The number of new groups that the rules would admit now, if replicas had room."""
        rules = self.rules
        accepted = self._count(rules.max_age, State.ACCEPTED)
        if accepted >= rules.batch_size:
            return 0  # only due groups are awaited, and new ones would slow them
        occupied = len(self.entries) - min(accepted, rules.refills)
        capacity = rules.batch_size + rules.room_in(rules.max_age)
        return max(min(rules.in_flight - occupied, capacity - len(self.entries)), 0)

    def begin(self, version: int, rooms: list[int] | None = None) -> Plan:
        """Begin a rollout, and return the groups to start. Unfinished ones resume first."""
        carried = self.open_step(version, [0] * self.replicas)
        plan = self.plan(rooms)
        return plan if plan.stop else Plan(start=carried + plan.start)

    def open_step(self, version: int, loads: list[int]) -> list[int]:
        """Reset the step's counts, and return the unfinished groups left by partial rollout.

        `loads` counts each replica's unfinished groups. The schedulers of all tasks share it.
        """
        self.version = version
        self.dropped_this_step = 0
        self.skipped_this_step = 0
        # Kept up as groups change, so that no decision has to visit every group.
        self._counts: defaultdict[int, Counter[State]] = defaultdict(Counter)  # by steps left
        self._loads = loads
        carried = []
        for group, entry in self.entries.items():
            if entry.state is not State.ACCEPTED:
                carried.append(group)
                entry.state = State.RUNNING
                entry.capped = self.rules.budgeted and self._steps_left(entry) > 0
            self._update_counts(entry, 1)
        return carried

    def record(self, events: Iterable[Event]) -> None:
        """Record which groups have finished, paused or been dropped, on any engine replica."""
        for group, state in events:
            if state is State.DROPPED:
                self._update_counts(self.entries.pop(group), -1)
                self.dropped += 1
                self.dropped_this_step += 1
            else:
                self._change(self.entries[group], state)

    def move(self, group: int, replica: int) -> None:
        """Record that an unfinished group goes on at another replica."""
        entry = self.entries[group]
        self._update_counts(entry, -1)
        entry.replica = replica
        self._update_counts(entry, 1)

    def should_stop(self) -> bool:
        """Tell whether rollout can stop: a batch is ready, and no group would get too stale."""
        return all(self._count(steps, State.ACCEPTED) >= need for steps, need in self._needs())

    def plan(self, rooms: list[int] | None = None, most: int | None = None) -> Plan:
        """Decide whether the rollout stops, or else which groups the engine replicas start next.

        Args:
            rooms: how many more groups each replica can take, or None for any number. The groups
                that are admitted are subtracted in place.
            most: a limit on the new groups, where tasks share the rooms.
        """
        if self.should_stop():
            return Plan(stop=True)
        if self.rules.max_dropped is not None and self.dropped_this_step > self.rules.max_dropped:
            raise self._starved()
        count = self.waiting if most is None else min(self.waiting, most)
        admitted = self._admit(count, [count] * self.replicas if rooms is None else rooms)
        return Plan(start=admitted + self._lift_caps())

    def take_batch(self) -> list[int]:
        """End the rollout, and return the oldest finished groups to train. The rest carry over."""
        accepted = [i for i, entry in self.entries.items() if entry.state is State.ACCEPTED]
        batch = accepted[: self.rules.batch_size]
        for group in batch:
            del self.entries[group]
        self.trained += len(batch)
        return batch

    def _steps_left(self, entry: Entry) -> int:
        return max(0, entry.start_version + self.rules.max_age - self.version)

    def _update_counts(self, entry: Entry, sign: int) -> None:
        self._counts[self._steps_left(entry)][entry.state] += sign
        if entry.state is not State.ACCEPTED:
            self._loads[entry.replica] += sign

    def _change(self, entry: Entry, state: State) -> None:
        self._update_counts(entry, -1)
        entry.state = state
        self._update_counts(entry, 1)

    def _count(self, steps: int, *states: State) -> int:
        """Count the groups in `states` that reach the staleness limit within `steps` steps."""
        due = (counts for left, counts in self._counts.items() if left <= steps)
        return sum(counts[state] for counts in due for state in states)

    def _needs(self) -> Iterator[tuple[int, int]]:
        """Yield the batch's requirements, so that no group of partial rollout gets too stale.

        A pair (k, n) says that this step must train n of the groups that are due within k steps.
        """
        rules = self.rules
        for steps in sorted(self._counts):
            yield steps, min(self._count(steps, *State) - rules.room_in(steps), rules.batch_size)
        yield rules.max_age, rules.batch_size

    def _admit(self, count: int, rooms: list[int]) -> list[int]:
        """Admit up to `count` new groups, each on the least loaded engine replica that has room."""
        if count == 0 or max(rooms) <= 0:
            return []
        count = min(count, sum(room for room in rooms if room > 0))
        loads = [(load, replica) for replica, load in enumerate(self._loads) if rooms[replica] > 0]
        heapq.heapify(loads)
        wanted = itertools.filterfalse(self.skips, itertools.count(self.cursor, self.stride))
        admitted = list(itertools.islice(wanted, count))
        for group in admitted:
            load, replica = heapq.heappop(loads)
            rooms[replica] -= 1
            if rooms[replica]:
                heapq.heappush(loads, (load + 1, replica))
            self.entries[group] = Entry(self.version, replica, capped=self.rules.budgeted)
            self._update_counts(self.entries[group], 1)
        cursor = admitted[-1] + self.stride
        self.skipped_this_step += (cursor - self.cursor) // self.stride - count
        self.cursor = cursor
        return admitted

    def _lift_caps(self) -> list[int]:
        """Lift the token budget of the oldest paused groups, if the batch needs them."""
        lifted = []
        for steps, need in self._needs():
            short = need - self._count(steps, State.ACCEPTED, State.RUNNING)
            if steps >= self.rules.max_age:  # a waiting group may yet fill that place
                short -= self.waiting
            paused = (i for i, entry in self.entries.items() if entry.state is State.PAUSED)
            # Older groups are due sooner, so the first paused ones are among those in question.
            for group in list(itertools.islice(paused, max(short, 0))):
                self._change(self.entries[group], State.RUNNING)
                self.entries[group].capped = False
                lifted.append(group)
        return lifted

    def _starved(self) -> UserError:
        accepted = self._count(self.rules.max_age, State.ACCEPTED)
        what = f"step {self.version + 1}"
        if self.task_name:
            what += f" for the task {self.task_name}"
        return UserError(
            f"dynamic sampling cannot fill {what}: it dropped "
            f"{self.dropped_this_step} groups whose scores were all equal or missing, and "
            f"accepted {accepted} of the {self.rules.batch_size} needed. Check that the reward "
            "varies and does not always return None or NaN, or raise "
            "algorithm.max_dropped_batches, or set algorithm.filter_groups=false."
        )
