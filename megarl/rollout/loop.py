"""Runs the rollout loop, which steps the engine for plain, partial and multi-turn rollout alike.

The manual calls it the step loop, since it runs over the engine's decoding steps.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from megarl.rollout.admission import Admission
from megarl.rollout.dealer import Dealer
from megarl.rollout.replica import Command, Replica
from megarl.rollout.runner import EpisodeRunner
from megarl.rollout.scheduler import Event, State
from megarl.rollout.status_sync import GroupStatusSync
from megarl.rollout.task_scheduler import TaskScheduler
from megarl.types import outlines_outside_batch

STEPS_PER_COMMAND = 4  # where a command costs a broadcast, or a round makes leaders wait
_IDLE_WAIT_S = 0.01


@dataclass
class Outcome:
    """Says whether a rollout filled its batch, and which groups one engine replica dropped."""

    is_full: bool = False  # if not, some rank was asked to halt before the batch was full
    dropped: dict[int, list[int]] = field(default_factory=dict)  # as `Rollout.dropped`


def lead(
    scheduler: TaskScheduler,
    runner: EpisodeRunner,
    replica: Replica,
    version: int,
    lockstep: bool,
    wants_halt: Callable[[], bool],
    admission: Admission,
) -> Outcome:
    """Decode until the scheduler stops the rollout. The first rank of each replica calls this.

    All engine replicas stop after the same round of the status sync, although each has taken its
    own number of engine steps. In `lockstep` every round follows the same number, so the clock
    decides nothing.
    """
    status_sync = GroupStatusSync(replica.mesh.collectors)
    dealer = Dealer(scheduler, runner, admission, replica.mesh)
    outcome = Outcome()
    steps = STEPS_PER_COMMAND if lockstep or replica.mesh.has_peers else 1
    plan = scheduler.begin(version, rooms=[0] * scheduler.replicas)
    runner.begin(version, _episodes_per_step(scheduler, runner))
    dealer.start(plan)
    if scheduler.waiting:  # so that new groups need not miss the first engine step
        status_sync.start([], False, scheduler.spans, dealer.room())
        plan = dealer.deal(status_sync.wait().rooms)
    while not plan.stop:
        command = Command(
            runner.take_cancelled(),
            add=admission.take_requests(),
            headroom=admission.headroom(),
            steps=steps,
        )
        runner.absorb(replica.command(command))
        is_idle = not runner.is_decoding
        wait_s = _IDLE_WAIT_S if is_idle else 0
        runner.collect(None if lockstep else wait_s)

        if not status_sync.in_progress:
            status_sync.start(runner.take_events(), wants_halt(), scheduler.spans, dealer.room())
        if lockstep or is_idle or status_sync.is_complete:
            result = status_sync.wait()
            scheduler.record(result.events)
            outcome.dropped |= _remove_dropped(runner, result.events, replica.mesh.world.rank)
            if result.halt:
                break
            plan = dealer.deal(result.rooms, has_news=bool(result.events))

    # Unfinished episodes get their tokens now, while these still count as this policy version's.
    runner.absorb(replica.command(Command(runner.take_cancelled(), drain=True)))
    if lockstep:
        runner.collect(None)
    outcome.is_full = plan.stop
    return outcome


def _episodes_per_step(scheduler: TaskScheduler, runner: EpisodeRunner) -> dict[str, int]:
    """Count each task's episodes a step on one engine replica, the base of its failure rate."""
    # A small part of the batch counts as two groups, or one bad row would look like a dead grader.
    fewest = 2 if len(runner.tasks) > 1 or scheduler.replicas > 1 else 1
    counts = {}
    for task, own in zip(runner.tasks, scheduler.tasks, strict=True):
        groups = max(math.ceil(own.rules.batch_size / scheduler.replicas), fewest)
        counts[task.name] = groups * task.sampling.n
    return counts


def _remove_dropped(runner: EpisodeRunner, events: list[Event], rank: int) -> dict[int, list[int]]:
    """Remove the groups that dynamic sampling dropped on this replica, and return their lengths."""
    lengths = {}
    for group, state in events:
        if state is State.DROPPED and group in runner.groups:
            removed = runner.groups.pop(group)
            runner.dropped += outlines_outside_batch(removed, rank, runner.turns.version)
            episodes = removed.episodes
            prompt_length = episodes[0].sequences[0].prompt_length
            lengths[group] = [prompt_length, *(episode.sampled for episode in episodes)]
    return lengths
