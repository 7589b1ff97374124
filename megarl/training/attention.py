"""Computes causal attention on a packed row, in which sequences may share prefixes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed.nn
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch.nn.attention import varlen

from megarl.distributed import device
from megarl.models.families import LayerSpec
from megarl.training import context_parallel, cpu_attention, kernels
from megarl.training.branch_keys import blocks_of, gathered, with_histories
from megarl.training.kernels import rope
from megarl.training.packing import Layout
from megarl.training.sinks import attend_with_sinks

_WIDEST_FLASH_HEAD = 256


@dataclass
class Packed(PackedSeqParams):
    """Holds what every decoder layer needs to know of a micro-batch. Megatron passes it along.

    Attributes:
        ropes: the cosines and sines of each RoPE, [tokens, 1, rotated dims].
        routes: the engine's experts, or -1, [tokens, this rank's layers with experts, chosen].
    """

    layout: Layout = field(kw_only=True)
    ropes: list[tuple[torch.Tensor, torch.Tensor]] = field(kw_only=True)
    routes: torch.Tensor | None = field(kw_only=True, default=None)


class PackedAttention(torch.nn.Module):
    """Applies causal attention within each sequence of a packed row, on [tokens, heads, dim].

    RoPE is applied here, since Megatron's restarts at 0 in a segment that follows a shared prefix.
    """

    def __init__(self, config: Any, layer: LayerSpec, **_: Any) -> None:
        super().__init__()
        self.layer = layer
        self.eps = config.layernorm_epsilon
        tp = config.tensor_model_parallel_size

        def shard(size: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(size // tp, dtype=config.params_dtype))

        self.sinks = shard(config.num_attention_heads) if layer.has_sinks else None
        if layer.has_wide_qk_norm:
            self.q_norm = shard(config.num_attention_heads * config.kv_channels)
            self.k_norm = shard(config.num_query_groups * config.kv_channels)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        packed_seq_params: Packed,
        **__: Any,
    ) -> torch.Tensor:
        layer = self.layer
        if layer.has_wide_qk_norm:
            query = self._normed(query, self.q_norm)
            key = self._normed(key, self.k_norm)

        sinks: torch.Tensor | None = self.sinks
        is_context_parallel = context_parallel.size() > 1
        if is_context_parallel:
            query, key, value = map(context_parallel.to_all_tokens, (query, key, value))
            if sinks is not None:
                sinks = sinks[context_parallel.own_slice(len(sinks))]
        cos, sin = packed_seq_params.ropes[layer.rope]
        query = rotate(query, cos, sin)
        key = rotate(key, cos, sin)

        value_dim = value.shape[-1]
        missing_dims = key.shape[-1] - value_dim
        if missing_dims > 0:  # the fast kernels take one width
            value = F.pad(value, (0, missing_dims))
        kernel: Callable[..., torch.Tensor] = attend_by_block
        if device.has_flash_attention(query):
            kernel = attend_at_once if key.shape[-1] <= _WIDEST_FLASH_HEAD else attend_wide_heads
        layout = packed_seq_params.layout
        output = kernel(query, key, value, layout, layer.window, layer.scale, sinks)
        if missing_dims > 0:
            output = output[..., :value_dim].contiguous()
        return context_parallel.to_all_heads(output) if is_context_parallel else output

    def _normed(self, heads: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Apply one RMSNorm across all heads, also those on the other tensor-parallel ranks."""
        tp = parallel_state.get_tensor_model_parallel_group()
        flat = heads.flatten(1).float()
        square = flat.square().mean(dim=1, keepdim=True)
        if tp.size() > 1:
            square = torch.distributed.nn.all_reduce(square, group=tp) / tp.size()
        normed: torch.Tensor = flat * (square + self.eps).rsqrt() * weight
        return normed.to(heads.dtype).view(heads.shape)


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Apply RoPE to as many of the first dims of [tokens, heads, head_dim] as `cos` has."""
    if kernels.is_used("rope", heads):
        return rope.rotate(heads, cos, sin)
    rotated = cos.shape[-1]
    if rotated < heads.shape[-1]:
        return torch.cat([rotate(heads[..., :rotated], cos, sin), heads[..., rotated:]], dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.addcmul(heads * cos, torch.cat([-second, first], dim=-1), sin)


def attend_at_once(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    window: int | None = None,
    scale: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute attention for all segments of a row in one call of variable-length flash attention.

    A segment gets a copy of its history's keys and values before its own, so `cu_seqlens_k` differs
    from `cu_seqlens_q`. Flash attention aligns the causal mask with the last key, which is what
    that needs.

    Args:
        query: [tokens, heads, dim], like the result.
        key, value: [tokens, key-value heads, dim].
        window: how many tokens a query sees, itself included. None is all.
        scale: on the logits. None is 1 / sqrt(dim).
        sinks: for each head a logit that takes attention and gives no value, [heads].
    """
    _, cu_seqlens_q, cu_seqlens_k = layout.flash_indices
    options: dict[str, Any] = {
        "cu_seq_q": cu_seqlens_q,
        "cu_seq_k": cu_seqlens_k,
        "max_q": layout.longest_query,
        "max_k": layout.longest_key,
        "window_size": (window - 1 if window else -1, 0),
        "scale": scale or query.shape[-1] ** -0.5,
        "enable_gqa": query.shape[1] > key.shape[1],
    }
    query = query.contiguous()
    with with_histories(layout, key, value) as (key, value):
        if sinks is not None:
            return attend_with_sinks(query, key, value, sinks, options)
        return cast(torch.Tensor, varlen.varlen_attn(query, key, value, **options))


def attend_wide_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: Any
) -> torch.Tensor:
    """Compute attention on a GPU for heads that are too wide for flash attention.

    SDPA's memory-efficient kernel takes them, but only with a key-value head for each query head.
    Its other kernel would store all attention weights.
    """
    copies = query.shape[1] // key.shape[1]
    key, value = (heads.repeat_interleave(copies, dim=1) for heads in (key, value))
    return attend_by_block(query, key, value, *options)


def attend_by_block(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: Layout,
    window: int | None = None,
    scale: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute attention over packed sequences, with one masked call for each block of them.

    This serves the CPU and float32, which flash attention does not. The arguments are those of
    `attend_at_once`.
    """
    blocks = blocks_of(layout, window, sinks is not None, query.dtype)
    scale = scale or query.shape[-1] ** -0.5
    if not layout.is_flat:
        key = gathered(key, blocks.places)
        value = gathered(value, blocks.places)
    if sinks is None and cpu_attention.is_faster(query.dtype):
        parts = (query.split(blocks.queries), key.split(blocks.keys), value.split(blocks.keys))
        inputs = zip(*parts, blocks.masks, strict=True)
        return torch.cat([cpu_attention.attend(q, k, v, mask, scale) for q, k, v, mask in inputs])
    if sinks is not None:  # a sink is one more key, which alone has a part in one more dimension
        query = torch.cat([query, (sinks / scale)[:, None].expand(len(query), -1, -1)], dim=-1)
        key = F.pad(key, (0, 1))
        value = F.pad(value, (0, 1))

    # Each block's are [1, heads, tokens, dim].
    queries = query[None].transpose(1, 2).split(blocks.queries, 2)
    keys = key[None].transpose(1, 2).split(blocks.keys, 2)
    values = value[None].transpose(1, 2).split(blocks.keys, 2)
    outputs = []
    for q, k, v, mask in zip(queries, keys, values, blocks.masks, strict=True):
        if sinks is not None:
            k = F.pad(k, (0, 0, 0, 1))
            v = F.pad(v, (0, 0, 0, 1))
            k[:, :, -1, -1].fill_(1)
        output = F.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2))
    joined = torch.cat(outputs, dim=1).squeeze(0)
    return joined if sinks is None else joined[..., :-1].contiguous()
