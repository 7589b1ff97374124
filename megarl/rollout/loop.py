"""The step loop. One loop serves plain rollout, evaluation, refill, partial rollout and tools."""

from collections.abc import Callable

from megarl.rollout.episodes import EpisodeRunner
from megarl.rollout.replica import Command, Replica
from megarl.rollout.scheduler import Plan, RolloutScheduler, State
from megarl.rollout.status_sync import GroupStatusSync

STEPS_PER_COMMAND = 4  # where a command costs a broadcast, or a round makes leaders wait
_IDLE_WAIT_S = 0.01


def lead(
    pool: RolloutScheduler,
    episodes: EpisodeRunner,
    replica: Replica,
    ballot: GroupStatusSync,
    version: int,
    lockstep: bool,
    wants_halt: Callable[[], bool],
) -> bool:
    """Decode until the pool can fill a batch. False means that the run was asked to end first.

    Leaders leave after the same vote, although each has taken its own number of engine steps.
    In lockstep every vote follows the same number of steps, so the clock decides nothing.
    """
    mine = replica.mesh.coordinate.dp_rank
    steps = STEPS_PER_COMMAND if lockstep or replica.mesh.has_peers else 1
    groups_per_replica = -(-pool.rules.batch_size // pool.replicas)
    episodes.begin(version, groups_per_replica * episodes.sampling.n)
    plan = pool.begin(version)
    while not plan.stop:
        for group in plan.start:
            if pool.entries[group].replica == mine:
                episodes.start(group, pool.entries[group].capped)
        plan = Plan()
        episodes.absorb(replica.command(Command(add=episodes.take_requests(), steps=steps)))
        idle = not episodes.is_decoding
        episodes.collect(None if lockstep else _IDLE_WAIT_S if idle else 0)
        if not ballot.is_open:
            ballot.cast(episodes.take_events(), wants_halt(), pool.span)
        if lockstep or idle or ballot.is_complete:
            result = ballot.count()
            pool.record(result.events)
            for group, state in result.events:
                if state is State.DROPPED:
                    episodes.groups.pop(group, None)
            if result.halt:
                return False
            if result.events:
                plan = pool.plan()
    return True
