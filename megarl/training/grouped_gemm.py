"""Computes a rank's experts as grouped matrix products, without Transformer Engine.

A linear layer of all the experts is one parameter. `weights.py` finds each expert's part of it, so
weight mappings and checkpoints do not depend on this.
"""

from typing import Any

import torch
import torch.nn.functional as F

from megarl.distributed import device
from megarl.models.spec import ModelSpec
from megarl.training import fused, kernels
from megarl.training.kernels import expert_gradients
from megarl.training.kernels.clamped_swiglu import clamped_swiglu
from megarl.training.layers import ACTIVATIONS
from megarl.utils.errors import UserError

_ROW_ALIGNMENT = 16  # bytes; `F.grouped_mm` refuses other strides


def is_used(spec: ModelSpec, dtype: torch.dtype, wanted: bool | None) -> bool:
    """Decide whether a model's experts use grouped GEMM. `wanted` is `actor.grouped_gemm`."""
    if not spec.experts or spec.lora_experts:  # adapters hook into each expert's own layers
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


def activate(activation: str, both: torch.Tensor, probs: torch.Tensor) -> torch.Tensor:
    """Apply the experts' activation and the router's weights: [tokens, 2 * ffn] to [tokens, ffn].

    Args:
        activation: its name in a `LayerSpec`.
        probs: [tokens].
    """
    if activation == "swiglu":
        return fused.swiglu(both, probs)
    if activation == "clamped_swiglu" and kernels.is_used("swiglu", both):
        return clamped_swiglu(both, probs)
    inner: torch.Tensor = ACTIVATIONS[activation]()(both)
    return (inner * probs[:, None]).to(inner.dtype)


class GroupedExperts(torch.nn.Module):
    """Computes a rank's experts, each a gated MLP, in two grouped matrix products.

    Megatron's `MoELayer` builds it in place of its own experts, and says how many this rank has.
    """

    def __init__(self, experts: int, config: Any, activation: str, **_: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        ffn = config.moe_ffn_hidden_size
        self.linear_fc1 = _GroupedLinear(config, experts, hidden, 2 * ffn)
        self._activation = activation
        self.linear_fc2 = _GroupedLinear(config, experts, ffn, hidden)

    def forward(
        self, tokens: torch.Tensor, counts: torch.Tensor, probs: torch.Tensor
    ) -> tuple[torch.Tensor, None]:
        """Return the experts' weighted outputs [tokens, hidden], and None for a bias.

        Args:
            tokens: sorted by expert, [tokens, hidden].
            counts: how many each of this rank's experts has, [experts].
            probs: the router's weight for each, [tokens].
        """
        ends = counts.cumsum(0, dtype=torch.int32)
        inner = activate(self._activation, self.linear_fc1(tokens, counts, ends), probs)
        return self.linear_fc2(inner, counts, ends, bias_scale=probs), None


class _GroupedLinear(torch.nn.Module):
    """Holds one linear layer of all a rank's experts.

    Attributes:
        weight: [experts, outputs, inputs].
        bias: [experts, outputs], if the model has biases. Its name exempts it from weight decay.
    """

    def __init__(self, config: Any, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        weight = torch.empty(
            experts, outputs, inputs, dtype=config.params_dtype, device=device.current()
        )
        self.weight = torch.nn.Parameter(weight)
        self.bias = None
        if config.add_bias_linear:
            self.bias = torch.nn.Parameter(weight.new_empty(experts, outputs))

    def forward(
        self,
        tokens: torch.Tensor,
        counts: torch.Tensor,
        ends: torch.Tensor,
        bias_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Apply each expert's layer to its own run of tokens: [tokens, in] to [tokens, out].

        Args:
            counts: the length of each run, [experts].
            ends: their cumulative sum, in int32.
            bias_scale: a factor on each token's bias, [tokens].
        """
        output: torch.Tensor = _GroupedProduct.apply(tokens, self.weight, counts, ends)
        if self.bias is None:
            return output
        # The biases are picked by a product: indexing would sum their gradient by atomic adds.
        rows = torch.arange(len(tokens), device=tokens.device)[:, None]
        picks = (ends - counts <= rows) & (rows < ends)  # [tokens, experts], one-hot
        if bias_scale is not None:
            picks = picks * bias_scale[:, None]
        return output.addmm_(picks.to(output.dtype), self.bias)


class _GroupedProduct(torch.autograd.Function):
    """Multiplies each run of `counts[i]` tokens by `weight[i]`: [tokens, in] to [tokens, out].

    Unlike `F.grouped_mm` with its own backward pass, it is safe for experts without a token. It
    adds the weight's gradient to Megatron's float32 buffer, as Megatron's own fused layers do.
    """

    @staticmethod
    def forward(
        ctx: Any,
        tokens: torch.Tensor,
        weight: torch.Tensor,
        counts: torch.Tensor,
        ends: torch.Tensor,
    ) -> torch.Tensor:
        ctx.save_for_backward(tokens, counts, ends)
        ctx.weight = weight  # the parameter itself, for its attributes
        if not len(tokens):  # under expert parallel a rank may get none
            return tokens.new_empty(0, weight.shape[1])
        return F.grouped_mm(tokens, weight.mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tokens, counts, ends = ctx.saved_tensors
        weight = ctx.weight
        # Megatron's DDP still awaits a gradient for the weight, but then does not read it.
        weight.grad_added_to_main_grad = True
        if not len(tokens):
            return torch.empty_like(tokens), torch.empty_like(weight), None, None
        grad = grads[0].contiguous()
        grad_tokens = F.grouped_mm(grad, weight, offs=ends)
        if not ctx.needs_input_grad[1]:  # frozen under LoRA
            return grad_tokens, None, None, None
        grad_weight = F.grouped_mm(grad.T, tokens, offs=ends)  # [experts, out, in]
        add_gradients(weight.main_grad, grad_weight, counts)
        return grad_tokens, grad_weight, None, None


def add_gradients(totals: torch.Tensor, gradients: torch.Tensor, counts: torch.Tensor) -> None:
    """Add the gradients [experts, out, in] of those experts whose count of tokens is not 0.

    On Blackwell `F.grouped_mm` leaves the result of an empty group unwritten (pytorch#172439).
    """
    if kernels.is_used("expert_gradients", totals):
        expert_gradients.add_gradients(totals, gradients.contiguous(), counts)
    else:
        totals.add_(gradients.masked_fill_((counts == 0)[:, None, None], 0))
