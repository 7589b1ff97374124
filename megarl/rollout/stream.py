"""A run's stream of sampled batches, with the groups that partial rollout carries between them."""

import functools
import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import asdict

from megarl.config import PartialConfig
from megarl.data.stream import Prompts
from megarl.distributed import device
from megarl.distributed.runtime import failing_together
from megarl.rollout.cost_model import TYPICAL_CPU_COST, TYPICAL_GPU_COST, Cost
from megarl.rollout.prompt_history import PromptHistory
from megarl.rollout.runner import EpisodeRunner
from megarl.rollout.scheduler import Entry, SchedulerRules, State
from megarl.rollout.simulation import lengths_of
from megarl.rollout.survival import LengthHistory
from megarl.rollout.task_scheduler import TaskScheduler
from megarl.rollout.tuner import OversampleTuner, TunerState
from megarl.rollout.worker import RolloutWorker, never
from megarl.tasks.mix import group_id
from megarl.tasks.task import Task
from megarl.types import (
    CarriedGroup,
    EpisodeOutline,
    Group,
    Rollout,
    StreamState,
    TaskProgress,
    outlines_outside_batch,
)


class RolloutStream:
    """Samples one batch after another, and holds the episodes that partial rollout carries over.

    All ranks call each method together.

    Args:
        weights: each task's share of the prompts.
        rules: from `training_rules`.
        retry_probability: if set, prompts whose groups keep being dropped are mostly skipped.
    """

    def __init__(
        self,
        worker: RolloutWorker,
        tasks: Sequence[Task],
        weights: Sequence[float],
        rules: SchedulerRules,
        partial: PartialConfig,
        retry_probability: float | None = None,
    ) -> None:
        self.worker = worker
        budget_steps = rules.max_age + 1 if rules.budgeted else 0
        self.runner = EpisodeRunner(tasks, budget_steps, partial.keep_kv)
        # Under a budget a request ends with its step, and its KV blocks stay in the prefix cache.
        self._keeps_requests = partial.keep_kv and not rules.budgeted
        self.scheduler = TaskScheduler(rules, worker.mesh.dp_size, weights)
        self.tuner = self._make_tuner(rules, partial) if partial.is_auto else None
        self.lengths: LengthHistory = {task.name: [] for task in tasks}
        self.histories: list[PromptHistory] = []
        for task, scheduler in zip(tasks, self.scheduler.tasks, strict=True):
            if len(tasks) > 1:
                scheduler.task_name = task.name
            history = None
            if retry_probability is not None and rules.max_dropped is not None:
                history = PromptHistory(
                    task.prompts, retry_probability, task.sampling.seed, len(tasks)
                )
                self.histories.append(history)
            scheduler.skips = functools.partial(_is_skipped, task.prompts, history, len(tasks))

    def next_batch(self, version: int, wants_halt: Callable[[], bool] = never) -> Rollout | None:
        """Sample the next batch, or return None if the run was asked to end before it was full."""
        if self.tuner:
            self.scheduler.rules = self.tuner.rules()
        # With an environment, going back would run finished tool calls again.
        has_turns = any(task.environment.has_turns for task in self.runner.tasks)
        before = None
        if self.worker.lockstep and not has_turns:
            before = (self.scheduler.copy(), pickle.dumps(self.runner.groups))
        rollout = self.worker.run(
            self.scheduler, self.runner, self.lengths, version, wants_halt, self._keeps_requests
        )
        if rollout:
            self._learn_from(rollout)
        elif before:
            # The halt came at a random moment. Rewind, so that a resume samples the same tokens.
            self.scheduler = before[0]
            self.runner.groups = pickle.loads(before[1])
        return rollout

    def snapshot(self) -> tuple[StreamState, dict[int, list[Group]]]:
        """Return what a checkpoint stores: the data cursor and partial rollout's groups.

        The cursor is valid on rank 0. The groups are those that this rank must write.
        """
        self.runner.prepare_save()
        scheduler = self.scheduler
        progress = []
        for index, (task, own) in enumerate(zip(self.runner.tasks, scheduler.tasks, strict=True)):
            streaks = self.histories[index].state() if self.histories else None
            position = own.cursor // own.stride
            lengths = self.lengths[task.name]
            progress.append(
                TaskProgress(task.name, position, own.trained, own.dropped, streaks, lengths)
            )
        carried = [
            CarriedGroup(group, entry.start_version, entry.state is State.ACCEPTED, entry.replica)
            for group, entry in scheduler.entries.items()
        ]
        tuner = asdict(self.tuner.state) if self.tuner else None
        state = StreamState(progress, scheduler.replicas, carried, tuner)
        coordinate = self.worker.mesh.coordinate
        if not coordinate.is_collector:
            return state, {}
        return state, {coordinate.dp_rank: list(self.runner.groups.values())}

    def restore(self, state: StreamState, read_part: Callable[[int], list[Group]]) -> None:
        """Restore the data cursor and the groups of partial rollout from a checkpoint.

        `read_part` reads the groups that one engine replica saved.
        """
        runner = self.runner
        mesh = self.worker.mesh
        if self.tuner and state.tuner:
            self.tuner.restore(TunerState(**state.tuner))
        for index, progress in enumerate(state.tasks):
            scheduler = self.scheduler.tasks[index]
            scheduler.cursor = group_id(index, progress.cursor, len(state.tasks))
            scheduler.trained = progress.trained
            scheduler.dropped = progress.dropped
            self.lengths[runner.tasks[index].name] = progress.lengths
            if self.histories and progress.streaks:
                self.histories[index].restore(progress.streaks)
        with failing_together(mesh.world):
            if mesh.coordinate.is_collector:
                self._take_over_groups(state, read_part)
                runner.resume()
        # A changed reward may have made a finished group constant. Started again, it is dropped.
        own = [group for group in runner.groups if runner.state_of(group) is not State.ACCEPTED]
        unfinished = itertools.chain.from_iterable(mesh.world.all_gather(own))
        if mesh.coordinate.is_collector:
            for group in unfinished:
                self.scheduler.entry(group).state = State.RUNNING

    def scored_so_far(self) -> list[EpisodeOutline]:
        """Outline the scored episodes that this rank holds, when an error has ended a rollout."""
        runner = self.runner
        rank = self.worker.mesh.world.rank
        outlines = list(runner.dropped)
        for group in runner.groups.values():
            outlines += outlines_outside_batch(group, rank, runner.turns.version)
        return outlines

    def close(self) -> None:
        """Abandon the unfinished episodes that partial rollout still holds."""
        self.runner.close()

    def _make_tuner(self, rules: SchedulerRules, partial: PartialConfig) -> OversampleTuner:
        assumed_cost = None
        if self.worker.lockstep:  # no clock may decide
            assumed_cost = TYPICAL_GPU_COST if device.is_gpu() else TYPICAL_CPU_COST
        response_limit = max(task.sampling.response_limit for task in self.runner.tasks)
        budget = math.ceil(response_limit / (rules.max_age + 1))
        return OversampleTuner(rules, partial, self.worker.mesh.dp_size, budget, assumed_cost)

    def _learn_from(self, rollout: Rollout) -> None:
        if self.tuner:
            rules = self.scheduler.rules
            rollout.metrics["partial/oversample"] = rules.in_flight / rules.batch_size
            self.tuner.observe(
                trained=lengths_of(rollout.summaries),
                dropped=list(rollout.dropped.values()),
                stale_tokens=sum(summary.stale for summary in rollout.summaries),
                cost=Cost(*rollout.engine_cost),
                cache=rollout.engine_cache,
            )
        for index, history in enumerate(self.histories):
            tasks = len(self.histories)
            history.record(
                trained=(s.group for s in rollout.summaries if s.group % tasks == index),
                dropped=(group for group in rollout.dropped if group % tasks == index),
            )
            rollout.metrics["filter/skipped_prompts"] = rollout.skipped

    def _take_over_groups(
        self, state: StreamState, read_part: Callable[[int], list[Group]]
    ) -> None:
        scheduler = self.scheduler
        part_of: dict[int, int] = {}  # the groups that this replica takes over
        for number, carried in enumerate(state.groups):
            # With as many replicas as before each gets its own groups, so that a run can repeat.
            is_alike = state.parts == scheduler.replicas
            replica = carried.part if is_alike else number % scheduler.replicas
            status = State.ACCEPTED if carried.accepted else State.RUNNING
            scheduler.task_of(carried.id).entries[carried.id] = Entry(carried.born, replica, status)
            if replica == self.worker.mesh.coordinate.dp_rank:
                part_of[carried.id] = carried.part
        for part in sorted(set(part_of.values())):
            self.runner.groups.update({g.id: g for g in read_part(part) if g.id in part_of})


def _is_skipped(prompts: Prompts, history: PromptHistory | None, tasks: int, group: int) -> bool:
    """Tell whether a task's group is never sampled, by its row's number or its prompt's history."""
    return prompts.skips(group // tasks) or (history is not None and history.skips(group))
