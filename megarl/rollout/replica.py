"""A replica: the tensor-parallel ranks of one engine, and the commands that they carry out.

Each rank runs its own copy of vLLM's scheduler, so all must get the same commands in the same
order. The first rank, the leader, decides and broadcasts them; its peers follow.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from megarl.distributed.mesh import Mesh
from megarl.rollout.cost_model import StepTimeMeter


@dataclass(frozen=True)
class Request:
    """Asks the engine to continue `tokens` until one of `stop_ids`, or for `max_tokens`."""

    id: str
    tokens: list[int]
    max_tokens: int
    temperature: float
    stop_ids: tuple[int, ...]
    seed: int
    cache_version: int  # it shares KV blocks only with requests that have the same


class Delta(NamedTuple):
    """A request's new tokens, all from one policy version."""

    id: str
    tokens: list[int]
    logprobs: list[float]  # one for each token
    finish: str | None  # "stop" or "length" if the request has ended
    cached_tokens: int  # of its prompt, which needed no prefill


class Engine(Protocol):
    """What a replica needs of an inference engine. `VllmEngine` describes the methods."""

    @property
    def busy(self) -> bool: ...
    def add(self, request: Request) -> None: ...
    def step(self) -> list[Delta]: ...
    def drain(self) -> list[Delta]: ...
    def abort(self, ids: Sequence[str]) -> None: ...
    def clear_cache(self) -> None: ...


@dataclass(frozen=True)
class Command:
    """What all ranks of a replica do next, in the order of the fields."""

    abort: Sequence[str] = ()  # request ids
    clear_cache: bool = False
    add: Sequence[Request] = ()
    steps: int = 0
    drain: bool = False  # collect every token so far; needed before an abort or new weights
    stop: bool = False  # the peers return from `follow`


class Replica:
    """One rank of a replica. It gathers each request's tokens until that ends or is drained."""

    def __init__(self, engine: Engine, mesh: Mesh) -> None:
        self.engine, self.mesh, self.meter = engine, mesh, StepTimeMeter()
        self._gathered: dict[str, tuple[list[int], list[float], int]] = {}  # by request id
        self._checksum = 0  # of all tokens so far

    def command(self, command: Command) -> list[Delta]:
        """On the leader: have all ranks carry out the command.

        Returns one delta for each request that has ended, and after a drain for the others too.
        """
        self.mesh.broadcast((command, self._checksum))
        return self._execute(command)

    def follow(self) -> None:
        """On the leader's peers: carry out its commands until one says `stop`."""
        while True:
            command, checksum = self.mesh.broadcast()
            if checksum != self._checksum:
                raise RuntimeError("this rank's engine sampled other tokens than its leader's")
            self._execute(command)
            if command.stop:
                return

    def _execute(self, command: Command) -> list[Delta]:
        self.mesh.world.note_progress()
        if command.abort:
            if self._gathered:
                raise RuntimeError("an abort would lose sampled tokens: drain the replica first")
            self.engine.abort(command.abort)
            for request_id in command.abort:
                self.meter.remove(request_id)
        if command.clear_cache:
            self.engine.clear_cache()
        for request in command.add:
            self.engine.add(request)
            self.meter.add(request.id, len(request.tokens))
        deltas: list[Delta] = []
        for _ in range(command.steps):
            if self.engine.busy:
                start = time.perf_counter()
                deltas += self._gather(self.engine.step(), start)
        if command.drain:
            start = time.perf_counter()
            deltas += self._gather(self.engine.drain(), start)
            for request_id, (tokens, logprobs, cached) in self._gathered.items():
                deltas.append(Delta(request_id, tokens, logprobs, None, cached))
            self._gathered = {}
        return deltas

    def _gather(self, deltas: list[Delta], start: float) -> list[Delta]:
        """Take in the engine step that began at `start`, and return the requests that it ended."""
        seconds, gathered, ended = time.perf_counter() - start, self._gathered, []
        # This runs for each request in each step, so all else waits for a request's start or end.
        for request_id, tokens, logprobs, finish, cached in deltas:
            so_far = gathered.get(request_id)
            if so_far is None:
                so_far = gathered[request_id] = [], [], cached
                self.meter.start(request_id, cached)
            so_far[0].extend(tokens)
            so_far[1].extend(logprobs)
            if finish:
                ended.append(Delta(request_id, so_far[0], so_far[1], finish, so_far[2]))
        self.meter.record(len(deltas), seconds)
        for delta in ended:
            del gathered[delta.id]
            self.meter.remove(delta.id)
        if self.mesh.has_peers:  # a sum, since the order of the deltas may differ between ranks
            total = sum([token for delta in deltas for token in delta.tokens])
            self._checksum = hash((self._checksum, len(deltas), total))
        return ended
