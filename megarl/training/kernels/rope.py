"""Applies RoPE (Su et al., 2021) in one pass, straight from a slice of the QKV projection.

Megatron's fusion needs Transformer Engine, and starts each segment of a row at position 0.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.training.kernels.tiles import tile_shape, with_dense_rows


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the first half of each head's rotated dims against the second, and copy the other dims.

    Args:
        heads: [tokens, heads, dim]. The result has that shape, and is contiguous.
        cos, sin: [tokens, 1, rotated dims]. They get no gradient.
    """
    output: Tensor = _Rotate.apply(heads, cos.contiguous(), sin.contiguous())
    return output


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        output: Tensor = _rotate(with_dense_rows(heads), cos, sin, False)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(with_dense_rows(grads[0]), *ctx.saved_tensors, True), None, None


@torch.library.custom_op("megarl::rope", mutates_args=())
def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, is_transposed: bool) -> Tensor:
    output = heads.new_empty(heads.shape)
    tokens, head_count, dim = heads.shape
    half = cos.shape[-1] // 2
    rows, columns = tile_shape(half)
    _rope[(triton.cdiv(tokens * head_count, rows),)](
        *(heads, cos, sin, output, tokens, heads.stride(0), heads.stride(1)),
        *(head_count, dim, half, is_transposed, rows, columns),
    )
    return output


_rotate.register_fake(lambda heads, *_: heads.new_empty(heads.shape))


@triton.jit(do_not_specialize=["count"])
def _rope(
    heads, cos, sin, output, count, token_stride, head_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, IS_TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens = rows // HEADS
    columns = tl.arange(0, COLUMNS)[None, :]
    source = heads + tokens * token_stride + rows % HEADS * head_stride + columns
    target = output + rows * DIM + columns
    angles = tokens * 2 * HALF + columns

    inside = (tokens < count) & (columns < HALF)
    first = tl.load(source, inside).to(tl.float32)
    second = tl.load(source + HALF, inside).to(tl.float32)
    first_sin = tl.load(sin + angles, inside).to(tl.float32)
    second_sin = tl.load(sin + angles + HALF, inside).to(tl.float32)
    if IS_TRANSPOSED:
        first_sin, second_sin = -second_sin, -first_sin
    first_cos = tl.load(cos + angles, inside).to(tl.float32)
    second_cos = tl.load(cos + angles + HALF, inside).to(tl.float32)
    tl.store(target, first * first_cos - second * first_sin, inside)
    tl.store(target + HALF, second * second_cos + first * second_sin, inside)

    for start in range(2 * HALF, DIM, COLUMNS):
        is_plain = (tokens < count) & (start + columns < DIM)
        tl.store(target + start, tl.load(source + start, is_plain), is_plain)
