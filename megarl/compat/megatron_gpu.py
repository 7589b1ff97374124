"""Replaces two functions of Megatron that make the host wait for the GPU."""

from typing import Any

import megatron.core
import torch
from megatron.core.optimizer import clip_grads
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.utils import local_multi_tensor_l2_norm


def l2_norm(
    _chunk_size: int, _noop_flag: torch.Tensor, tensor_lists: list[list[torch.Tensor]], *_: Any
) -> tuple[torch.Tensor, None]:
    """Return the norm [1] of many tensors together, with the signature of Apex's kernel.

    Without Apex or Transformer Engine, Megatron reads each parameter's norm back to the host.
    """
    norms = torch._foreach_norm([tensor for tensors in tensor_lists for tensor in tensors])
    return torch.linalg.vector_norm(torch.stack(norms), dim=0, keepdim=True), None


def permute(
    tokens: torch.Tensor,
    routing_map: torch.Tensor,
    *,
    probs: torch.Tensor,
    num_out_tokens: int,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sort tokens [tokens, hidden] by expert, with a copy for each expert that a token goes to.

    `routing_map` and `probs` are [tokens, experts]. Returns the copies, their probabilities and
    their tokens' indices. Megatron 0.16 calls `masked_select` twice, which waits for the result's
    size, although that is known when no token is dropped.
    """
    experts, indices = torch.nonzero_static(routing_map.T, size=num_out_tokens).T.contiguous()
    chosen = probs.flatten().index_select(0, indices * probs.shape[1] + experts)
    return tokens.index_select(0, indices), chosen, indices


def avoid_host_syncs() -> None:
    """Replace Megatron's gradient norm and MoE token permutation by versions without a GPU sync."""
    if clip_grads.l2_norm_impl is local_multi_tensor_l2_norm:
        clip_grads.l2_norm_impl = l2_norm
    if megatron.core.__version__.startswith("0.16."):
        token_dispatcher.permute = permute
