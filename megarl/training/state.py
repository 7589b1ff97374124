"""Saves and loads master weights and Adam's moments, as a distributed checkpoint of Megatron.

They are stored under Hugging Face's names and shapes, so they load at any layout. Each rank
writes and reads views of its own part of the optimizer: nothing is gathered or copied.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing import ShardedTensor

from megarl.compat import megatron_checkpoint, megatron_cpu
from megarl.models.families import HEAD, ShardKind
from megarl.models.sharding import boxes, saved_shape
from megarl.training.adam import MASTER
from megarl.training.engine import TrainEngine
from megarl.training.weights import Place, local_weights


def save(engines: Sequence[TrainEngine], folder: Path) -> None:
    """Write some models' optimizer state into an existing folder. All ranks call this together."""
    shards: dict[str, list[ShardedTensor]] = {}
    for engine in engines:
        shards |= _shards(engine, with_copies=False)
    strategy = megatron_checkpoint.SaveStrategy(engines[0].mesh.world.group)
    # torch's planner checks that the shards cover each tensor exactly once.
    dist_checkpointing.save(shards, str(folder), strategy, validate_access_integrity=False)


@torch.no_grad()
def load(engine: TrainEngine, folder: Path) -> None:
    """Load a model's weights and optimizer state, once `engine.optimizer.steps` has been set.

    With 0 steps only the weights are read, and Adam's moments start from zero.
    """
    shards = _shards(engine, with_copies=True)
    if not engine.optimizer.steps:
        shards = {key: views for key, views in shards.items() if key.split("/")[-2] == MASTER}
    with megatron_cpu.cuda_names():
        strategy = megatron_checkpoint.LoadStrategy(engine.mesh.world.group)
        dist_checkpointing.load(shards, str(folder), strategy, validate_access_integrity=False)
        engine.optimizer.adam.copy_masters_to_weights()
        for chunk in engine.optimizer.wrapped:
            chunk.start_param_sync()


def _shards(engine: TrainEngine, with_copies: bool) -> dict[str, list[ShardedTensor]]:
    """Return views of this rank's optimizer state, by their keys in the checkpoint.

    Args:
        with_copies: includes the tensors that another rank holds too, and is the one to save.
    """
    spec = engine.spec
    tp = parallel_state.get_tensor_model_parallel_group()
    shards: dict[str, list[ShardedTensor]] = {}
    owner = "critic/" if spec.values else ""
    for name, place, weight in itertools.chain.from_iterable(map(local_weights, engine.chunks)):
        is_tied_copy = name == HEAD.megatron and spec.tied
        is_copy = is_tied_copy or (weight.mapping.shard is ShardKind.WHOLE and tp.rank() > 0)
        if is_copy and not with_copies:
            continue
        width = math.prod(place.shard().shape[1:])
        for kind, start, flat in _parts_at(engine, place):
            located = boxes(spec, weight, tp.rank(), tp.size(), flat, start, width)
            for source, offset, view in located:
                key = f"{owner}{kind}/{source}"
                whole = saved_shape(source, weight.shapes[source])
                shard = ShardedTensor(key, view, view.dtype, tuple(view.shape), whole, offset, None)
                shards.setdefault(key, []).append(shard)
    return shards


def _parts_at(engine: TrainEngine, place: Place) -> Iterator[tuple[str, int, torch.Tensor]]:
    """Yield this data-parallel rank's slice of one weight's master copy and Adam's moments.

    Each comes with its name, and with where it starts in the weight's flattened shard. In a stack
    of experts, the rank's slice of the parameter may begin or end within an expert, or miss it.
    """
    size = place.shard().numel()
    first = size * (place.index_in_stack or 0)
    for kind, start, flat in engine.optimizer.state_of(place.parameter):
        low = max(start, first)
        high = min(start + len(flat), first + size)
        if low < high:
            yield kind, low - first, flat.detach()[low - start : high - start]
