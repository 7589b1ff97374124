"""Gives waiting groups to the replicas that have room in their KV cache.

In each status message a leader says how many more groups it would take, or with a negative number
how many it holds that it cannot start. All leaders read the same numbers after the same round, so
they agree on which groups move and which are admitted where.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from megarl.distributed.mesh import Mesh
from megarl.rollout.admission import Admission
from megarl.rollout.runner import EpisodeRunner
from megarl.rollout.scheduler import Plan
from megarl.rollout.task_scheduler import TaskScheduler
from megarl.types import NOT_SAMPLED, Episode, Group

Move = tuple[int, int]  # a group, and the replica at which it goes on


class Dealer:
    """Starts one replica's groups during one rollout, as the scheduler's plans say."""

    def __init__(
        self, scheduler: TaskScheduler, runner: EpisodeRunner, admission: Admission, mesh: Mesh
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._admission = admission
        self._mesh = mesh
        self._waiting = 0  # new and spare groups, after the latest round
        self._arrived: set[int] = set()  # from other replicas; they are not passed on again

    def room(self) -> int:
        """Return the number of groups that this replica's next status message asks for."""
        spare = self._spare_groups()
        return -len(spare) if spare else self._admission.room(self._waiting)

    def start(self, plan: Plan) -> None:
        """Start those of a plan's groups that are this replica's."""
        self._waiting = self._scheduler.waiting
        for group in [] if plan.stop else plan.start:
            entry = self._scheduler.entry(group)
            if entry.replica == self._mesh.coordinate.dp_rank:
                self._admission.note_start(group, entry.start_version)
                self._runner.start(group, entry.capped)

    def deal(self, rooms: Sequence[int], has_news: bool = True) -> Plan:
        """Act on a status round, and return the scheduler's plan. All leaders call this together.

        Groups that wait at a full replica are older than new ones, and so get the room first.

        Args:
            rooms: what `room` returned on each replica.
            has_news: some group's state has changed in this round.
        """
        scheduler = self._scheduler
        pairs = pair_up(rooms) if min(rooms) < 0 else []
        left = list(rooms)
        for _, taker in pairs:
            left[taker] -= 1
        plan = Plan()
        if has_news or (self._waiting and max(left) > 0):
            plan = scheduler.plan(left)
        if pairs and not plan.stop:
            moves = self._hand_over(pairs)
            for group, taker in moves:
                scheduler.move(group, taker)
            plan.start[:0] = [group for group, _ in moves]
        self.start(plan)
        self._waiting += sum(-room for room in rooms if room < 0)
        return plan

    def _spare_groups(self) -> list[int]:
        """Return the groups that only wait here and could go on elsewhere, oldest first."""
        if self._mesh.dp_size == 1:
            return []
        held_back = self._admission.held_back_groups()
        return [g for g in held_back if g not in self._arrived and can_move(self._runner, g)]

    def _hand_over(self, pairs: list[tuple[int, int]]) -> list[Move]:
        """Send spare groups' episodes to their new replicas, and return all replicas' moves."""
        leaders = self._mesh.collectors
        own = self._mesh.coordinate.dp_rank
        takers = [taker for giver, taker in pairs if giver == own]
        # Some of the spare groups may have started since this replica sent its status.
        own_moves = list(zip(self._spare_groups(), takers, strict=False))
        by_giver: list[list[Move]] = [[] for _ in range(self._mesh.dp_size)]
        dist.all_gather_object(by_giver, own_moves, group=leaders)
        for giver, moves in enumerate(by_giver):
            for group, taker in moves:
                if own == giver:
                    episodes = give_away(self._runner, group)
                    dist.send_object_list([episodes], group=leaders, group_dst=taker)
                elif own == taker:
                    box: list[Any] = [None]
                    dist.recv_object_list(box, group=leaders, group_src=giver)
                    take_over(self._runner, group, box[0])
                    self._arrived.add(group)
        return list(itertools.chain.from_iterable(by_giver))


def can_move(runner: EpisodeRunner, group: int) -> bool:
    """Tell whether a group's tokens are all that it has at a replica, so that it can go elsewhere.

    It then has no request in the engine, no score to come, and nothing in a worker process. An
    environment that has seen a turn may remember it, as an MCP server does.
    """
    indices = range(len(runner.groups[group].episodes))
    if any((group, index) in runner.scoring.pending for index in indices):
        return False
    for running in runner.playing(group):
        environment = running.play.task.environment
        if runner.turns.is_in_engine(running) or not running.awaits_turn:
            return False
        if environment.most_open_episodes or (environment.has_turns and running.play.sampled):
            return False
    return True


def give_away(runner: EpisodeRunner, group: int) -> list[Episode]:
    """Take a group that `can_move` from a replica, and return its episodes for another."""
    episodes = runner.remove(group).episodes
    for episode in episodes:
        if episode.finish is None:
            episode.cache_version = NOT_SAMPLED  # any KV blocks stay behind
    return episodes


def take_over(runner: EpisodeRunner, group: int, episodes: list[Episode]) -> None:
    """Hold a group that another replica has given away. It goes on when it is started."""
    runner.groups[group] = Group(group, episodes)
    runner.counts["moved"] += 1


def pair_up(rooms: Sequence[int]) -> list[tuple[int, int]]:
    """Return a giving and a taking replica for each group that can move. Replicas take turns."""
    givers = _in_turns([-room for room in rooms], sum(room for room in rooms if room > 0))
    return list(zip(givers, _in_turns(rooms, len(givers)), strict=True))


def _in_turns(counts: Sequence[int], most: int) -> list[int]:
    """List at most `most` replicas, each as often as its count says, one round after another."""
    rounds = range(max(counts))
    replicas = (replica for done in rounds for replica, n in enumerate(counts) if n > done)
    return list(itertools.islice(replicas, most))
