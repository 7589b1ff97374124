"""Gives RMSNorm and SwiGLU explicit backward passes. Autograd's keep twice as many tensors."""

from typing import Any

import torch
import torch.nn.functional as F

from megarl.training import kernels
from megarl.training.kernels import swiglu as swiglu_kernel


def swiglu(both: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    """Return silu(gate) * up * scale, by the fused kernel where that is used.

    Args:
        both: the gate and then up, [..., 2 * ffn]. The result is [..., ffn].
        scale: a factor for each row, such as the router's probability, [...].
    """
    if kernels.is_used("swiglu", both):
        return swiglu_kernel.swiglu(both, scale)
    output: torch.Tensor = SwiGlu.apply(both)
    return output if scale is None else (output * scale[..., None]).to(output.dtype)


class RmsNorm(torch.autograd.Function):
    """Computes x / sqrt(mean(x^2) + eps) * weight over the last dimension, in float32."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        exact = hidden.float()
        length = torch.linalg.vector_norm(exact, dim=-1, keepdim=True)
        scale = (length.square() / len(weight) + eps).rsqrt()
        ctx.save_for_backward(hidden, weight, scale)
        return torch.mul(exact, scale).mul_(weight.float()).to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, scale = (saved.float() for saved in ctx.saved_tensors)
        scaled = grads[0].float() * scale
        product = (scaled * hidden).reshape(-1, len(weight))
        along = (product @ weight).view(scale.shape) * scale.square() / len(weight)
        grad_hidden = scaled.mul_(weight).addcmul_(hidden, along, value=-1)
        grad_weight = product.sum(dim=0)
        return grad_hidden, grad_weight, None  # which autograd rounds to the inputs' types


class SwiGlu(torch.autograd.Function):
    """Computes SwiGLU, silu(gate) * up, from their concatenation: [..., 2 * ffn] to [..., ffn]."""

    @staticmethod
    def forward(ctx: Any, both: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> torch.Tensor:
        (both,) = ctx.saved_tensors
        result = torch.empty_like(both)
        gate, up = both.chunk(2, dim=-1)
        grad_gate, grad_up = result.chunk(2, dim=-1)
        torch.mul(grads[0], up, out=grad_gate)
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        torch.ops.aten.silu(gate, out=grad_up).mul_(grads[0])
        return result
