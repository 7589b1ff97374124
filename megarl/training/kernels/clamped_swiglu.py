"""Computes gpt-oss's activation with the router's weights, in one pass forward and one backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarl.training.kernels.tiles import tile_shape

_LIMIT = tl.constexpr(7.0)
_ALPHA = tl.constexpr(1.702)


def clamped_swiglu(pairs: Tensor, scale: Tensor) -> Tensor:
    """Return gate * sigmoid(1.702 gate) * (up + 1) * scale, with gate <= 7 and -7 <= up <= 7.

    Args:
        pairs: gate and up in turns, before they are clamped, [tokens, 2 * ffn].
        scale: [tokens].
    """
    output: Tensor = _ClampedSwiGlu.apply(pairs.contiguous(), scale.contiguous())
    return output


class _ClampedSwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pairs: Tensor, scale: Tensor) -> Any:
        ctx.save_for_backward(pairs, scale)
        return _forward(pairs, scale)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return _backward(*ctx.saved_tensors, grads[0].contiguous())


def _new_output(pairs: Tensor, scale: Tensor) -> Tensor:
    return pairs.new_empty(len(pairs), pairs.shape[1] // 2)


def _new_gradients(pairs: Tensor, scale: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(pairs), torch.empty_like(scale)


@torch.library.custom_op("megarl::clamped_swiglu", mutates_args=())
def _forward(pairs: Tensor, scale: Tensor) -> Tensor:
    output = _new_output(pairs, scale)
    _launch(_clamped_swiglu_forward, pairs, scale, output)
    return output


@torch.library.custom_op("megarl::clamped_swiglu_backward", mutates_args=())
def _backward(pairs: Tensor, scale: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    gradients = _new_gradients(pairs, scale, grad)
    _launch(_clamped_swiglu_backward, pairs, scale, grad, *gradients)
    return gradients


_forward.register_fake(_new_output)
_backward.register_fake(_new_gradients)


def _launch(kernel: Any, pairs: Tensor, *others: Tensor) -> None:
    """Start one program for each token. An expert-parallel rank may have none."""
    ffn = pairs.shape[1] // 2
    _, block = tile_shape(ffn)
    if len(pairs):
        kernel[(len(pairs),)](pairs, *others, ffn, block)


@triton.jit
def _load_clamped(row, start, FFN: tl.constexpr, BLOCK: tl.constexpr):
    """Return a block of a row's gates and ups, each clamped, and where each was out of range."""
    columns = 2 * start + tl.arange(0, 2 * BLOCK)
    pairs = tl.load(row + columns, columns < 2 * FFN, other=0.0).to(tl.float32)
    gate, up = tl.split(tl.reshape(pairs, (BLOCK, 2)))
    gate_is_out = gate > _LIMIT
    up_is_out = tl.abs(up) > _LIMIT
    # Unlike `tl.minimum`, this keeps a NaN.
    gate = tl.where(gate_is_out, _LIMIT, gate)
    up = tl.where(up_is_out, tl.where(up > 0, _LIMIT, -_LIMIT), up)
    return gate, up, gate_is_out, up_is_out


@triton.jit
def _clamped_swiglu_forward(pairs, scale, output, FFN: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    factor = tl.load(scale + token).to(tl.float32)
    for start in range(0, FFN, BLOCK):
        gate, up, _, _ = _load_clamped(pairs + token * 2 * FFN, start, FFN, BLOCK)
        result = gate * tl.sigmoid(gate * _ALPHA) * (up + 1) * factor
        columns = start + tl.arange(0, BLOCK)
        tl.store(output + token * FFN + columns, result, columns < FFN)


@triton.jit
def _clamped_swiglu_backward(
    pairs, scale, grad_output, grad_pairs, grad_scale, FFN: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    factor = tl.load(scale + token).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, FFN, BLOCK):
        gate, up, gate_is_out, up_is_out = _load_clamped(pairs + token * 2 * FFN, start, FFN, BLOCK)
        columns = start + tl.arange(0, BLOCK)
        grad = tl.load(grad_output + token * FFN + columns, columns < FFN, other=0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate * _ALPHA)
        swish = gate * sigmoid
        total += grad * swish * (up + 1)
        slope = sigmoid + swish * _ALPHA * (1 - sigmoid)
        grad_gate = tl.where(gate_is_out, 0.0, grad * factor * slope * (up + 1))
        grad_up = tl.where(up_is_out, 0.0, grad * factor * swish)
        in_turns = 2 * start + tl.arange(0, 2 * BLOCK)
        both = tl.interleave(grad_gate, grad_up)
        tl.store(grad_pairs + token * 2 * FFN + in_turns, both, in_turns < 2 * FFN)
    tl.store(grad_scale + token, tl.sum(total))
