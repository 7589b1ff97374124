"""Defines the two sources of a run's batches: rollouts, or the rows of SFT and DPO data.

Both have `next_batch`, `validate` and the two methods of a checkpoint's `Stream`. All ranks call
each method together.
"""

import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import replace

from megarl.algorithms import Algorithm
from megarl.build import Job
from megarl.observability.scores import ScoreCheck
from megarl.policy import Policy
from megarl.rollout.scheduler import training_rules
from megarl.rollout.stream import RolloutStream
from megarl.tasks.mix import batch_shares, group_id
from megarl.tasks.task import Task
from megarl.types import EpisodeOutline, Group, Metrics, Rollout, StreamState, TaskProgress


class Groups(list[Group]):
    """A list of the groups that one rank holds of a step's batch, less any masked episodes."""

    def __init__(self, rollout: Rollout, algorithm: Algorithm) -> None:
        trained = {summary.id for summary in rollout.summaries if algorithm.is_trained(summary)}
        for group in rollout.groups:
            episodes = [e for i, e in enumerate(group.episodes) if (group.id, i) in trained]
            if episodes:
                self.append(replace(group, episodes=episodes))
        self._rollout = rollout
        self.has_given_rollout = False

    @property
    def rollout(self) -> Rollout:
        """The whole batch, with a summary of every rank's episodes, for `Algorithm.step`."""
        self.has_given_rollout = True
        return self._rollout


def planned_steps(job: Job, done_steps: int = 0, done_groups: int = 0) -> int:
    """Return the number of steps in the whole run, of which `done_steps` have been trained.

    Epochs are counted from the rows that are left, since a resume may change the batch size.
    """
    trainer = job.config.trainer
    rows = sum(task.prompts.epoch_size for task in job.tasks)

    def steps_for(epochs: int) -> int:
        left = max(epochs * rows - done_groups, 0)
        return done_steps + math.ceil(left / job.config.data.batch_size)

    planned = trainer.steps or steps_for(trainer.epochs)
    return min(planned, steps_for(trainer.max_epochs)) if trainer.max_epochs else planned


class SampledBatches:
    """Samples batches of episodes from the policy on the tasks' prompts, and scores them.

    Args:
        steps: the number of steps in the run.
        wants_halt: asked during a rollout whether the job should save and end at once.
    """

    def __init__(self, job: Job, policy: Policy, steps: int, wants_halt: Callable[[], bool]):
        config = job.config
        algorithm = config.resolved_algorithm
        max_dropped_batches = None
        if algorithm.filter_groups:
            max_dropped_batches = algorithm.max_dropped_batches or sys.maxsize
        self._stream = RolloutStream(
            policy.rollout_worker(),
            job.tasks,
            job.weights,
            training_rules(config.data.batch_size, config.rollout.partial, max_dropped_batches),
            config.rollout.partial,
            algorithm.retry_probability if algorithm.skip_constant_prompts else None,
        )
        if steps != config.trainer.steps:  # the run is counted in epochs
            # Else a quick prompt of the next epoch would take the place of this one's slowest.
            self._stream.scheduler.last_step = steps
        self._score_check = ScoreCheck({t.name: t.reward.key for t in job.tasks if t.reward})
        self._policy = policy
        self._sampling = job.prompting.sampling
        self._judges = job.judges
        self._steps = steps
        self._wants_halt = wants_halt
        self.snapshot = self._stream.snapshot
        self.scored_so_far = self._stream.scored_so_far
        self.close = self._stream.close

    def restore(self, state: StreamState, read_part: Callable[[int], list[Group]]) -> None:
        """Go on from a checkpoint, whose carried groups are scored again."""
        if state.groups and self._judges.are_asleep:
            self._policy.sync_weights()  # the judges wake with the engine
        self._stream.restore(state, read_part)

    def next_batch(self, version: int) -> Rollout | None:
        """Sample the next batch, or return None if the run was asked to end before it was full."""
        self._policy.sync_weights()
        with self._policy.timed("gen"):  # episodes are scored while others still decode
            rollout = self._stream.next_batch(version, self._wants_halt)
        if rollout:
            self._score_check.add(rollout.summaries, is_last=version + 1 == self._steps)
            self._policy.check_engine(rollout.groups, version, self._sampling)
        return rollout

    def validate(self, algorithm: Algorithm, task: Task, version: int) -> Metrics | None:
        """Sample and score a task's validation rows, or return None if the run is asked to stop."""
        self._policy.sync_weights()
        worker = self._policy.rollout_worker()
        with self._policy.timed("testing"):
            rollout = worker.sample(task, range(len(task.prompts)), version, self._wants_halt)
            return algorithm.validation_metrics(rollout, task) if rollout else None


class StoredBatches:
    """Reads batches straight from the data, as SFT demonstrations or DPO preference pairs."""

    def __init__(self, job: Job, policy: Policy) -> None:
        self._job = job
        self._policy = policy
        self._progress = [TaskProgress(task.name, cursor=0, trained=0) for task in job.tasks]

    def next_batch(self, version: int) -> Rollout:
        """Read each task's share of the next batch."""
        job = self._job
        trained = [progress.trained for progress in self._progress]
        sizes = next(batch_shares(job.weights, trained, job.config.data.batch_size))
        ids = []
        for task, progress in enumerate(self._progress):
            positions = job.tasks[task].prompts.positions_from(progress.cursor)
            for position in itertools.islice(positions, sizes[task]):
                ids.append(group_id(task, position, len(sizes)))
                progress.cursor = position + 1
                progress.trained += 1
        return job.algorithm.read_batch(job.tasks, sorted(ids), job.world)

    def validate(self, algorithm: Algorithm, task: Task, version: int) -> Metrics:
        """Measure the policy on a task's validation rows."""
        with self._policy.timed("testing"):
            return algorithm.validate_rows(task)

    def snapshot(self) -> tuple[StreamState, dict[int, list[Group]]]:
        """Return each task's data cursor for a checkpoint. SFT and DPO have no partial rollouts."""
        return StreamState([replace(progress) for progress in self._progress]), {}

    def restore(self, state: StreamState, read_part: Callable[[int], list[Group]]) -> None:
        self._progress = [replace(progress) for progress in state.tasks]

    def scored_so_far(self) -> list[EpisodeOutline]:
        return []

    def close(self) -> None:
        pass
