"""Replaces a function of Megatron that makes the host wait for the GPU."""

from typing import Any

import torch
from megatron.core.optimizer import clip_grads
from megatron.core.utils import local_multi_tensor_l2_norm


def l2_norm(
    _chunk_size: int, _noop_flag: torch.Tensor, tensor_lists: list[list[torch.Tensor]], *_: Any
) -> tuple[torch.Tensor, None]:
    """Return the norm [1] of many tensors together, with the signature of Apex's kernel.

    Without Apex or Transformer Engine, Megatron reads each parameter's norm back to the host.
    """
    norms = torch._foreach_norm([tensor for tensors in tensor_lists for tensor in tensors])
    return torch.linalg.vector_norm(torch.stack(norms), dim=0, keepdim=True), None


def avoid_host_syncs() -> None:
    """Replace Megatron's gradient norm by a version without a GPU sync."""
    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl = l2_norm
