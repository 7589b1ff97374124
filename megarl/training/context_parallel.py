"""Context parallel: each rank has a run of a micro-batch's tokens, and in attention all tokens for
some of the heads. So every rank has the same work there, whatever the causal mask.
"""

import math

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel


def size() -> int:
    return int(parallel_state.get_context_parallel_world_size())


def own_tokens(total: int) -> slice:
    start = parallel_state.get_context_parallel_rank() * total // size()
    return slice(start, start + total // size())


def _exchange(parts: torch.Tensor) -> torch.Tensor:
    group = parallel_state.get_context_parallel_group()
    result: torch.Tensor = tensor_parallel.all_to_all(group, parts.contiguous())
    return result


def to_all_tokens(heads: torch.Tensor) -> torch.Tensor:
    """From [own tokens, heads, dim]. Key-value heads are repeated until each rank gets some."""
    if (copies := size() // math.gcd(heads.shape[1], size())) > 1:
        heads = heads.repeat_interleave(copies, dim=1)
    return _exchange(heads.unflatten(1, (size(), -1)).transpose(0, 1)).flatten(0, 1)


def to_all_heads(tokens: torch.Tensor) -> torch.Tensor:
    return _exchange(tokens.unflatten(0, (size(), -1))).transpose(0, 1).flatten(1, 2)


def joined(values: torch.Tensor, first: int, total: int) -> torch.Tensor:
    """Every rank's run of values, end to end. A rank gets the gradient of its own run."""
    padded = F.pad(values, (first, total - first - len(values)))
    group = parallel_state.get_context_parallel_group()
    result: torch.Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(padded, group)
    return result
