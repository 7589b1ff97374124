"""The device mesh, and the decorators that decide who gets a method's input and who returns data.

Every rank calls a worker's method, and every rank gets the same list back: one result for each
DP index, from that index's collector.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

import torch.distributed as dist

from megarl.distributed.exchange import deliver
from megarl.distributed.world import World
from megarl.types import Batch, Update

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class MeshCoordinate:
    """One rank's place in a mesh."""

    dp_rank: int
    is_collector: bool
    roles: tuple[str, ...] = ()  # decide which fields it is sent


class Mesh:
    """The coordinates of all ranks. All ranks build it together."""

    def __init__(self, world: World, coordinate: MeshCoordinate) -> None:
        self.world, self.coordinate = world, coordinate
        self.coordinates = world.all_gather(coordinate)
        self.dp_size = max(s.dp_rank for s in self.coordinates) + 1
        members: list[list[int]] = [[] for _ in range(self.dp_size)]
        for rank, other in enumerate(self.coordinates):
            members[other.dp_rank].append(rank)
        collectors = [[r for r in ranks if self.coordinates[r].is_collector] for ranks in members]
        if any(len(ranks) != 1 for ranks in collectors):
            raise ValueError(f"each DP index needs exactly one collector, not {collectors}")
        self.collector = collectors[coordinate.dp_rank][0]
        self.has_peers = len(members[coordinate.dp_rank]) > 1
        self.collectors = world.new_group(sorted(ranks[0] for ranks in collectors))
        self._peers = [world.new_group(ranks) for ranks in members][coordinate.dp_rank]

    def broadcast(self, value: Any = None) -> Any:
        """The collector's value, on every rank of its DP index."""
        box = [value]
        if self.has_peers:
            dist.broadcast_object_list(box, src=self.collector, group=self._peers)
        return box[0]

    def collect(self, result: R) -> list[R]:
        if not self.coordinate.is_collector:
            return list(self.broadcast())
        gathered: list[Any] = [None] * self.dp_size
        dist.all_gather_object(gathered, (self.coordinate.dp_rank, result), group=self.collectors)
        by_dp_rank = dict(gathered) | {self.coordinate.dp_rank: result}
        return list(self.broadcast([by_dp_rank[i] for i in range(self.dp_size)]))


class Local(Generic[R]):
    """A bulky part of a result. It stays on its collector, and is None on all other ranks."""

    def __init__(self, value: R | None = None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Local, ()


class Worker(Protocol):
    mesh: Mesh


W = TypeVar("W", bound=Worker)
_inside_a_call: ContextVar[bool] = ContextVar("inside_a_call", default=False)


def _call(mesh: Mesh, method: Callable[[], Any]) -> Any:
    if _inside_a_call.get():
        return method()
    token = _inside_a_call.set(True)
    try:
        result = method()
        with mesh.world.dispatching():
            return mesh.collect(result)
    finally:
        _inside_a_call.reset(token)


def one_to_all(
    method: Callable[Concatenate[W, P], R | None],
) -> Callable[Concatenate[W, P], list[R]]:
    """Give every rank the same arguments. Inside another decorated method it is a plain call."""

    @functools.wraps(method)
    def call(worker: W, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return _call(worker.mesh, lambda: method(worker, *args, **kwargs))

    return call


def split_by_dp(
    **fields_by_role: Sequence[str],
) -> Callable[
    [Callable[Concatenate[W, Batch, P], R | None]], Callable[Concatenate[W, Update, P], list[R]]
]:
    """Turn an `Update` into each rank's `Batch`, holding the fields that the rank's roles read."""

    def decorate(method: Callable[Concatenate[W, Batch, P], R | None]) -> Any:
        @functools.wraps(method)
        def call(worker: W, data: Update | Batch, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            mesh = worker.mesh
            if isinstance(data, Update):
                wanted = [
                    (
                        coordinate.dp_rank,
                        {f for role in coordinate.roles for f in fields_by_role.get(role, ())},
                    )
                    for coordinate in mesh.coordinates
                ]
                with mesh.world.dispatching():
                    deliver(mesh.world, data, wanted)
            batch = data.batch(mesh.coordinate.dp_rank) if isinstance(data, Update) else data
            return _call(mesh, lambda: method(worker, batch, *args, **kwargs))

        return call

    return decorate
