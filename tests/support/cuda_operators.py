"""Importing this module gives the CPU the operators that torch has only for CUDA.

They are flash attention, as its paper and torch's documentation describe it, and the product of
bfloat16 matrices that adds into float32. So torch's own `varlen_attn` runs on top of them.
"""

import torch

_aten = torch.library.Library("aten", "IMPL")


def _segments(query, key, cu_q, cu_k, max_q, max_k, is_causal, scale, left, right):
    """Yield each segment's slices of the queries and the keys, and its masked logits."""
    assert cu_q.dtype == cu_k.dtype == torch.int32, "flash attention needs 32-bit cu_seqlens"
    assert cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k
    assert right == 0 and is_causal == (left == -1)
    for number in range(len(cu_q) - 1):
        queries = slice(*cu_q[number : number + 2].tolist())
        keys = slice(*cu_k[number : number + 2].tolist())
        logits = torch.einsum("qhd,khd->hqk", query[queries], key[keys]) * scale
        diagonal = logits.shape[2] - logits.shape[1]  # a causal mask ends at the last key
        visible = torch.ones(logits.shape[1:], dtype=torch.bool).tril(diagonal)
        if left != -1:
            visible = visible.triu(diagonal - left)
        yield queries, keys, logits.masked_fill(~visible, -torch.inf)


def _for_each_query_head(query, *tensors):
    return [t.float().repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in tensors]


def _forward(query, key, value, cu_q, cu_k, max_q, max_k, _dropout, is_causal, _debug, **options):
    assert value.shape == key.shape, "flash attention needs values as wide as the keys"
    q, k, v = _for_each_query_head(query, query, key, value)
    mask = (options["scale"], options["window_size_left"], options["window_size_right"])
    output = torch.empty_like(query)
    lse = q.new_empty(q.shape[1], len(q))
    for queries, keys, logits in _segments(q, k, cu_q, cu_k, max_q, max_k, is_causal, *mask):
        lse[:, queries] = logits.logsumexp(dim=-1)
        output[queries] = torch.einsum("hqk,khd->qhd", logits.softmax(dim=-1), v[keys])
    return output, lse, *(torch.empty(0) for _ in range(3))


def _backward(grad, query, key, value, output, lse, *arguments, **options):
    """Like the real kernel, this takes the attention weights from the given output and lse."""
    cu_q, cu_k, max_q, max_k, _dropout, is_causal, *_ = arguments
    assert lse.dtype == torch.float32 and lse.is_contiguous()
    g, q, k, v, o = _for_each_query_head(query, grad, query, key, value, output)
    scale = options["scale"]
    mask = (scale, options["window_size_left"], options["window_size_right"])
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    for queries, keys, logits in _segments(q, k, cu_q, cu_k, max_q, max_k, is_causal, *mask):
        weights = (logits - lse[:, queries, None]).exp()
        grad_weights = torch.einsum("qhd,khd->hqk", g[queries], v[keys])
        along_output = torch.einsum("qhd,qhd->hq", g[queries], o[queries])
        grad_logits = weights * (grad_weights - along_output[..., None]) * scale
        grad_q[queries] = torch.einsum("hqk,khd->qhd", grad_logits, k[keys])
        grad_k[keys] = torch.einsum("hqk,qhd->khd", grad_logits, q[queries])
        grad_v[keys] = torch.einsum("hqk,qhd->khd", weights, g[queries])
    grad_k, grad_v = (t.unflatten(1, (key.shape[1], -1)).sum(dim=2) for t in (grad_k, grad_v))
    return tuple(tensor.to(query.dtype) for tensor in (grad_q, grad_k, grad_v))


def _add_product(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    assert left.dtype == right.dtype == torch.bfloat16
    assert total.dtype == out.dtype == out_dtype == torch.float32
    return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)


_aten.impl("_flash_attention_forward", _forward, "CPU")
_aten.impl("_flash_attention_backward", _backward, "CPU")
_aten.impl("addmm.dtype_out", _add_product, "CPU")
