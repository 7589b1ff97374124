"""The ranks of one engine. Each schedules for itself, so all must get the very same commands."""

import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from megarl.distributed.mesh import Mesh
from megarl.rollout.cost_model import StepTimeMeter


@dataclass(frozen=True)
class Request:
    id: str
    tokens: list[int]
    max_tokens: int
    temperature: float
    stop_ids: tuple[int, ...]
    seed: int
    cache_version: int  # it shares KV blocks only with requests that have the same


@dataclass(frozen=True)
class Delta:
    """What one engine step added to a request."""

    id: str
    tokens: list[int]
    logprobs: list[float]
    finish: str | None
    cached_tokens: int  # of its prompt, which needed no prefill


class Engine(Protocol):
    @property
    def busy(self) -> bool: ...
    def add(self, request: Request) -> None: ...
    def step(self) -> list[Delta]: ...
    def abort(self, ids: Sequence[str]) -> None: ...
    def clear_cache(self) -> None: ...


@dataclass(frozen=True)
class Command:
    abort: Sequence[str] = ()
    clear_cache: bool = False
    add: Sequence[Request] = ()
    steps: int = 0
    stop: bool = False


class Replica:
    def __init__(self, engine: Engine, mesh: Mesh) -> None:
        self.engine, self.mesh, self.meter = engine, mesh, StepTimeMeter()
        self._checksum = 0  # of all tokens so far

    def command(self, command: Command) -> list[Delta]:
        """On the leader: have all ranks of the replica carry it out."""
        self.mesh.broadcast((command, self._checksum))
        return self._execute(command)

    def follow(self) -> None:
        """On the leader's peers: obey until told to stop."""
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
            self.engine.abort(command.abort)
            self.meter.drop(command.abort)
        if command.clear_cache:
            self.engine.clear_cache()
        for request in command.add:
            self.engine.add(request)
            self.meter.add(request.id, len(request.tokens))
        deltas: list[Delta] = []
        for _ in range(command.steps):
            if self.engine.busy:
                deltas += self._step()
        if self.mesh.has_peers:
            sampled = sorted((delta.id, delta.tokens) for delta in deltas)
            self._checksum = zlib.crc32(repr(sampled).encode(), self._checksum)
        return deltas

    def _step(self) -> list[Delta]:
        start = time.perf_counter()
        deltas = self.engine.step()
        self.meter.record({d.id: d.cached_tokens for d in deltas}, time.perf_counter() - start)
        self.meter.drop(delta.id for delta in deltas if delta.finish)
        return deltas
