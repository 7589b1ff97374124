"""Computes bfloat16 attention on a CPU from batched matrix products, a tile of queries at a time.

torch's SDPA multiplies with MKL, and on AMD's processors reaches a tenth of oneDNN's rate. As in
flash attention, the scores and the softmax are float32, and the backward pass computes them again.
"""

from collections.abc import Iterator
from typing import Any

import torch

from megarl.compat import torch_matmul
from megarl.distributed import device

_TILE = 128  # queries


def is_faster(dtype: torch.dtype) -> bool:
    """Say whether `attend` beats SDPA on this device."""
    return dtype == torch.bfloat16 and not device.is_gpu() and torch_matmul.has_faster_kernel()


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
) -> torch.Tensor:
    """Compute causal attention, for queries whose own keys are the last ones.

    Args:
        query: [queries, heads, dim], like the result.
        key, value: [keys, key-value heads, dim].
        mask: additive, [queries, keys]. It hides at least all later keys. None hides only those.
    """
    output: torch.Tensor = _Attention.apply(query, key, value, mask, scale)
    return output


def _tiles(queries: int, keys: int) -> Iterator[tuple[slice, int]]:
    """Yield each tile's queries, and how many keys its last query can see. The last comes first."""
    for stop in range(queries, 0, -_TILE):
        yield slice(max(stop - _TILE, 0), stop), keys - queries + stop


def _by_group(heads: torch.Tensor, groups: int) -> torch.Tensor:
    """View [tokens, heads, dim] as [key-value heads, heads that share one, tokens, dim]."""
    return torch.unflatten(heads, 1, (groups, -1)).permute(1, 2, 0, 3)


def _probabilities(
    rows: torch.Tensor, keys: torch.Tensor, mask: torch.Tensor | None, tile: slice, scale: float
) -> torch.Tensor:
    """Return a tile's float32 softmax, [key-value heads, heads that share one x queries, keys]."""
    queries = tile.stop - tile.start
    count = keys.shape[1]
    if mask is None:
        hidden = rows.new_full((queries, count), -torch.inf).triu_(count - queries + 1)
    else:
        hidden = mask[tile, :count]
    scores = torch_matmul.product_in_float32(rows, keys.mT)
    by_head = scores.view(-1, queries, count)
    torch.add(hidden.float(), by_head, alpha=scale, out=by_head)
    return torch.softmax(scores, dim=-1, out=scores)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.scale = scale
        output = query.new_empty(query.shape)
        groups = key.shape[1]
        queries = _by_group(query, groups)
        outputs = _by_group(output, groups)
        keys = key.transpose(0, 1).contiguous()
        values = value.transpose(0, 1).contiguous()
        for tile, seen in _tiles(len(query), len(key)):
            rows = queries[:, :, tile].flatten(1, 2)
            probs = _probabilities(rows, keys[:, :seen], mask, tile, scale).to(value.dtype)
            target = outputs[:, :, tile]
            target.copy_(torch.bmm(probs, values[:, :seen]).view(target.shape))
        return output

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, mask = ctx.saved_tensors
        grad_query = query.new_empty(query.shape)
        groups = key.shape[1]
        queries = _by_group(query, groups)
        grad_queries = _by_group(grad_query, groups)
        grad_outputs = _by_group(grads[0], groups)
        keys = key.transpose(0, 1).contiguous()
        values = value.transpose(0, 1).contiguous()
        grad_keys = torch.zeros_like(keys, dtype=torch.float32)
        grad_values = torch.zeros_like(values, dtype=torch.float32)
        for tile, seen in _tiles(len(query), len(key)):
            rows = queries[:, :, tile].flatten(1, 2)
            grad_rows = grad_outputs[:, :, tile].flatten(1, 2)
            probs = _probabilities(rows, keys[:, :seen], mask, tile, ctx.scale)
            grad_probs = torch_matmul.product_in_float32(grad_rows, values[:, :seen].mT)
            grad_scores = torch._softmax_backward_data(grad_probs, probs, -1, probs.dtype)
            grad_scores = grad_scores.to(query.dtype)
            target = grad_queries[:, :, tile]
            product = torch.bmm(grad_scores, keys[:, :seen])
            torch.mul(product.view(target.shape), ctx.scale, out=target)
            grad_keys[:, :seen].add_(torch.bmm(grad_scores.mT, rows), alpha=ctx.scale)
            grad_values[:, :seen].add_(torch.bmm(probs.to(query.dtype).mT, grad_rows))
        grad_key = grad_keys.to(key.dtype).transpose(0, 1)
        grad_value = grad_values.to(value.dtype).transpose(0, 1)
        return grad_query, grad_key, grad_value, None, None
