"""Saves and loads Megatron's distributed checkpoint over a process group of our choice.

Its own strategies gather the ranks' plans over the default group. With NCCL that takes new buffers
for each peer on rank 0's GPU. Its writer also starts processes, which outlive a killed rank or hang
the save. The files are the same as theirs.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreLoadPlanner,
    MCoreSavePlanner,
    TorchDistLoadShardedStrategy,
    TorchDistSaveShardedStrategy,
    mcore_to_pyt_state_dict,
)

Shards = dict[str, list[ShardedTensor]]  # this rank's parts of each tensor, by the tensor's key


class SaveStrategy(TorchDistSaveShardedStrategy):
    """Writes a checkpoint's shards from this process. `group` is a gloo group of all ranks."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__("torch_dist", 1)
        self._group = group

    def save(self, shards: Shards, folder: Path) -> None:
        # From 0.21 on Megatron puts an empty dict among the tensors. Format 1 has a file for it.
        if shards.pop("common_state", None) and dist.get_rank() == 0:
            torch.save({}, Path(folder, "common.pt"))
        dcp.save(
            mcore_to_pyt_state_dict(shards),
            storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),
            planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
            process_group=self._group,
        )


class LoadStrategy(TorchDistLoadShardedStrategy):
    """Fills this rank's shards from a checkpoint, in place. `group` is a gloo group of all."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self._group = group

    def load(self, shards: Shards, folder: Path) -> dict[str, Any]:
        planner = MCoreLoadPlanner(
            shapes_validation_sharded_tensors=[parts[0] for parts in shards.values()],
            flatten_state_dict=False,
            flatten_sharded_tensors=False,
        )
        dcp.load(
            mcore_to_pyt_state_dict(shards, is_loading=True),
            storage_reader=dcp.FileSystemReader(folder),
            planner=planner,
            process_group=self._group,
        )
        return {}
