"""Transformer Engine's layers, in place of torch's.

They are its unfused ones, whose parameters have the same names and shapes as Megatron's own.
"""

from typing import Any

import torch
from megatron.core.extensions import transformer_engine as extension

from megarl.train.layers import PackedAttention
from megarl.train.packing import Layout


class Attention(PackedAttention):
    def __init__(self, config: Any, layer_number: int, **_: Any) -> None:
        super().__init__()
        ranks = config.tensor_model_parallel_size
        self.kernel = extension.te.pytorch.DotProductAttention(
            num_attention_heads=config.num_attention_heads // ranks,
            kv_channels=config.kv_channels,
            num_gqa_groups=max(config.num_query_groups // ranks, 1),
            qkv_format="thd",
            # Aligned with the last key, as a segment that follows a shared prompt needs.
            attn_mask_type="padding_causal_bottom_right",
            layer_number=layer_number,
        )

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout
    ) -> torch.Tensor:
        index, query_starts, key_starts = layout.flash_indices
        output: torch.Tensor = self.kernel(
            query.contiguous(),
            key.index_select(0, index),
            value.index_select(0, index),
            cu_seqlens_q=query_starts,
            cu_seqlens_kv=key_starts,
            max_seqlen_q=layout.longest_query,
            max_seqlen_kv=layout.longest_key,
        )
        return output.view(query.shape)


def use_in(layer: Any) -> Any:
    """Change a layer's spec, and return the norm that goes with it."""
    attention, mlp = layer.submodules.self_attention.submodules, layer.submodules.mlp.submodules
    attention.linear_qkv = mlp.linear_fc1 = extension.TEColumnParallelLinear
    attention.linear_proj = mlp.linear_fc2 = extension.TERowParallelLinear
    attention.core_attention = Attention
    return extension.TENorm
