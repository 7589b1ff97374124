"""Grouped-query attention (GQA) for `varlen_attn`, which has no `enable_gqa` in torch 2.11.

The pinned torch has it. This serves GPU machines that come with an older one.
"""

from typing import Any

import torch

HAS_GQA = torch.__version__ >= "2.13"


def grouped_query_arguments(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    """The key, value and keyword arguments for `varlen_attn`. Tensors are [tokens, heads, dim]."""
    queries_per_key = query.shape[1] // key.shape[1]
    if HAS_GQA:
        return key, value, {"enable_gqa": queries_per_key > 1}
    key, value = (heads.repeat_interleave(queries_per_key, dim=1) for heads in (key, value))
    return key, value, {}
