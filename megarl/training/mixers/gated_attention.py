"""Implements attention whose output passes a sigmoid gate (Qiu et al., 2025), as in Qwen3.5."""

from typing import Any

import torch

from megarl.training.attention import Packed, PackedAttention
from megarl.training.layers import RMSNorm
from megarl.training.mixers.base import MixerModule


class GatedAttention(MixerModule):
    def build(self) -> None:
        spec = self.spec
        config = self.config
        self.linear_qkv = self.column_parallel(spec.hidden, 2 * (spec.query_width + spec.kv_width))
        self.q_layernorm = RMSNorm(config, spec.head_dim, config.layernorm_epsilon)
        self.k_layernorm = RMSNorm(config, spec.head_dim, config.layernorm_epsilon)
        self.core_attention = PackedAttention(config, self.layer)
        self.linear_proj = self.row_parallel(spec.query_width)

    def forward(self, hidden: torch.Tensor, *, packed_seq_params: Packed, **_: Any) -> Any:
        spec = self.spec
        dim = spec.head_dim
        mixed = self.linear_qkv(hidden)[0].squeeze(1)
        # For each KV head: its queries, each beside its gate, then the key and the value.
        widths = [2 * spec.query_width // spec.kv_heads, dim, dim]
        queries, key, value = self.split_by_kv_head(mixed, spec.kv_heads, widths)
        query, gate = queries.unflatten(1, (-1, 2 * dim)).chunk(2, dim=-1)
        output = self.core_attention(
            self.q_layernorm(query),
            self.k_layernorm(key),
            value,
            packed_seq_params=packed_seq_params,
        )
        return self.linear_proj((output * gate.sigmoid()).flatten(1)[:, None])
