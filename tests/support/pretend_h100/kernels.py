"""Stand-ins in torch for the C++ kernels of vLLM's GPU build, under the same names and schemas."""

import sys
import types

import torch
import torch.nn.functional as F

_EXTENSIONS = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)
# vLLM asks these whether quantised kernels exist.
_QUESTIONS = (
    "cutlass_group_gemm_supported",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp4",
    "cutlass_scaled_mm_supports_fp8",
)
# vLLM names these while it is imported. With torch.compile a GPU does not call them either.
_ONLY_NAMED = (
    *("rms_norm", "fused_add_rms_norm", "rotary_embedding", "fused_qk_norm_rope"),
    *("gelu_and_mul", "gelu_new", "gelu_fast", "gelu_quick"),
    *("static_scaled_fp8_quant", "dynamic_scaled_fp8_quant", "dynamic_per_token_scaled_fp8_quant"),
    *("per_token_group_fp8_quant", "silu_and_mul_per_block_quant", "silu_and_mul_quant"),
    *("rms_norm_dynamic_per_token_quant", "rms_norm_per_block_quant", "rms_norm_static_fp8_quant"),
    "fused_add_rms_norm_static_fp8_quant",
)

_kernels = []
_libraries = []  # torch drops a library's operators with the library


def install():
    for name in _EXTENSIONS:
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    for name in _QUESTIONS:
        setattr(torch.ops._C, name, lambda *_: False)
    for name in _ONLY_NAMED:
        setattr(torch.ops._C, name, _Missing(name))
    for namespace, arguments, returns, function in _kernels:
        library = torch.library.Library(namespace, "FRAGMENT")
        library.define(f"{function.__name__}({arguments}) -> {returns}")
        library.impl(function.__name__, function, "CPU")
        _libraries.append(library)
    aten = torch.library.Library("aten", "IMPL")
    aten.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")
    _libraries.append(aten)


class _Missing:
    """Stands for an operator and its overloads, and fails if one is called."""

    def __init__(self, name):
        self.name = name
        self.default = self
        self.out = self

    def __call__(self, *args, **kwargs):
        raise NotImplementedError(f"the pretend H100 has no kernel {self.name}")


def _kernel(namespace, arguments, returns="()"):
    return lambda function: _kernels.append((namespace, arguments, returns, function))


@_kernel("_C", "Tensor! out, Tensor x")
def silu_and_mul(out, x):
    gate, up = x.float().chunk(2, dim=-1)
    out.copy_(F.silu(gate) * up)


@_kernel("_C", "Tensor! out, Tensor x")
def gelu_tanh_and_mul(out, x):
    gate, up = x.float().chunk(2, dim=-1)
    out.copy_(F.gelu(gate, approximate="tanh") * up)


@_kernel("_C", "Tensor! out, Tensor x, float alpha=1.702, float limit=7.0")
def swigluoai_and_mul(out, x, alpha=1.702, limit=7.0):
    gate = x[..., ::2].float().clamp(max=limit)
    up = x[..., 1::2].float().clamp(-limit, limit)
    out.copy_(gate * torch.sigmoid(alpha * gate) * (up + 1))


@_kernel("_C", "Tensor! out, Tensor ids, Tensor weight, int first, int end, int a, int b, int c")
def vocab_parallel_embedding(out, ids, weight, first, end, *added_vocabulary):
    is_own = (ids >= first) & (ids < end)
    out.copy_(weight[(ids - first) * is_own] * is_own[:, None])


# Experts


@_kernel(
    "_moe_C",
    "Tensor! weights, Tensor! ids, Tensor! rows, Tensor logits, bool normalises, Tensor? bias, "
    "Tensor? is_padding",
)
def topk_softmax(weights, ids, rows, logits, normalises, bias, is_padding):
    assert bias is None
    top = logits.float().softmax(dim=-1).topk(weights.shape[1])
    weights.copy_(F.normalize(top.values, p=1) if normalises else top.values)
    ids.copy_(top.indices)


@_kernel(
    "_moe_C",
    "Tensor logits, int groups, int chosen_groups, int k, bool normalises, float scale, "
    "Tensor bias, int is_sigmoid",
    returns="(Tensor, Tensor)",
)
def grouped_topk(logits, groups, chosen_groups, k, normalises, scale, bias, is_sigmoid):
    scores = logits.float().sigmoid() if is_sigmoid else logits.float()
    grouped = (scores + bias).unflatten(1, (groups, -1))
    group_scores = grouped.topk(2).values.sum(dim=-1)
    best = group_scores.topk(chosen_groups).indices
    penalty = torch.full_like(group_scores, -torch.inf).scatter(1, best, 0.0)
    ids = (grouped + penalty[..., None]).flatten(1).topk(k).indices
    weights = scores.gather(1, ids)
    if normalises:
        weights = F.normalize(weights, p=1)
    return weights * scale, ids.int()


@_kernel(
    "_moe_C",
    "Tensor ids, int experts, int block, Tensor! order, Tensor! owners, Tensor! total, "
    "Tensor? expert_map, Tensor? scatter",
)
def moe_align_block_size(ids, experts, block, order, owners, total, expert_map, scatter):
    """Sort the tokens' choices by expert, and pad each expert's to whole blocks."""
    assert expert_map is None and scatter is None
    order.fill_(ids.numel())
    owners.fill_(-1)
    start = 0
    for expert in range(experts):
        rows = (ids.flatten() == expert).nonzero()[:, 0]
        end = start + -(-len(rows) // block) * block
        order[start : start + len(rows)] = rows
        owners[start // block : end // block] = expert
        start = end
    total.fill_(start)


@_kernel("_moe_C", "Tensor x, Tensor! out, Tensor? ids, Tensor? expert_map")
def moe_sum(x, out, ids, expert_map):
    assert expert_map is None
    out.copy_(x.float().sum(dim=1))


# The KV cache, which is [blocks, block size, ...]


def _write(cache, slots, rows):
    is_real = slots >= 0
    size = cache.shape[1]
    cache[slots[is_real] // size, slots[is_real] % size] = rows[: len(slots)][is_real]


@_kernel(
    "_C_cache_ops",
    "Tensor keys, Tensor values, Tensor! key_cache, Tensor! value_cache, Tensor slots, str dtype, "
    "Tensor key_scale, Tensor value_scale",
)
def reshape_and_cache_flash(keys, values, key_cache, value_cache, slots, *quantisation):
    _write(key_cache, slots, keys)
    _write(value_cache, slots, values)


@_kernel(
    "_C_cache_ops",
    "Tensor latent, Tensor rope, Tensor! cache, Tensor slots, str dtype, Tensor scale",
)
def concat_and_cache_mla(latent, rope, cache, slots, *quantisation):
    _write(cache, slots, torch.cat([latent, rope], dim=-1))


@_kernel(
    "_C_cache_ops",
    "Tensor cache, Tensor! out, Tensor table, Tensor bounds, Tensor owners, int tokens, str dtype, "
    "Tensor scale, Tensor? offsets",
)
def gather_and_maybe_dequant_cache(
    cache, out, table, bounds, owners, tokens, dtype, scale, offsets
):
    size = cache.shape[1]
    for row in range(len(bounds) - 1):
        start, end = bounds[row : row + 2].tolist()
        positions = torch.arange(end - start) + (0 if offsets is None else offsets[row])
        out[start:end] = cache[table[row, positions // size].long(), positions % size]
