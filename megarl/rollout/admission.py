"""Holds one replica's requests back until its KV cache has room, and says when it can take more.

vLLM starts a request as soon as its prompt fits, and preempts it when the others have grown. Here a
request waits until cache_forecast.py expects room for as much growth as caution.py asks for. No
clock is read, and no forecast is made while the cache would hold even the longest answers.
"""

import sys
from collections.abc import Mapping

import numpy as np

from megarl.rollout import cache_forecast
from megarl.rollout.cache_forecast import Demand
from megarl.rollout.caution import Caution
from megarl.rollout.replica import Replica, Request
from megarl.rollout.runner import EpisodeRunner
from megarl.rollout.survival import LengthHistory, LengthMoments, Survival
from megarl.types import EpisodeId, Sequence

# A forecast holds until this share of the running requests has ended, or of the cache been written.
_SHARE_OF_CHANGE = 1 / 32
_FEWEST_STEPS_APART = 16


class Admission:
    """Decides, during one rollout, which of a runner's requests enter the engine.

    Requests enter strictly in order, and an empty engine always takes the first, so none starves.
    Later turns come first, since their earlier tokens are still cached, and then the oldest groups.

    Args:
        prefill_cost: a prefilled token's time over the fixed time of an engine step.
    """

    def __init__(
        self, runner: EpisodeRunner, replica: Replica, history: LengthHistory, prefill_cost: float
    ) -> None:
        self._runner = runner
        self._turns = runner.turns
        self._replica = replica
        self._size = replica.engine.cache_size
        self._tasks = {task.name: task for task in runner.tasks}
        self._group_size = max(task.sampling.n for task in runner.tasks)
        # So many episodes fit even if all reach their limits.
        largest = self._size.footprint(max(task.longest_sequence for task in runner.tasks))
        self._certain_episodes = int(min(self._size.tokens / largest, sys.maxsize))
        self._refill_steps = prefill_cost * self._size.tokens
        self._survival = {
            task.name: Survival(task.sampling.response_limit) for task in runner.tasks
        }
        self._moments = LengthMoments()  # of all tasks together
        self._learn({task.name: history.get(task.name, []) for task in runner.tasks})

        self._order: dict[int, tuple[int, int]] = {}  # of the groups
        self._prefixes: dict[str, tuple[int, ...]] = {}  # by request id
        self._resting_since: dict[tuple[EpisodeId, int], int] = {}  # by episode and its tokens
        self._long_rests: set[tuple[EpisodeId, int]] = set()
        # What the latest forecast has found.
        self._is_full = False  # some request did not fit
        self._spare = 0.0  # room that stays free
        self._more_groups = 0
        self._valid_until = (0.0, 0.0)  # `Replica.steps` and `TurnServer.ended`

    def note_start(self, group: int, start_version: int) -> None:
        """Give a group that starts or goes on at this replica its place in the queue."""
        self._order.setdefault(group, (start_version, len(self._order)))
        self._more_groups = 0
        self._valid_until = (0, 0)

    def take_requests(self) -> list[Request]:
        """Return the waiting requests that enter the engine now."""
        turns = self._turns
        if not turns.unsent or self._is_ample():
            self._is_full = False
            return turns.take_requests()
        if not self._is_outdated():
            if self._is_full:
                return []
            longest = [len(each.tokens) + each.max_tokens for each in turns.unsent.values()]
            self._spare -= self._size.footprint(longest).sum()
            if self._spare >= 0:
                return turns.take_requests()
        return turns.take_requests(self._forecast())

    def headroom(self) -> float:
        """Return the share of the cache that vLLM must leave free as it starts a request."""
        if self._is_ample():
            return 0.0
        self._learn(self._runner.take_lengths())
        tokens = self._caution().headroom(self._replica.batch_size)
        return tokens * (1 - self._size.windowed) / self._size.tokens  # a window does not grow

    def room(self, asked: int) -> int:
        """Return how many more groups this replica would take. An idle one takes at least one.

        Args:
            asked: the number of groups that wait for a replica. A forecast is made only for those.
        """
        certain = max(self._certain_episodes - self._runner.unfinished_episodes, 0)
        certain //= self._group_size
        if self._turns.unsent:
            return certain
        if asked > certain and self._is_outdated():
            self._forecast()
        return max(certain, self._more_groups, int(not self._turns.is_decoding))

    def held_back_groups(self) -> list[int]:
        """Return the groups with a request that the cache has no room for, oldest first."""
        if not self._is_full:
            return []
        groups = {self._turns.open[id][0].play.id[0] for id in self._turns.unsent}
        return sorted(groups, key=self._order.__getitem__)

    def _is_ample(self) -> bool:
        return self._runner.unfinished_episodes <= self._certain_episodes

    def _learn(self, lengths: Mapping[str, list[int]]) -> None:
        """Count each task's episodes that have ended after sampling so many tokens."""
        for task, own in lengths.items():
            self._survival[task].add(own)
            self._moments.add(own)

    def _caution(self) -> Caution:
        return Caution(self._refill_steps, self._moments.mean, self._moments.deviation)

    def _is_outdated(self) -> bool:
        """Tell whether enough has happened since the latest forecast to make another."""
        turns = self._turns
        step, ended = self._valid_until
        is_empty = len(turns.open) == len(turns.unsent)
        return is_empty or self._replica.steps >= step or turns.ended >= ended

    def _forecast(self) -> list[str]:
        """Forecast the cache anew, and return the ids of the waiting requests that fit."""
        turns = self._turns
        size = self._size
        self._learn(self._runner.take_lengths())
        running = [id for id in turns.open if id not in turns.unsent]
        waiting = sorted(turns.unsent, key=self._place_in_queue)
        present = [*map(self._demand, running), *self._resting_demands()]
        demands = [*present, *map(self._demand, waiting)]
        self._is_full = False
        self._spare = 0.0
        self._more_groups = 0
        if not demands:
            return []

        # A new group is tried at the end of the queue.
        new_group = self._new_group(like=demands[-1])
        times = cache_forecast.times_until(self._caution().horizon)
        needed = cache_forecast.room_needed(demands + new_group, size, self._survival, times)
        peaks = needed.max(axis=1)
        fitting = int(np.sum(peaks[len(present) : len(demands)] <= size.tokens))
        admitted = waiting[: max(fitting, int(not running))]
        self._is_full = len(admitted) < len(waiting)
        if peaks[len(demands)] <= size.tokens:
            before = needed[len(demands) - 1]
            self._spare = size.tokens - before.max()
            groups = np.min((size.tokens - before) / np.maximum(needed[-1] - before, 1))
            # Real prompts may be longer. The other half can follow after the next engine step.
            self._more_groups = max(int(groups / 2), 1)

        count = max(len(running) + len(admitted), 1)
        steps = max(_SHARE_OF_CHANGE * size.tokens / count, _FEWEST_STEPS_APART)
        self._valid_until = (self._replica.steps + steps, turns.ended + _SHARE_OF_CHANGE * count)
        return admitted

    def _new_group(self, like: Demand) -> list[Demand]:
        """Return the demands of a group that has not begun, with a prompt `like` a recent one."""
        sampling = self._tasks[like.task].sampling
        prefix = (*like.prefix[:-1], 0) if like.prefix else ()  # its last block is another
        length = max(like.length - like.sampled, len(prefix) * self._size.block + 1)
        return [Demand(like.task, length, 0, sampling.response_limit, prefix)] * sampling.n

    def _place_in_queue(self, request_id: str) -> tuple[bool, tuple[int, int], str]:
        running, turn = self._turns.open[request_id]
        comes_back = running.sampled_by_version[self._turns.version] > 0 and not turn.prefill
        return not comes_back, self._order[running.play.id[0]], request_id

    def _demand(self, request_id: str) -> Demand:
        running, turn = self._turns.open[request_id]
        sequence = turn.request.episode.sequence
        if request_id not in self._prefixes:
            self._prefixes[request_id] = self._prefix(sequence)
        new = self._replica.gathered_tokens(request_id)
        return Demand(
            running.play.task.name,
            len(sequence.tokens) + new,
            running.play.sampled + new,
            turn.granted - new,
            self._prefixes[request_id],
        )

    def _resting_demands(self) -> list[Demand]:
        """Keep room for episodes that await their environment, until a prefill would cost less.

        Their blocks are free, but stay in the prefix cache until other requests need them. Where
        most rests have outlasted that time, room and prefill would both be paid, so none is kept.
        """
        now = self._replica.steps
        demands = []
        for running in self._runner.between_turns():
            play = running.play
            rest = (play.id, play.sampled)
            if now - self._resting_since.setdefault(rest, now) >= self._refill_steps:
                self._long_rests.add(rest)
                continue
            sequence = play.episode.sequence
            left = play.task.sampling.response_limit - play.sampled
            prefix = self._prefix(sequence)
            demands.append(Demand(play.task.name, len(sequence.tokens), play.sampled, left, prefix))
        short_rests = len(self._resting_since) - len(self._long_rests) - len(demands)
        return demands if short_rests >= len(self._long_rests) else []

    def _prefix(self, sequence: Sequence) -> tuple[int, ...]:
        prompt = sequence.tokens[: sequence.prompt_length]
        images = tuple(image.digest for image in sequence.images if image.start < len(prompt))
        return cache_forecast.prefix_of(prompt, images, self._size)
