"""What Megatron's own spec lacks for packed, sequence-parallel training without Apex."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from torch.nn.attention.varlen import varlen_attn

from megarl.distributed import device
from megarl.training import context_parallel, fused
from megarl.training.packing import Layout


@dataclass
class Packed(PackedSeqParams):
    """What attention needs to know of a micro-batch. Megatron hands it to every layer."""

    layout: Layout = field(kw_only=True)
    cos: torch.Tensor = field(kw_only=True)
    sin: torch.Tensor = field(kw_only=True)


class RMSNorm(torch.nn.RMSNorm):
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
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, both: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = fused.SwiGlu.apply(both)
        return output


class PackedAttention(torch.nn.Module):
    """Causal attention within each sequence, on [tokens, heads, head_dim].

    RoPE is applied here, since Megatron's restarts at 0 in a segment that follows a shared prompt.
    """

    def __init__(self, **_: Any) -> None:
        super().__init__()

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
        output = kernel(query, key, value, packed_seq_params.layout)
        return context_parallel.to_all_heads(output) if is_split else output


def _rotate(heads: torch.Tensor, packed: Packed) -> torch.Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.addcmul(heads * packed.cos, torch.cat([-second, first], dim=-1), packed.sin)


def attend_at_once(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout
) -> torch.Tensor:
    # Flash attention aligns the causal mask with the last key, as a shared prompt needs.
    index, query_starts, key_starts = layout.flash_indices
    output = varlen_attn(
        query.contiguous(),
        key.index_select(0, index),
        value.index_select(0, index),
        query_starts,
        key_starts,
        layout.longest_query,
        layout.longest_key,
        window_size=(-1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    assert isinstance(output, torch.Tensor)
    return output


def attend_by_segment(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: Layout
) -> torch.Tensor:
    lengths = [segment.length for segment in layout.segments]
    queries, keys, values = (t[None].transpose(1, 2).split(lengths, 2) for t in (query, key, value))
    outputs = []
    for segment, q, k, v in zip(layout.segments, queries, keys, values, strict=True):
        mask = None
        if segment.follows is not None:
            k = torch.cat([keys[segment.follows], k], dim=2)
            v = torch.cat([values[segment.follows], v], dim=2)
            mask = layout.causal_mask(segment, q.dtype)
        output = F.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1).squeeze(0)
