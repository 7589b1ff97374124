"""The modules that Megatron lacks for packed sequences without Apex or Transformer Engine."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch.nn.attention.varlen import varlen_attn

from megarl.compat import torch_varlen
from megarl.distributed import device
from megarl.training import context_parallel, fused
from megarl.training.packing import Layout


@dataclass
class Packed(PackedSeqParams):
    """What attention needs to know of a micro-batch. Megatron hands it to every layer.

    `cos` and `sin` are RoPE's, [tokens, 1, head_dim].
    """

    layout: Layout = field(kw_only=True)
    cos: torch.Tensor = field(kw_only=True)
    sin: torch.Tensor = field(kw_only=True)


class RMSNorm(torch.nn.RMSNorm):
    """torch's RMSNorm, usable under sequence parallel."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        # Each rank sees a part of the tokens, so Megatron must sum this gradient over TP.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if device.has_fused_norm(x) or x.dtype != torch.float32:
            return super().forward(x)
        output: torch.Tensor = fused.RmsNorm.apply(x, self.weight, self.eps)
        return output


class SwiGlu(torch.nn.Module):
    """The MLP's activation, [..., 2 * ffn] to [..., ffn]."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, both: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = fused.SwiGlu.apply(both)
        return output


class PackedAttention(torch.nn.Module):
    """Causal attention within each sequence of a packed row, on [tokens, heads, head_dim].

    RoPE is applied here, since Megatron's restarts at 0 in a segment that follows a shared prompt.
    """

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self.window: int | None = None  # `LayerSpec.window`

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        packed_seq_params: Packed,
        **__: Any,
    ) -> torch.Tensor:
        if is_split := context_parallel.size() > 1:
            query, key, value = map(context_parallel.to_all_tokens, (query, key, value))
        query, key = _rotate(query, packed_seq_params), _rotate(key, packed_seq_params)
        kernel = attend_at_once if device.has_flash_attention(query) else attend_by_segment
        output = kernel(query, key, value, packed_seq_params.layout, self.window)
        return context_parallel.to_all_heads(output) if is_split else output


def _rotate(heads: torch.Tensor, packed: Packed) -> torch.Tensor:
    """RoPE, on [tokens, heads, head_dim]."""
    first, second = heads.chunk(2, dim=-1)
    return torch.addcmul(heads * packed.cos, torch.cat([-second, first], dim=-1), packed.sin)


def attend_at_once(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    window: int | None = None,
) -> torch.Tensor:
    """One call of variable-length flash attention, for all segments.

    A segment that follows a shared prompt gets a copy of the prompt's keys and values before its
    own, so `cu_seqlens_k` differs from `cu_seqlens_q`. Flash attention aligns the causal mask with
    the last key, which is what that needs.
    """
    index, cu_seqlens_q, cu_seqlens_k = layout.flash_indices
    key, value, gqa_options = torch_varlen.grouped_query_arguments(
        query, key.index_select(0, index), value.index_select(0, index)
    )
    output = varlen_attn(
        query.contiguous(),
        key,
        value,
        cu_seqlens_q,
        cu_seqlens_k,
        layout.longest_query,
        layout.longest_key,
        window_size=(window - 1 if window else -1, 0),
        **gqa_options,
    )
    assert isinstance(output, torch.Tensor)
    return output


def attend_by_segment(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    window: int | None = None,
) -> torch.Tensor:
    """The same by one SDPA call for each segment, for the CPU and for float32."""
    lengths = [segment.length for segment in layout.segments]
    queries, keys, values = (t[None].transpose(1, 2).split(lengths, 2) for t in (query, key, value))
    outputs = []
    for segment, q, k, v in zip(layout.segments, queries, keys, values, strict=True):
        mask = None
        if segment.follows is not None:
            k = torch.cat([keys[segment.follows], k], dim=2)
            v = torch.cat([values[segment.follows], v], dim=2)
            mask = layout.causal_mask(segment, q.dtype)
        if window and k.shape[2] > window:
            mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool)
            mask = mask.tril(segment.start).triu(segment.start - window + 1)
        output = F.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1).squeeze(0)
