"""Computes the RMSNorm of Gemma and Qwen3.5, which multiplies by 1 + weight, in one pass.

In bfloat16 that sum would lose most of the weight's digits. torch's fused norm takes one dtype for
input and weight, so it would need float32 copies of the activations.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.training.kernels.tiles import tile_shape

_TILES_A_PROGRAM = 8  # each program writes its own part of the weight's gradient


def zero_centered_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return hidden / sqrt(mean(hidden^2) + eps) * (1 + weight), over the last dimension."""
    output: Tensor = _Norm.apply(hidden, weight, eps)
    return output


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        hidden = hidden.contiguous()
        ctx.save_for_backward(hidden, weight)
        ctx.eps = eps
        output: Tensor = _forward(hidden, weight, eps)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight = ctx.saved_tensors
        grad_hidden, parts = _backward(grads[0].contiguous(), hidden, weight, ctx.eps)
        return grad_hidden, parts.sum(dim=0).to(weight.dtype), None


def _tiling(hidden: Tensor) -> tuple[int, int, int]:
    """Return the number of rows to normalise, and the shape of a tile of whole rows."""
    width = hidden.shape[-1]
    return hidden.shape[:-1].numel(), *tile_shape(width, triton.next_power_of_2(width))


def _warps(columns: int) -> int:
    """Return enough warps that a row fits into their registers."""
    return min(max(columns // 512, 4), 16)


@torch.library.custom_op("megarl::norm", mutates_args=())
def _forward(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    output = torch.empty_like(hidden)
    count, rows, columns = _tiling(hidden)
    _norm_forward[(triton.cdiv(count, rows),)](
        hidden, weight, output, count, eps, len(weight), rows, columns, num_warps=_warps(columns)
    )
    return output


def _new_gradients(grad: Tensor, hidden: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    count, rows, _columns = _tiling(hidden)
    programs = triton.cdiv(count, rows * _TILES_A_PROGRAM)
    parts = hidden.new_empty(programs, hidden.shape[-1], dtype=torch.float32)
    return torch.empty_like(hidden), parts


@torch.library.custom_op("megarl::norm_backward", mutates_args=())
def _backward(grad: Tensor, hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    grad_hidden, parts = _new_gradients(grad, hidden)
    count, rows, columns = _tiling(hidden)
    _norm_backward[(len(parts),)](
        *(hidden, weight, grad, grad_hidden, parts, count, eps),
        *(len(weight), rows, columns, _TILES_A_PROGRAM),
        num_warps=_warps(columns),
    )
    return grad_hidden, parts


_forward.register_fake(lambda hidden, *_: torch.empty_like(hidden))
_backward.register_fake(_new_gradients)


@triton.jit
def _load_unit_rows(pointers, inside, eps, WIDTH: tl.constexpr):
    """Load rows, and return them divided by their root mean square, with the factor."""
    tile = tl.load(pointers, inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(tile * tile, axis=1, keep_dims=True) / WIDTH + eps)
    return tile * scale, scale


@triton.jit(do_not_specialize=["count"])
def _norm_forward(
    hidden, weight, output, count, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < WIDTH)
    gain = 1 + tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)
    unit, _ = _load_unit_rows(hidden + rows * WIDTH + columns, inside, eps, WIDTH)
    tl.store(output + rows * WIDTH + columns, unit * gain, inside)


@triton.jit(do_not_specialize=["count"])
def _norm_backward(
    hidden, weight, grad_output, grad_hidden, parts, count, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    gain = 1 + tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32)
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    start = program * ROWS * TILES
    for first in range(start, tl.minimum(start + ROWS * TILES, count), ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = (rows < count) & (columns < WIDTH)
        places = rows * WIDTH + columns
        unit, scale = _load_unit_rows(hidden + places, inside, eps, WIDTH)
        grad = tl.load(grad_output + places, inside, other=0.0).to(tl.float32)
        grad_weight += grad * unit
        grad *= gain
        along = tl.sum(grad * unit, axis=1, keep_dims=True) / WIDTH
        tl.store(grad_hidden + places, (grad - unit * along) * scale, inside)
    part = tl.sum(grad_weight, axis=0, keep_dims=True)
    tl.store(parts + program * WIDTH + columns, part, columns < WIDTH)
