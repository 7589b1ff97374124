"""Implements context parallel (CP) as in DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank holds a contiguous slice of a micro-batch's tokens. Around attention, an all-to-all trades
that for all tokens of a slice of the heads, so every rank has the same work under any causal mask.
"""

import math

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel


def size() -> int:
    return int(parallel_state.get_context_parallel_world_size())


def own_slice(total: int) -> slice:
    """Return this context-parallel rank's slice of `total` tokens or heads."""
    start = parallel_state.get_context_parallel_rank() * total // size()
    return slice(start, start + total // size())


def _all_to_all(parts: torch.Tensor) -> torch.Tensor:
    group = parallel_state.get_context_parallel_group()
    result: torch.Tensor = tensor_parallel.all_to_all(group, parts.contiguous())
    return result


def to_all_tokens(heads: torch.Tensor) -> torch.Tensor:
    """Exchange [tokens / CP, heads, dim] for [tokens, heads / CP, dim] among the ranks.

    Key-value heads that do not divide among the ranks are repeated first.
    """
    copies = size() // math.gcd(heads.shape[1], size())
    if copies > 1:
        heads = heads.repeat_interleave(copies, dim=1)
    return _all_to_all(heads.unflatten(1, (size(), -1)).transpose(0, 1)).flatten(0, 1)


def to_all_heads(tokens: torch.Tensor) -> torch.Tensor:
    """Exchange [tokens, heads / CP, dim] for [tokens / CP, heads, dim] among the ranks."""
    return _all_to_all(tokens.unflatten(0, (size(), -1))).transpose(0, 1).flatten(1, 2)


def joined(values: torch.Tensor, first: int, total: int) -> torch.Tensor:
    """Join the context-parallel ranks' values into one tensor [total], with gradient.

    This rank's values start at `first`.
    """
    padded = F.pad(values, (first, total - first - len(values)))
    group = parallel_state.get_context_parallel_group()
    result: torch.Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(padded, group)
    return result
