"""Implements context parallel (CP) as in DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank holds a contiguous slice of a micro-batch's tokens. Around attention, an all-to-all trades
that for all tokens of a slice of the heads, so every rank has the same work under any causal mask.
A delta net's heads are independent too, so the same exchange keeps each state on one rank.
"""

import math
from collections.abc import Sequence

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


def _by_rank(heads: torch.Tensor) -> torch.Tensor:
    """Divide [rows, heads, dim] into each rank's heads, [CP, rows, heads / CP, dim].

    Key heads that do not divide among the ranks are repeated first.
    """
    copies = size() // math.gcd(heads.shape[1], size())
    if copies > 1:
        heads = heads.repeat_interleave(copies, dim=1)
    by_rank: torch.Tensor = heads.unflatten(1, (size(), -1))
    return by_rank.transpose(0, 1)


def to_all_tokens(heads: torch.Tensor) -> torch.Tensor:
    """Exchange [tokens / CP, heads, dim] for [tokens, heads / CP, dim] among the ranks."""
    return _all_to_all(_by_rank(heads)).flatten(0, 1)


def to_all_tokens_at_once(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Do `to_all_tokens` for several tensors in one all-to-all. The results share its buffer."""
    parts = [_by_rank(heads) for heads in tensors]
    shapes = [part.shape[2:] for part in parts]
    received = _all_to_all(torch.cat([part.flatten(2) for part in parts], dim=2)).flatten(0, 1)
    columns = received.split([shape.numel() for shape in shapes], dim=1)
    return [flat.unflatten(1, shape) for flat, shape in zip(columns, shapes, strict=True)]


def own_heads(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """Return the rows of a weight that belong to the heads which `to_all_tokens` gives this rank.

    The other rows get no gradient here, and Megatron sums the gradients of the ranks.
    """
    if size() == 1:
        return weight
    own = _by_rank(weight.view(1, heads, -1))[parallel_state.get_context_parallel_rank()]
    return own.reshape(-1, *weight.shape[1:])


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
