"""Lets vLLM's GPU worker start on the CPU's tensors."""

import contextlib
import types

import torch
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.v1.worker import gpu_worker

from tests.support.pretend_h100.platform import MEMORY

# The interpreter pays for each tile and each of its elements. These fit the small models.
_EXPERT_TILES = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64}


def _init_device(worker):
    worker.device = torch.device("cpu")
    gpu_worker.init_worker_distributed_environment(
        worker.vllm_config, worker.rank, worker.distributed_init_method, worker.local_rank, "gloo"
    )
    worker.init_snapshot = types.SimpleNamespace(free_memory=MEMORY)
    worker._init_workspace_and_model_runner()


def install():
    gpu_worker.Worker.init_device = _init_device
    gpu_worker.Worker._scoped_allocator_max_split = lambda *_, **__: contextlib.nullcontext()
    gpu_worker.kernel_warmup = lambda *_: None  # it tunes FlashInfer and DeepGEMM
    fused_moe._config = _EXPERT_TILES | {"GROUP_SIZE_M": 1, "SPLIT_K": 1}
    ApplyRotaryEmb.forward_cuda = ApplyRotaryEmb.forward_native  # its kernel is in the GPU build
