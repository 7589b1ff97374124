"""Joins the schedulers of a run's tasks, so that every task fills its own share of each batch.

A rollout stops only when all tasks can stop. Quick tasks therefore cannot crowd out a slow one, and
the groups that the filter drops are replaced by others of the same task.
"""

import copy
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from megarl.rollout.scheduler import Entry, Event, Plan, RolloutScheduler, SchedulerRules
from megarl.tasks.mix import batch_shares, group_id


class TaskScheduler:
    """Schedules a rollout over all tasks, with one `RolloutScheduler` each and without I/O.

    Attributes:
        rules: the limits for the whole batch. They may be changed between steps.
        tasks: one scheduler for each task.
        last_step: if set, no group is admitted that could only be trained after this step.
    """

    def __init__(
        self, rules: SchedulerRules, replicas: int, weights: Sequence[float] = (1,), start: int = 0
    ) -> None:
        """Create a scheduler for each task. `weights` are batch shares, `start` a data cursor."""
        self.rules = rules
        self.replicas = replicas
        self.weights = weights
        self.last_step: int | None = None
        count = len(weights)
        self.tasks = [
            RolloutScheduler(rules, replicas, group_id(task, start, count), stride=count)
            for task in range(count)
        ]

    def copy(self) -> "TaskScheduler":
        """Copy the scheduler between steps, so that an interrupted rollout can be rolled back."""
        other = copy.copy(self)
        other.tasks = [task.copy() for task in self.tasks]
        return other

    def task_of(self, group: int) -> RolloutScheduler:
        return self.tasks[group % len(self.tasks)]

    def entry(self, group: int) -> Entry:
        return self.task_of(group).entries[group]

    @property
    def entries(self) -> dict[int, Entry]:
        """The records of all groups that are admitted, and not yet trained or dropped, by id."""
        return {group: entry for task in self.tasks for group, entry in task.entries.items()}

    @property
    def spans(self) -> list[range]:
        """For each task, a range of ids over its started groups not yet trained or dropped."""
        return [task.span for task in self.tasks]

    @property
    def waiting(self) -> int:
        """The number of new groups that would be admitted now, if replicas had room."""
        return sum(task.waiting for task in self.tasks)

    def begin(self, version: int, rooms: Sequence[int] | None = None) -> Plan:
        """Begin a rollout, and return the groups to start. Unfinished ones resume first."""
        self._divide_rules(version)
        loads = [0] * self.replicas
        carried = [group for task in self.tasks for group in task.open_step(version, loads)]
        plan = self.plan(rooms)
        return plan if plan.stop else Plan(start=carried + plan.start)

    def record(self, events: Iterable[Event]) -> None:
        """Record which groups have finished, paused or been dropped, on any engine replica."""
        for event in events:
            self.task_of(event[0]).record([event])

    def move(self, group: int, replica: int) -> None:
        """Record that an unfinished group goes on at another replica."""
        self.task_of(group).move(group, replica)

    def plan(self, rooms: Sequence[int] | None = None) -> Plan:
        """Stop the rollout once every task has its share of the batch, or start more groups.

        Args:
            rooms: how many more groups each replica can take, or None for any number.
        """
        left = [self.waiting] * self.replicas if rooms is None else list(rooms)
        counts = self._divide_room(sum(room for room in left if room > 0))
        plans = [task.plan(left, count) for task, count in zip(self.tasks, counts, strict=True)]
        return Plan(
            stop=all(plan.stop for plan in plans),
            start=[group for plan in plans for group in plan.start],
        )

    def take_batch(self) -> list[int]:
        """End the rollout, and return the ids of the groups to train. The rest carry over."""
        return sorted(group for task in self.tasks for group in task.take_batch())

    def _divide_room(self, room: int) -> list[int]:
        """Count the groups that each task may admit. The one furthest from its share goes first."""
        waiting = [task.waiting for task in self.tasks]
        if sum(waiting) <= room:
            return waiting
        places = (
            ((len(task.entries) + ahead) / task.rules.batch_size, index)
            for index, task in enumerate(self.tasks)
            for ahead in range(min(waiting[index], room))
        )
        chosen = [index for _, index in heapq.nsmallest(room, places)]
        return [chosen.count(index) for index in range(len(self.tasks))]

    def _divide_rules(self, version: int) -> None:
        """Divide the batch size and the limit on groups in flight among the tasks."""
        rules = self.rules
        later_steps = rules.max_age
        if self.last_step is not None:
            later_steps = max(min(later_steps, self.last_step - version - 1), 0)
        trained = [task.trained for task in self.tasks]
        shares = batch_shares(self.weights, trained, rules.batch_size)
        batches = list(itertools.islice(shares, 1 + later_steps))
        for index, task in enumerate(self.tasks):
            size, *later = (batch[index] for batch in batches)
            task.rules = replace(
                rules,
                batch_size=size,
                in_flight=math.ceil(rules.in_flight * size / rules.batch_size),
                refills=rules.refills * size // rules.batch_size,
                later_batches=tuple(later),
            )
