"""A replica is the tensor-parallel ranks of one inference engine, which work in lockstep.

Each rank runs its own copy of vLLM's scheduler, so all must get the same commands in the same
order. The first rank, the leader, decides and broadcasts them; its peers follow.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from megarl.distributed.mesh import Mesh
from megarl.rollout.cost_model import StepTimeMeter
from megarl.rollout.kv_cache import CacheSize, CacheUse
from megarl.rollout.stop_strings import Decode, StopStrings
from megarl.types import PlacedImage


@dataclass(frozen=True)
class Request:
    """A request asks the engine to continue `tokens` until a stop token, or for `max_tokens`."""

    id: str
    tokens: list[int]
    max_tokens: int
    temperature: float
    stop_ids: tuple[int, ...]
    seed: int
    cache_version: int  # it shares KV blocks only with requests that have the same
    stop: StopStrings | None = None
    top_k: int = 0
    top_p: float = 1.0
    images: tuple[PlacedImage, ...] = ()
    streams: bool = False  # each command returns its new tokens, and not only the last


class Delta(NamedTuple):
    """A delta holds the tokens that one policy version has newly sampled for a request."""

    id: str
    tokens: list[int]
    logprobs: list[float]  # one for each token
    finish: str | None  # "stop" or "length" if the request has ended
    cached_tokens: int  # of its prompt, which needed no prefill
    routes: np.ndarray | None = None  # `Sequence.routes`, when it has ended or after a drain


class Engine(Protocol):
    """An inference engine must offer these methods to a replica. `VllmEngine` describes them."""

    cache_size: CacheSize
    cache_use: CacheUse

    @property
    def busy(self) -> bool: ...
    def add(self, request: Request) -> None: ...
    def keep_free(self, share: float) -> None: ...
    def step(self) -> list[Delta]: ...
    def drain(self) -> list[Delta]: ...
    def routes(self, request_id: str) -> np.ndarray | None: ...
    def abort(self, ids: Sequence[str]) -> None: ...
    def cancel(self, request_id: str) -> None: ...
    def clear_cache(self) -> None: ...


@dataclass(frozen=True)
class Command:
    """A command tells all ranks of an engine replica what to do next. Its fields apply in order."""

    cancel: Sequence[str] = ()  # ids of requests to end at once, and whose tokens to discard
    abort: Sequence[str] = ()  # ids of requests to end after a drain
    clear_cache: bool = False
    add: Sequence[Request] = ()
    headroom: float = 0.0  # the share of the KV cache that starting a request must leave free
    steps: int = 0
    drain: bool = False  # collect every token so far; needed before an abort or new weights
    stop: bool = False  # the peers return from `follow`


class Replica:
    """Drives one rank's engine, and gathers each request's tokens until it ends.

    Draining the engine at a rollout's end returns the tokens of unfinished requests too. Those of
    a request that streams are returned after every command.

    Attributes:
        steps: the number of engine steps that it has taken.
    """

    def __init__(self, engine: Engine, mesh: Mesh, decode: Decode) -> None:
        self.engine = engine
        self.mesh = mesh
        self.meter = StepTimeMeter()
        self.steps = 0
        self._decode = decode
        self._stops: dict[str, StopStrings] = {}  # by request id
        self._streams: set[str] = set()  # request ids
        # By request id: its tokens so far, their log-probs, and its prompt's cached tokens.
        self._gathered: dict[str, tuple[list[int], list[float], int]] = {}
        self._latest: list[Delta] = []
        self._checksum = 0  # of all tokens so far

    def command(self, command: Command) -> list[Delta]:
        """Broadcast a command from an engine replica's first rank, and carry it out there too.

        Returns one delta for each request that has ended or streams, and after a drain for the
        others too.
        """
        self.mesh.broadcast((command, self._checksum))
        return self._execute(command)

    def running(self) -> set[str]:
        """Return the ids of the requests that got a token in the latest engine step."""
        return {delta.id for delta in self._latest}

    @property
    def batch_size(self) -> int:
        """Return the number of requests that got a token in the latest engine step."""
        return len(self._latest)

    def gathered_tokens(self, request_id: str) -> int:
        """Count the tokens of an unfinished request that no command has returned yet."""
        so_far = self._gathered.get(request_id)
        return len(so_far[0]) if so_far else 0

    def follow(self) -> None:
        """Carry out the commands that the engine replica's first rank broadcasts, until `stop`."""
        while True:
            command, checksum = self.mesh.broadcast()
            if checksum != self._checksum:
                raise RuntimeError("this rank's engine sampled other tokens than its leader's")
            self._execute(command)
            if command.stop:
                return

    def _execute(self, command: Command) -> list[Delta]:
        self.mesh.world.note_progress()
        for request_id in command.cancel:
            self.engine.cancel(request_id)
            self._forget(request_id)
        if command.abort:
            if self._gathered:
                raise RuntimeError("an abort would lose sampled tokens: drain the replica first")
            self.engine.abort(command.abort)
            for request_id in command.abort:
                self._forget(request_id)
        if command.clear_cache:
            self.engine.clear_cache()
        for request in command.add:
            self.engine.add(request)
            self.meter.add(request.id, len(request.tokens))
            if request.stop:
                self._stops[request.id] = request.stop
            if request.streams:
                self._streams.add(request.id)
        self.engine.keep_free(command.headroom)
        deltas: list[Delta] = []
        for _ in range(command.steps):
            if self.engine.busy:
                start = time.perf_counter()
                deltas += self._gather(self.engine.step(), start)
                self.steps += 1
        if command.drain:
            start = time.perf_counter()
            deltas += self._gather(self.engine.drain(), start)
            for request_id, (tokens, logprobs, cached) in self._gathered.items():
                routes = self.engine.routes(request_id)
                deltas.append(Delta(request_id, tokens, logprobs, None, cached, routes))
            self._gathered = {}
        if self._streams:
            deltas += self._take_streamed()
        return deltas

    def _take_streamed(self) -> list[Delta]:
        """Return the new tokens of the unfinished requests that stream."""
        deltas = []
        for request_id in self._streams & self._gathered.keys():
            tokens, logprobs, cached = self._gathered[request_id]
            if tokens:
                deltas.append(Delta(request_id, tokens, logprobs, None, cached))
                self._gathered[request_id] = ([], [], cached)
        return deltas

    def _gather(self, deltas: list[Delta], start: float) -> list[Delta]:
        """Record an engine step's new tokens and its duration, and return finished requests."""
        seconds = time.perf_counter() - start
        gathered = self._gathered
        ended = []
        if self._stops:
            deltas = self._end_at_stop_strings(deltas)
        # This runs for each request in each step, so all else waits for a request's start or end.
        for request_id, tokens, logprobs, finish, cached, routes in deltas:
            so_far = gathered.get(request_id)
            if so_far is None:
                so_far = ([], [], cached)
                gathered[request_id] = so_far
                self.meter.start(request_id, cached)
            so_far[0].extend(tokens)
            so_far[1].extend(logprobs)
            if finish:
                ended.append(Delta(request_id, so_far[0], so_far[1], finish, so_far[2], routes))
        self._latest = deltas or self._latest
        self.meter.record(len(deltas), seconds)
        for delta in ended:
            self._forget(delta.id)
        if self.mesh.has_peers:  # a sum, since the order of the deltas may differ between ranks
            total = sum([token for delta in deltas for token in delta.tokens])
            self._checksum = hash((self._checksum, len(deltas), total))
        return ended

    def _end_at_stop_strings(self, deltas: list[Delta]) -> list[Delta]:
        """End each request whose text now contains one of its stop strings.

        Every rank checks for itself, in the same order, so that no step waits for a command.
        """
        deltas = sorted(deltas, key=lambda delta: delta.id)
        for index, delta in enumerate(deltas):
            stop = self._stops.get(delta.id)
            if delta.finish or not stop:
                continue
            stop.add(delta.tokens)
            if stop.is_met(self._decode):
                routes = self.engine.routes(delta.id)
                deltas[index] = delta._replace(finish="stop", routes=routes)
                self.engine.cancel(delta.id)
        return deltas

    def _forget(self, request_id: str) -> None:
        self._gathered.pop(request_id, None)
        self._stops.pop(request_id, None)
        self._streams.discard(request_id)
        self.meter.remove(request_id)
