"""Computes a rank's experts as grouped matrix products, without Transformer Engine.

Each expert keeps its own parameters, so weight mappings and checkpoints do not depend on this.
"""

from typing import Any

import torch
import torch.nn.functional as F

from megarl.compat import megatron_moe
from megarl.distributed import device
from megarl.models.spec import ModelSpec
from megarl.training import fused
from megarl.utils.errors import UserError

_ROW_ALIGNMENT = 16  # bytes; `F.grouped_mm` refuses other strides


def is_used(spec: ModelSpec, dtype: torch.dtype, wanted: bool | None) -> bool:
    """Decide whether a model's experts use grouped GEMM. `wanted` is `actor.grouped_gemm`."""
    if not spec.experts or spec.lora_experts:  # adapters hook into each expert's own layers
        return False
    if any(layer.activation != "swiglu" for layer in spec.layer_specs):
        if wanted:
            raise UserError("actor.grouped_gemm=true needs plain SwiGLU experts. Leave it unset.")
        return False
    multiple = _ROW_ALIGNMENT // dtype.itemsize
    is_aligned = spec.hidden % multiple == spec.ffn % multiple == 0
    if wanted is None:
        return is_aligned and device.is_gpu() and dtype == torch.bfloat16
    if wanted and not is_aligned:
        raise UserError(
            f"actor.grouped_gemm=true needs widths that are multiples of {multiple}, but this "
            f"model's hidden size is {spec.hidden} and its experts' {spec.ffn}. Leave it unset."
        )
    return wanted


def install(moe_layer: Any) -> None:
    """Make one of Megatron's `MoELayer`s compute its experts together, not one by one."""
    moe_layer.experts = GroupedExperts(moe_layer.experts.local_experts)
    megatron_moe.keep_token_counts_on_device(moe_layer.token_dispatcher)


class GroupedExperts(torch.nn.Module):
    """Computes a rank's SwiGLU experts in two grouped products, on Megatron's own parameters."""

    def __init__(self, local_experts: Any) -> None:
        super().__init__()
        self.local_experts = local_experts

    def forward(
        self, tokens: torch.Tensor, tokens_per_expert: torch.Tensor, probs: torch.Tensor
    ) -> tuple[torch.Tensor, None]:
        """Return the experts' weighted outputs [tokens, hidden], and None for a bias.

        Args:
            tokens: sorted by expert, [tokens, hidden].
            tokens_per_expert: [local experts].
            probs: the router's weight for each, [tokens].
        """
        counts = tokens_per_expert.to(tokens.device, non_blocking=True)
        fc1 = [expert.linear_fc1.weight for expert in self.local_experts]
        fc2 = [expert.linear_fc2.weight for expert in self.local_experts]
        inner = fused.SwiGlu.apply(_GroupedLinear.apply(tokens, counts, *fc1))
        inner = (inner * probs[:, None]).to(inner.dtype)
        return _GroupedLinear.apply(inner, counts, *fc2), None


class _GroupedLinear(torch.autograd.Function):
    """Multiplies each run of `counts[i]` tokens by `weights[i]`: [tokens, in] to [tokens, out].

    The weights are stacked in each pass. Autograd would keep every layer's stack for the backward
    pass, which is a second copy of all experts.
    """

    @staticmethod
    def forward(
        ctx: Any, tokens: torch.Tensor, counts: torch.Tensor, *weights: torch.Tensor
    ) -> torch.Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        ctx.save_for_backward(tokens, counts, ends, *weights)
        if not len(tokens):  # under expert parallel a rank may get none
            return tokens.new_empty(0, len(weights[0]))
        return F.grouped_mm(tokens, torch.stack(weights).mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tokens, counts, ends, *weights = ctx.saved_tensors
        if not len(tokens):  # Megatron's DDP awaits a gradient for every parameter
            return torch.empty_like(tokens), None, *map(torch.zeros_like, weights)
        grad = grads[0].contiguous()
        grad_tokens = F.grouped_mm(grad, torch.stack(weights), offs=ends)
        if not ctx.needs_input_grad[2]:  # frozen under LoRA
            return grad_tokens, None, *[None] * len(weights)
        grad_weights = F.grouped_mm(grad.T, tokens, offs=ends)  # [experts, out, in]
        # On Blackwell the kernel leaves the result of an empty group unwritten (pytorch#172439).
        grad_weights.masked_fill_((counts == 0)[:, None, None], 0)
        return grad_tokens, None, *grad_weights.unbind()
