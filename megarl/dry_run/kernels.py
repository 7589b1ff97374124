"""Stands in for the kernels that torch would take apart on meta tensors, or could not run there.

Each stand-in keeps for the backward pass what the real kernel keeps.
"""

from typing import Any

import torch
import torch.nn.functional as F

from megarl.distributed import device
from megarl.dry_run import linear_attention


def use_those_of_a_gpu() -> None:
    """Make the trainer choose the kernels that it would on a GPU with requirements/gpu.txt."""
    vars(device).update(
        has_flash_attention=lambda tensor: tensor.dtype == torch.bfloat16,
        has_fused_norm=lambda _: True,
        has_linear_attention_kernel=lambda tensor: tensor.dtype == torch.bfloat16,
        has_triton=lambda _: True,
    )
    linear_attention.install()
    vars(F)["rms_norm"] = lambda hidden, _shape, weight, _eps: _FusedNorm.apply(hidden, weight)
    plain = F.scaled_dot_product_attention

    def attention(query: torch.Tensor, key: torch.Tensor, *others: Any, **options: Any) -> Any:
        # The memory-efficient kernel keeps what the CPU's does, but shares no key-value heads.
        kernel: Any = cpu_attention if query.shape[1] == key.shape[1] else plain
        return kernel(query, key, *others, **options)

    vars(F)["scaled_dot_product_attention"] = attention


class _FusedNorm(torch.autograd.Function):
    """Makes one pass over memory forward and one backward, as CUDA's fused RMSNorm does."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        hidden = hidden.contiguous()
        ctx.save_for_backward(hidden, weight)
        return hidden.neg()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        hidden, weight = ctx.saved_tensors
        return grads[0] * hidden, torch.empty_like(weight)


def cpu_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
) -> torch.Tensor:
    """Call the CPU's flash attention. On meta tensors torch would store all attention weights."""
    options.pop("enable_gqa", None)  # the kernel needs no telling
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output: torch.Tensor = kernel(query, key, value, **options)[0]
    return output
