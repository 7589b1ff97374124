"""Moves per-token data straight between the ranks that own sequences and those that train on them.

Every rank knows each sequence's owner, data-parallel rank and length, so no sizes are exchanged.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist

from megarl.distributed.mesh import Mesh, MeshCoordinate
from megarl.distributed.world import World
from megarl.types import Batch, FieldSpec, RouteSpec, SequenceInfo

Tensors = list[torch.Tensor]


def all_to_all(
    world: World, outgoing: Sequence[Tensors], sizes: Sequence[list[int]], dtype: torch.dtype
) -> list[Tensors]:
    """Exchange flat tensors between all ranks, and return those that came from each rank.

    Args:
        outgoing: for each rank, the tensors to send to it.
        sizes: for each rank, the number of elements in each tensor that it sends here.
    """
    pieces = [tensor for tensors in outgoing for tensor in tensors]
    sent = torch.cat([torch.empty(0, dtype=dtype), *pieces])
    sent_totals = [sum(map(len, tensors)) for tensors in outgoing]
    received_totals = [sum(lengths) for lengths in sizes]
    received = sent.new_empty(sum(received_totals))
    dist.all_to_all_single(  # as bytes, since gloo has no int16
        received.view(torch.uint8),
        sent.view(torch.uint8),
        [total * dtype.itemsize for total in received_totals],
        [total * dtype.itemsize for total in sent_totals],
        group=world.group,
    )
    from_ranks = zip(received.split(received_totals), sizes, strict=True)
    return [list(part.split(lengths)) if lengths else [] for part, lengths in from_ranks]


def send_to_trainers(
    mesh: Mesh, batch: Batch, spec: FieldSpec, own: Mapping[int, torch.Tensor]
) -> Tensors | None:
    """Send one per-token field of this rank's sequences to the pipeline stages that read it.

    Args:
        own: the field's values, by the sequence's index.

    Returns:
        A tensor for each sequence of `batch.shard`, or None if this stage does not read the field.
    """
    world = mesh.world
    for_dp_ranks = [
        [own[sequence.index] for sequence in shard if sequence.owner_rank == world.rank]
        for shard in batch.shards
    ]
    outgoing = [
        for_dp_ranks[receiver.dp_rank] if _reads(receiver, spec) else []
        for receiver in mesh.coordinates
    ]

    is_reader = _reads(mesh.coordinate, spec)
    sizes: list[list[int]] = [[] for _ in range(world.size)]
    if is_reader:
        for sequence in batch.shard:
            tokens = sequence.trained if spec.trained_only else sequence.length
            sizes[sequence.owner_rank].append(tokens)

    arrived = [iter(tensors) for tensors in all_to_all(world, outgoing, sizes, spec.dtype)]
    if not is_reader:
        return None
    return [next(arrived[sequence.owner_rank]) for sequence in batch.shard]


def _reads(coordinate: MeshCoordinate, spec: FieldSpec) -> bool:
    return any(stage in spec.stages for stage in coordinate.stages)


def send_routes(
    mesh: Mesh, batch: Batch, spec: RouteSpec, own: Mapping[int, np.ndarray], dtype: torch.dtype
) -> Tensors:
    """Send each rank of the pipeline the engine's experts in its own layers, for `Batch.routes`.

    Args:
        own: [routed, layers with experts, chosen], by the sequence's index.
        dtype: an integer type that holds all ranks' values.
    """
    world = mesh.world

    @functools.cache  # the tensor- and context-parallel ranks of a stage get the same
    def for_stage(dp_rank: int, pipeline_rank: int) -> Tensors:
        shard = batch.shards[dp_rank]
        routes = [own[sequence.index] for sequence in shard if sequence.owner_rank == world.rank]
        parts = (np.take(array, spec.columns[pipeline_rank], axis=1) for array in routes)
        return [torch.from_numpy(part).to(dtype).flatten() for part in parts]

    outgoing = [for_stage(other.dp_rank, other.pipeline_rank) for other in mesh.coordinates]
    layers = len(spec.columns[mesh.coordinate.pipeline_rank])
    sizes: list[list[int]] = [[] for _ in range(world.size)]
    for sequence in batch.shard:
        sizes[sequence.owner_rank].append(sequence.routed * layers * spec.chosen)

    arrived = [iter(tensors) for tensors in all_to_all(world, outgoing, sizes, dtype)]
    if not layers:
        return []
    return [
        next(arrived[sequence.owner_rank]).view(sequence.routed, layers, spec.chosen)
        for sequence in batch.shard
    ]


def return_to_owners(mesh: Mesh, batch: Batch, name: str) -> dict[int, torch.Tensor]:
    """Send a per-token field from the last pipeline stage to the ranks that own the sequences.

    Returns:
        The field's values [trained] for this rank's own sequences, by their index.
    """
    world = mesh.world
    outgoing: list[Tensors] = [[] for _ in range(world.size)]
    if mesh.coordinate.is_collector:
        for sequence, values in zip(batch.shard, batch.fields[name], strict=True):
            outgoing[sequence.owner_rank].append(values)

    expected: list[list[SequenceInfo]] = []  # from each rank
    for sender in mesh.coordinates:
        shard = batch.shards[sender.dp_rank] if sender.is_collector else []
        expected.append([sequence for sequence in shard if sequence.owner_rank == world.rank])
    sizes = [[sequence.trained for sequence in sequences] for sequences in expected]

    by_index = {}
    arrived = all_to_all(world, outgoing, sizes, torch.float32)
    for sequences, tensors in zip(expected, arrived, strict=True):
        for sequence, values in zip(sequences, tensors, strict=True):
            by_index[sequence.index] = values
    return by_index
