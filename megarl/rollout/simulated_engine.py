"""An engine for the rollout simulator, which only keeps time and counts room in its KV cache."""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megarl.rollout.cost_model import Cost
from megarl.rollout.kv_cache import CacheSize
from megarl.rollout.status_sync import MOST_ROOM

_FILL = 0.95  # of the cache; with it a rollout takes about as many steps as under `Admission`


class _Answer(NamedTuple):
    group: int
    sample: int
    length: int  # with its prompt, at the start
    new_tokens: int
    prefill: int
    room: float  # its mean footprint in the cache while it grows


class SimulatedEngine:
    """This simulated engine advances by ticks. A tick is one decode step, which takes `cost`.

    An answer waits until the cache has room for its mean footprint. So a full cache bounds the
    speed as it does in a real engine, but nothing is preempted.

    Args:
        largest_group: the most room that a group can take.

    Attributes:
        open: the unfinished answers of each group that it has seen.
        finished: groups and the times at which they ended, until the caller takes them.
    """

    def __init__(self, cost: Cost, cache: CacheSize, largest_group: float) -> None:
        self.clock = 0.0
        self.running: list[tuple[int, _Answer]] = []  # a heap, by last tick
        self.open = Counter[int]()
        self.finished: list[tuple[int, float]] = []
        self._cost = cost
        self._cache = cache
        self._largest_group = largest_group
        self._tick = 0
        self._context = 0
        self._prefill = 0
        self._queue: deque[_Answer] = deque()
        self._free = _FILL * cache.tokens
        self._prompt_room: dict[int, float] = {}  # of each open group's shared blocks

    def room(self) -> int:
        """Return how many more groups the simulated engine would take."""
        if self._queue:
            return 0
        return int(max(min(self._free / self._largest_group, MOST_ROOM), 1))

    def start(
        self, group: int, prompt: int, done: Sequence[int], until: Sequence[int], kept: bool
    ) -> None:
        """Queue a group's answers in a simulated engine, to grow from lengths `done` to `until`.

        If their KV cache was `kept`, answers that have begun need no prefill.
        """
        cache = self._cache
        shared = cache.shared_tokens(prompt)
        halfway = [prompt - shared + (a + b) / 2 for a, b in zip(done, until, strict=True)]
        prompt_room, *rooms = cache.footprint([shared, *halfway]).tolist()
        count = 0
        for index, (so_far, answer) in enumerate(zip(done, until, strict=True)):
            if so_far < answer:
                length = prompt + so_far
                prefill = 0 if kept and so_far else length - (shared if count else 0)
                self._queue.append(
                    _Answer(group, index, length, answer - so_far, prefill, rooms[index])
                )
                count += 1
        self.open[group] = count
        if count:
            self._prompt_room[group] = prompt_room - cache.state
            self._free -= self._prompt_room[group]
            self._admit()
        else:  # it ended after the last round began
            self.finished.append((group, self.clock))

    def run(self, ticks: int) -> None:
        """Advance the simulated clock by `ticks` decode steps, or until no answer is running.

        The batch stays the same until an answer ends, so those steps are added up at once.
        """
        cost = self._cost
        running = self.running
        end = self._tick + ticks
        while running and self._tick < end:
            count = len(running)
            ticks = min(end, running[0][0]) - self._tick
            self.clock += cost.prefill_token * self._prefill
            self.clock += ticks * cost.decode(count, self._context + count * (ticks - 1) / 2)
            self._prefill = 0
            self._tick += ticks
            self._context += ticks * count
            while running and running[0][0] == self._tick:
                self._end(heapq.heappop(running)[1])
            self._admit()

    def run_until_a_group_ends(self, or_there_is_room: bool) -> None:
        """Advance the simulated clock until all answers of some group have ended."""
        while not (self.finished or (or_there_is_room and self.room())):
            self.run(self.running[0][0] - self._tick)

    def unfinished(self) -> Iterator[tuple[int, int, int]]:
        """Yield the group, the number and the missing tokens of each answer that has not ended."""
        for last, answer in self.running:
            yield answer.group, answer.sample, last - self._tick
        for answer in self._queue:
            yield answer.group, answer.sample, answer.new_tokens

    def _admit(self) -> None:
        queue = self._queue
        while queue and (queue[0].room <= self._free or not self.running):
            answer = queue.popleft()
            self._free -= answer.room
            self._prefill += answer.prefill
            self._context += answer.length
            heapq.heappush(self.running, (self._tick + answer.new_tokens, answer))

    def _end(self, answer: _Answer) -> None:
        self._context -= answer.length + answer.new_tokens
        self._free += answer.room
        self.open[answer.group] -= 1
        if not self.open[answer.group]:
            self._free += self._prompt_room.pop(answer.group)
            self.finished.append((answer.group, self.clock))
