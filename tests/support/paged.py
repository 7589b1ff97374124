"""A scripted engine with a small paged KV cache, which it fills and preempts as vLLM does."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from tests.support.scripted import ScriptedEngine


@dataclass
class PagedEngine(ScriptedEngine):
    """Starts requests in order while their tokens fit, and preempts the latest when blocks run out.

    A group's samples share the whole blocks of their prompt. Freed blocks stay cached until they
    are needed, the last of a request first.
    """

    real_tokens: int | None = None  # if set, `cache_size` overstates the capacity
    queue: deque = field(default_factory=deque)  # ids that wait
    held: dict = field(default_factory=dict)  # the names of each started request's blocks
    users: Counter = field(default_factory=Counter)  # of each block that is held
    cached: dict = field(default_factory=dict)  # free blocks, the next to be evicted first
    reached: dict = field(default_factory=dict)  # how far each request has been computed
    found: dict = field(default_factory=dict)  # the cached tokens of each request's prompt

    def add(self, request):
        super().add(request)
        self.queue.append(request.id)

    def abort(self, ids):
        for request_id in ids:
            self._leave(request_id)
        super().abort(ids)

    def cancel(self, request_id):
        self._leave(request_id)
        super().cancel(request_id)

    def clear_cache(self):
        super().clear_cache()
        self.cached.clear()

    def step(self):
        self.log.append(("step", None))
        preemptions = self._grow()
        computed, recomputed = len(self.held), 0
        while self.queue and not preemptions:
            request_id = self.queue[0]
            names = self._blocks(request_id)
            needed = sum(name not in self.users for name in names)
            watermark = int(self.headroom * self._capacity) if self.held else 0
            if len(self.users) + needed + watermark > self._capacity:
                break
            whole = names[: (self._length(request_id) - 1) // self.cache_size.block]
            known = [name in self.users or name in self.cached for name in whole]
            start = [*known, False].index(False) * self.cache_size.block
            self.found.setdefault(request_id, start)
            computed += self._length(request_id) - start
            recomputed += max(self.reached.get(request_id, 0) - start, 0)
            self._hold(self.queue.popleft(), names)
        self.cache_use.record(computed, recomputed, preemptions, len(self.users) / self._capacity)

        deltas = []
        for request_id in list(self.held):
            self.reached[request_id] = self._length(request_id)
            delta = self._advance(*self.running[request_id])
            deltas.append(delta._replace(cached_tokens=self.found[request_id]))
            if delta.finish:
                self._leave(request_id)
        return deltas

    @property
    def _capacity(self):
        return int(self.real_tokens or self.cache_size.tokens) // self.cache_size.block

    def _length(self, request_id):
        request, new = self.running[request_id]
        return len(request.tokens) + len(new)

    def _blocks(self, request_id):
        request, _ = self.running[request_id]
        block = self.cache_size.block
        shared = self.cache_size.shared_tokens(self.prompt_length) // block
        count = math.ceil(self._length(request_id) / block)
        group = (request.cache_version, request.tokens[1])
        return [(group, index, None if index < shared else request.seed) for index in range(count)]

    def _grow(self):
        """Give a block to each request that needs one, and return the number of preemptions."""
        preemptions = 0
        for request_id, names in list(self.held.items()):
            if self._length(request_id) <= len(names) * self.cache_size.block:
                continue
            while request_id in self.held and len(self.users) == self._capacity:
                latest = next(reversed(self.held))
                self._leave(latest)
                self.queue.appendleft(latest)
                preemptions += 1
            if request_id in self.held:
                self._hold(request_id, self._blocks(request_id)[-1:])
        return preemptions

    def _hold(self, request_id, names):
        self.held.setdefault(request_id, []).extend(names)
        self.users.update(names)
        for name in names:
            self.cached.pop(name, None)
        while len(self.users) + len(self.cached) > self._capacity:
            del self.cached[next(iter(self.cached))]

    def _leave(self, request_id):
        if request_id not in self.held:
            self.queue.remove(request_id)
        for name in reversed(self.held.pop(request_id, [])):
            self.users[name] -= 1
            if not self.users[name]:
                del self.users[name]
                self.cached[name] = None
