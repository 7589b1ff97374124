"""A device mesh says which ranks work on the same data, and which of them returns the result.

As in verl, a mesh is each rank's `(dp_rank, is_collect)`. There is no controller to collect for, so
every rank calls a worker's method and gets the same list back, one result for each DP rank.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

import torch.distributed as dist

from megarl.distributed.world import World

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class MeshCoordinate:
    """A coordinate gives one rank's role in a device mesh. Ranks of one `dp_rank` share data."""

    dp_rank: int
    is_collector: bool  # it speaks for its DP rank
    stages: tuple[str, ...] = ()  # FIRST_STAGE, LAST_STAGE: they decide which fields it is sent
    pipeline_rank: int = 0  # it decides which layers' routes it is sent


class Mesh:
    """A mesh holds every rank's data-parallel coordinate. All ranks construct it together."""

    def __init__(self, world: World, coordinate: MeshCoordinate) -> None:
        self.world = world
        self.coordinate = coordinate
        self.coordinates = world.all_gather(coordinate)
        self.dp_size = max(other.dp_rank for other in self.coordinates) + 1
        members: list[list[int]] = [[] for _ in range(self.dp_size)]
        for rank, other in enumerate(self.coordinates):
            members[other.dp_rank].append(rank)
        collectors = [[r for r in ranks if self.coordinates[r].is_collector] for ranks in members]
        if any(len(ranks) != 1 for ranks in collectors):
            raise ValueError(f"each DP rank needs exactly one collector, not {collectors}")
        self.collector = collectors[coordinate.dp_rank][0]
        self.has_peers = len(members[coordinate.dp_rank]) > 1
        self.collectors = world.new_group(sorted(ranks[0] for ranks in collectors))
        self._peers = [world.new_group(ranks) for ranks in members][coordinate.dp_rank]

    def broadcast(self, value: Any = None) -> Any:
        """Broadcast a value to all ranks of one data-parallel shard, from their reporting rank."""
        box = [value]
        if self.has_peers:
            dist.broadcast_object_list(box, src=self.collector, group=self._peers)
        return box[0]

    def collect(self, result: R) -> list[R]:
        """Return one result for each data-parallel rank, in their order, on all ranks."""
        if not self.coordinate.is_collector:
            return list(self.broadcast())
        gathered: list[Any] = [None] * self.dp_size
        dist.all_gather_object(gathered, (self.coordinate.dp_rank, result), group=self.collectors)
        by_dp_rank = dict(gathered) | {self.coordinate.dp_rank: result}
        return list(self.broadcast([by_dp_rank[i] for i in range(self.dp_size)]))


class Local(Generic[R]):
    """Wraps a bulky part of a result so that it is not sent to other ranks, which receive None."""

    def __init__(self, value: R | None = None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Local, ()


class Worker(Protocol):
    """A worker is any object with a device mesh, whose methods all ranks call together."""

    mesh: Mesh


W = TypeVar("W", bound=Worker)
_inside_a_call: ContextVar[bool] = ContextVar("inside_a_call", default=False)


def one_to_all(
    method: Callable[Concatenate[W, P], R | None],
) -> Callable[Concatenate[W, P], list[R]]:
    """Decorate a method that all ranks call, so that each gets every data-parallel rank's result.

    Inside another such method it is a plain call, so workers nest.
    """

    @functools.wraps(method)
    def call(worker: W, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        if _inside_a_call.get():
            return method(worker, *args, **kwargs)
        token = _inside_a_call.set(True)
        try:
            result = method(worker, *args, **kwargs)
            with worker.mesh.world.dispatching():
                return worker.mesh.collect(result)
        finally:
            _inside_a_call.reset(token)

    return call
