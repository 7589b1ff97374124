"""Stands in for flash-linear-attention, whose Triton kernels cannot take meta tensors.

Each stand-in allocates, keeps and launches what fla-core 0.6.2 does, with the tensors that each of
its kernels reads and writes. Launches that touch only a few numbers for each token are left out.
"""

from typing import Any

import torch
from torch import Tensor

from megarl.training.kernels import linear_attention
from megarl.training.kernels.linear_attention import CHUNK, Spans


def install() -> None:
    """Replace the functions of `training/kernels/linear_attention.py`."""
    vars(linear_attention).update(
        convolve=_Convolve.apply, delta_rule=_DeltaRule.apply, gated_norm=_GatedNorm.apply
    )


@torch.library.custom_op("megarl::stand_in", mutates_args=["writes"])
def _launch(reads: list[Tensor], writes: list[Tensor]) -> None:
    raise NotImplementedError("a stand-in takes only meta tensors")


_launch.register_fake(lambda reads, writes: None)


def _kernel(reads: list[Tensor], *like: Tensor) -> list[Tensor]:
    """Launch a kernel that reads some tensors, and return its results, shaped like the others."""
    writes = [tensor.new_empty(tensor.shape) for tensor in like]
    _launch(reads, writes)
    return writes


def _unwritten(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else torch.empty_like(tensor)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, history: Tensor | None, _: Any) -> Tensor:
        ctx.save_for_backward(inputs, weight, history)
        return _kernel([inputs], inputs)[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, history = ctx.saved_tensors
        (before_silu,) = _kernel([inputs], inputs)
        (grad_inputs,) = _kernel([inputs, before_silu, grads[0]], inputs)
        return grad_inputs, _unwritten(weight), _unwritten(history), None


def _states_of_chunks(key: Tensor, value: Tensor, chunks: int) -> Tensor:
    return value.new_empty(chunks, value.shape[1], key.shape[-1], value.shape[-1])


class _DeltaRule(torch.autograd.Function):
    """Follows the chunked form of Yang et al. (2024), and their names W and U."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        spans: Spans
        *inputs, states, spans, returns_states = arguments
        query, key, value, log_decay, strength = (tensor.contiguous() for tensor in inputs)
        (query,) = _kernel([query], query)
        (key,) = _kernel([key], key)
        (inverse,) = _kernel([key], value.new_empty(*value.shape[:2], CHUNK))
        w, u = _kernel([key, value, inverse], value, value)
        ctx.chunks = len(spans.chunk_indices)
        of_chunks, written = _kernel([key, w, u], _states_of_chunks(key, value, ctx.chunks), value)
        (output,) = _kernel([query, key, written, of_chunks], value)
        ctx.save_for_backward(query, key, value, inverse, log_decay, strength, states)
        if not returns_states:
            return output, None
        segments = len(spans.cu_seqlens) - 1
        return output, log_decay.new_empty(segments, *of_chunks.shape[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, inverse, *small = ctx.saved_tensors
        grad = grads[0].contiguous()
        w, u = _kernel([key, value, inverse], value, value)
        of_chunks, written = _kernel([key, w, u], _states_of_chunks(key, value, ctx.chunks), value)
        (grad_local,) = _kernel([query, key, grad], value)
        grad_chunks, grad_written = _kernel([query, key, w, grad, grad_local], of_chunks, value)
        reads = [query, key, value, written, inverse, of_chunks, grad, grad_chunks, grad_written]
        *by_value_head, grad_value = _kernel(reads, value, value, value)
        of_units = []
        for unit, grad_unit in zip((query, key), by_value_head, strict=True):
            if unit.shape != grad_unit.shape:  # the sum over the value heads of a key head
                (grad_unit,) = _kernel([grad_unit], unit)
            of_units += _kernel([unit, grad_unit], unit)
        return *of_units, grad_value, *map(_unwritten, small), None, None


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, gate: Tensor, weight: Tensor, _: float) -> Tensor:
        gate = gate.contiguous()
        ctx.save_for_backward(heads, gate, weight)
        return _kernel([heads, gate], heads)[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        heads, gate, weight = ctx.saved_tensors
        return *_kernel([heads, gate, grads[0]], heads, gate), _unwritten(weight), None
