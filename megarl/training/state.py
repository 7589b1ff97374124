"""Saves and loads master weights and Adam's moments, as a distributed checkpoint of Megatron.

They are stored under Hugging Face's names and shapes, so they load at any layout. Each rank
writes and reads views of its own part of the optimizer: nothing is gathered or copied.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor

from megarl.compat import megatron_checkpoint, megatron_cpu
from megarl.models.sharding import saved_shape
from megarl.training.adam import MASTER
from megarl.training.engine import TrainEngine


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
    shards: dict[str, list[ShardedTensor]] = {}
    owner = "critic/" if engine.spec.values else ""
    boxes = engine.implementation.state_boxes(engine.optimizer, with_copies)
    for kind, name, shape, offset, view in boxes:
        key = f"{owner}{kind}/{name}"
        whole = saved_shape(name, shape)
        shard = ShardedTensor(key, view, view.dtype, tuple(view.shape), whole, offset, None)
        shards.setdefault(key, []).append(shard)
    return shards
