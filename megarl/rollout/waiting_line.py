"""Keeps episodes waiting, unopened, where their environment limits how many may run at once.

Each runner has its own lines, so validation never waits for episodes that partial rollout carries.
"""

import heapq
from collections.abc import Iterator, Mapping

from megarl.rollout.running import RunningEpisode
from megarl.types import EpisodeId


class WaitingLine:
    """Lets one task's episodes in on one engine replica, at most `limit` at a time.

    They enter strictly by age. So whatever a group waits for is at least as old as itself, and the
    scheduler, which lifts the token budget of the oldest paused groups first, frees its way.

    Args:
        running: the runner's open episodes, of all tasks.
    """

    def __init__(self, limit: int, running: Mapping[EpisodeId, RunningEpisode]) -> None:
        self._limit = limit
        self._running = running
        self._inside: list[EpisodeId] = []
        self._heap: list[EpisodeId] = []
        self.waiting: set[EpisodeId] = set()

    def join(self, id: EpisodeId) -> None:
        if id not in self.waiting:
            self.waiting.add(id)
            heapq.heappush(self._heap, id)

    def let_in(self) -> Iterator[EpisodeId]:
        """Yield the episodes for which there is room now. The caller opens each before the next."""
        while self._heap and len(self._still_inside()) < self._limit:
            id = heapq.heappop(self._heap)
            self.waiting.remove(id)
            self._inside.append(id)
            yield id

    @property
    def is_stalled(self) -> bool:
        """Tell whether episodes wait, and all that run are paused at the step's token budget."""
        inside = self._still_inside() if self.waiting else []
        return len(inside) == self._limit and all(self._running[id].is_paused for id in inside)

    def _still_inside(self) -> list[EpisodeId]:
        self._inside = [id for id in self._inside if id in self._running]
        return self._inside
