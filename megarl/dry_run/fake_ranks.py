"""Lets one process act as any rank of a large job. Its collectives return at once."""

import contextlib
import importlib
from datetime import timedelta
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer.moe.experts import SequentialMLP

from megarl.config import ActorConfig
from megarl.distributed.mesh import Mesh, MeshCoordinate
from megarl.training import parallel
from megarl.training.dispatch import Dispatcher

_one_by_one = SequentialMLP.forward


class _LoneMesh(Mesh):
    """Stands in for the trainer's mesh. It takes each other rank to hold what this one holds."""

    def __init__(self, world: Any, coordinate: MeshCoordinate) -> None:
        self.world = world
        self.coordinate = MeshCoordinate(0, is_collector=False, stages=coordinate.stages)
        self.dp_size = world.dp_size

    def broadcast(self, value: Any = None) -> Any:
        return value

    def collect(self, result: Any) -> list[Any]:
        return [result]


def join(rank: int, ranks: int, config: ActorConfig) -> Mesh:
    """Make Megatron's process groups on torch's fake back end, and return the trainer's mesh."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
    store = dist.HashStore()
    dist.init_process_group("cpu:fake,meta:fake", store=store, rank=rank, world_size=ranks)
    for name in ("reduce_scatter_tensor_coalesced_", "allgather_into_tensor_coalesced_"):
        torch.library.impl(f"c10d::{name}", "Meta", _finished)  # torch lacks only these
    world: Any = SimpleNamespace(
        rank=rank,
        size=ranks,
        dp_size=ranks // config.ranks_per_replica,
        timeout=timedelta(minutes=1),
        dispatching=contextlib.nullcontext,
        note_progress=lambda: None,
    )
    Dispatcher.splits_on_host = _with_equal_loads  # type: ignore[method-assign]
    SequentialMLP.forward = _with_equal_experts
    with mock.patch.object(parallel, "Mesh", _LoneMesh):
        return parallel.start_megatron(world, config, seed=0)


def _finished(*_: Any) -> Any:
    return torch._C._distributed_c10d.FakeWork().boxed()


def expect_hidden_states(inputs: list[int], outputs: list[int]) -> None:
    """Have the other pipeline stages announce these shapes of this stage's inputs and outputs."""
    P2PCommunicator._communicate_shapes = lambda *_: (inputs, outputs)


def _with_equal_loads(self: Dispatcher) -> list[list[int]]:
    """Replace the MoE dispatcher's reading of its token counts, by giving each rank as many."""
    splits = _equal_parts(self.num_out_tokens, self.ep_size)
    return [splits, splits]


def _with_equal_experts(self: Any, rows: torch.Tensor, counts: torch.Tensor, *others: Any) -> Any:
    """Give each of the experts that run one by one as many rows, as meta counts have no value."""
    return _one_by_one(self, rows, torch.tensor(_equal_parts(len(rows), len(counts))), *others)


def _equal_parts(total: int, parts: int) -> list[int]:
    each, extra = divmod(total, parts)
    return [each + (number < extra) for number in range(parts)]
