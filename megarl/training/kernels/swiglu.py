"""Computes SwiGLU (Shazeer, 2020) in one pass over memory forward, and one backward.

Megatron's own fusion needs `torch.compile`, which compiles again as the number of tokens changes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.training.kernels.tiles import tile_shape


def swiglu(both: Tensor, scale: Tensor | None = None) -> Tensor:
    """Return silu(gate) * up * scale, computed in float32 and rounded once.

    Args:
        both: the gate and then up, [..., 2 * ffn]. The result is [..., ffn].
        scale: a factor for each row, such as the router's probability, [...].
    """
    output: Tensor = _SwiGlu.apply(both, scale)
    return output


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, scale: Tensor | None) -> Tensor:
        both = both.contiguous()
        scale = None if scale is None else scale.contiguous()
        ctx.save_for_backward(both, scale)
        output: Tensor = _forward(both, scale)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None]:
        both, scale = ctx.saved_tensors
        grad_both, grad_scale = _backward(grads[0].contiguous(), both, scale)
        return grad_both, None if scale is None else grad_scale


def _new_output(both: Tensor, scale: Tensor | None) -> Tensor:
    return both.new_empty(*both.shape[:-1], both.shape[-1] // 2)


@torch.library.custom_op("megarl::swiglu", mutates_args=())
def _forward(both: Tensor, scale: Tensor | None) -> Tensor:
    output = _new_output(both, scale)
    _launch(_swiglu_forward, both, scale, output)
    return output


def _new_gradients(grad: Tensor, both: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    return torch.empty_like(both), both.new_empty(0) if scale is None else torch.empty_like(scale)


@torch.library.custom_op("megarl::swiglu_backward", mutates_args=())
def _backward(grad: Tensor, both: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    grad_both, grad_scale = _new_gradients(grad, both, scale)
    _launch(_swiglu_backward, both, scale, grad, grad_both, None if scale is None else grad_scale)
    return grad_both, grad_scale


_forward.register_fake(_new_output)
_backward.register_fake(_new_gradients)


def _launch(kernel: Any, both: Tensor, *others: Tensor | None) -> None:
    count = both.shape[:-1].numel()
    ffn = both.shape[-1] // 2
    rows, columns = tile_shape(ffn)
    if count:  # under expert parallel a rank may get no token
        kernel[(triton.cdiv(count, rows),)](both, *others, count, ffn, rows, columns)


@triton.jit(do_not_specialize=["count"])
def _swiglu_forward(
    both, scale, output, count, FFN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    factor = 1.0
    if scale is not None:
        factor = tl.load(scale + rows, rows < count).to(tl.float32)
    for start in range(0, FFN, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < count) & (columns < FFN)
        gates = both + rows * 2 * FFN + columns
        gate = tl.load(gates, inside).to(tl.float32)
        up = tl.load(gates + FFN, inside).to(tl.float32)
        tl.store(output + rows * FFN + columns, gate * tl.sigmoid(gate) * up * factor, inside)


@triton.jit(do_not_specialize=["count"])
def _swiglu_backward(
    both,
    scale,
    grad_output,
    grad_both,
    grad_scale,
    count,
    FFN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    if scale is not None:
        factor = tl.load(scale + rows, rows < count).to(tl.float32)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, FFN, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = (rows < count) & (columns < FFN)
        gates = rows * 2 * FFN + columns
        gate = tl.load(both + gates, inside, other=0.0).to(tl.float32)
        up = tl.load(both + gates + FFN, inside, other=0.0).to(tl.float32)
        grad = tl.load(grad_output + rows * FFN + columns, inside, other=0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        if scale is not None:
            total += grad * silu * up
            grad *= factor
        tl.store(grad_both + gates, grad * up * (sigmoid + silu * (1 - sigmoid)), inside)
        tl.store(grad_both + gates + FFN, grad * silu, inside)
    if scale is not None:
        tl.store(grad_scale + rows, tl.sum(total, axis=1, keep_dims=True), rows < count)
